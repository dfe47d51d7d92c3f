"""The goal that a user names, and the one that holds where none is named."""

from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.goal import Goal
from perwatt.records.metric import ENERGY, LATENCIES, THROUGHPUT, Metric
from perwatt.records.note import Note
from perwatt.records.study import Study


def goal_name(text: str, classes: list[str], place: str) -> str:
    class_name, dot, metric = text.strip(" .").rpartition(".")
    metric = metric.lower().replace("-", "_")
    if dot and class_name not in classes:
        raise InputError(f'{place}: the workload has no class "{class_name}". {did_you_mean(class_name, classes)}')
    choices = LATENCIES if dot else ("energy", "throughput", *LATENCIES)
    if metric not in choices:
        raise InputError(f'{place}: "{text}" is not a goal. {did_you_mean(metric, choices)}')
    return class_name + dot + metric


def resolve_goal(study: Study, measures_energy: bool) -> Goal:
    if study.goal == "energy" and not measures_energy:
        raise InputError(
            "The goal is energy, but no GPU's energy can be measured for this engine. "
            "Run perwatt on the GPU's host, give --dcgm URL, or choose another goal, such as throughput."
        )
    if study.goal:
        return Goal(Metric.parse(study.goal))
    if measures_energy:
        return Goal(ENERGY, Note("default-goal", "detail", "No goal was given, so it is energy."))
    return Goal(
        THROUGHPUT,
        Note(
            "no-energy-sensor", "warning", "No goal was given and no GPU's energy can be measured, so it is throughput."
        ),
    )
