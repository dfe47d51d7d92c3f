"""The one figure that a study tries to improve."""

from typing import get_args

from msgspec import Struct

from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.load import LatencyFigure
from perwatt.records.study import Study
from perwatt.records.summary import ClassSummary, Summary

LATENCIES: tuple[str, ...] = get_args(LatencyFigure)


class Goal(Struct, frozen=True):
    name: str  # energy, throughput, or [class.]ttft_p95 and its kin
    note: str | None = None  # why it is this one, where the user named none

    @property
    def lower_is_better(self) -> bool:
        return self.name != "throughput"

    def value(self, summary: Summary) -> float | None:
        if self.name == "energy":
            return summary.energy.joules_per_output_token if summary.energy else None
        if self.name == "throughput":
            return summary.output_tokens_per_s
        class_name, _, figure = self.name.rpartition(".")
        part = summary.classes.get(class_name) if class_name else summary
        return latency(part, figure) if part else None


def latency(summary: ClassSummary, figure: str) -> float | None:
    """The figure that is named like `ttft_p95`."""
    metric, statistic = figure.split("_")
    value: float | None = getattr(getattr(summary, f"{metric}_s"), statistic)
    return value


def goal_name(text: str, classes: list[str], place: str) -> str:
    class_name, dot, figure = text.strip(" .").rpartition(".")
    figure = figure.lower().replace("-", "_")
    if dot and class_name not in classes:
        raise InputError(f'{place}: the workload has no class "{class_name}". {did_you_mean(class_name, classes)}')
    choices = LATENCIES if dot else ("energy", "throughput", *LATENCIES)
    if figure not in choices:
        raise InputError(f'{place}: "{text}" is not a goal. {did_you_mean(figure, choices)}')
    return class_name + dot + figure


def resolve_goal(study: Study, measures_energy: bool) -> Goal:
    if study.goal == "energy" and not measures_energy:
        raise InputError(
            "The goal is energy, but no card's energy can be measured for this engine. "
            "Run perwatt on the GPU's host, give --dcgm URL, or choose another goal, such as throughput."
        )
    if study.goal:
        return Goal(study.goal)
    if measures_energy:
        return Goal("energy", "No goal was given, so it is energy.")
    return Goal("throughput", "No goal was given and no card's energy can be measured, so it is throughput.")
