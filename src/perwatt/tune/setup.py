"""What a study decides before it measures anything: its goal, its load and its plan of knobs."""

import dataclasses
from collections.abc import Sequence

from perwatt.analysis.settling import longer_timing
from perwatt.engines.setting_rules import runs_speculation
from perwatt.host.secrets import without_secrets
from perwatt.records.day import Day
from perwatt.records.errors import InputError
from perwatt.records.load import Load, Timing
from perwatt.records.metric import THROUGHPUT, Metric
from perwatt.records.note import Note
from perwatt.records.plan import Plan
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.study import Study
from perwatt.results.journal import Began, Crash, Journal, Measured
from perwatt.study.goal import resolve_goal
from perwatt.tune.catalogue.choose_knobs import choose_knobs
from perwatt.tune.history import History
from perwatt.tune.paces import has_pace, with_first_paces
from perwatt.tune.space import Space
from perwatt.tune.timing import is_counted, paced_load, paced_timing
from perwatt.workload.levels import find_day, load_at
from perwatt.workload.natural import with_natural_text
from perwatt.workload.saturate import saturating
from perwatt.workload.timing import with_enough_arrivals, with_timing


def open_history(study: Study, facts: RigFacts, journal: Journal) -> tuple[History, list[Note]]:
    """The history of a new or a resumed study, and notes on what was decided for it."""
    _check_tunable(study)
    goal, began = resolve_goal(study, facts.measures_energy), journal.last(Began)
    load, saturated = with_enough_arrivals(study, study.load), None
    if began:
        _check_same_rig(began, goal.metric, facts, journal)
        plan, day, timing = began.plan, began.day, began.timing
        load = paced_load(study, load) if began.paced else load
    else:
        day = None if goal.metric == THROUGHPUT else find_day(load, study.peak_rate)
        plan = choose_knobs(study, facts, goal.metric, load_at(load, day.levels[-1]) if day else load, day)
        load = paced_load(study, load) if has_pace(plan) else load
        timing = paced_timing(study, load) if has_pace(plan) else None
    if timing:
        load = with_timing(load, timing)
        day = day if began else _day_for(study, load, day)
    if goal.metric == THROUGHPUT:
        load, saturated = saturating(load, facts, {proposal.knob: proposal.values for proposal in plan.knobs})
    changes = [{proposal.knob: value} for proposal in plan.knobs for value in proposal.values]
    if facts.makes_text and any(runs_speculation(settings, facts) for settings in [{}, *changes]):
        load = with_natural_text(load)
    space = Space(plan, began.facts if began else facts, study.workload)
    space = space.including(event.settings for event in journal.events if isinstance(event, Measured | Crash))
    history = History(study, goal.metric, facts, load, day, plan, space, tuple(journal.events), journal.run)
    return history, list(filter(None, [goal.note, saturated]))


def with_longer_runs(history: History, baseline: Sequence[Run]) -> tuple[History, Timing] | None:
    """The study with runs in which this baseline would settle, or None if it did or nothing may be changed."""
    study = history.study
    timing = None if is_counted(study) else longer_timing(study, baseline, counts_waits=history.goal != THROUGHPUT)
    if timing is None:
        return None
    load = with_timing(history.load, timing)
    return dataclasses.replace(history, load=load, day=_day_for(study, load, history.day)), timing


def _day_for(study: Study, load: Load, day: Day | None) -> Day | None:
    """A trace is cut into windows as long as a run, so a longer run has other levels."""
    return day and find_day(load, study.peak_rate)


def plan_after_baseline(history: History, baseline: Sequence[Run]) -> Plan:
    """The catalogue's paces depend on how fast the baseline is, so the plan is final only once that was measured."""
    if history.plan.paces:
        return with_first_paces(history.plan, history.class_limits, baseline)
    return history.plan


def _check_tunable(study: Study) -> None:
    if automatic := [name for name, request_class in study.workload.items() if request_class.rate == "auto"]:
        raise InputError(f'The rate of {automatic[0]} is "auto", which is for bench. Give tune the rate it finds.')
    if secret := [knob for knob, values in study.knobs.items() if without_secrets(values, knob) != values]:
        raise InputError(f"The knob {secret[0]} holds a secret, and results name each value. Put it in the command.")


def _check_same_rig(began: Began, goal: Metric, facts: RigFacts, journal: Journal) -> None:
    before, now = ({gpu.uuid for gpu in each.gpus} for each in (began.facts, facts))
    if began.goal != goal.name:
        difference = f"its goal was {began.goal}, and would now be {goal}"
    elif before and now and not before & now:
        difference = "it was measured on other GPUs"
    else:
        return
    raise InputError(f"The study in {journal.folder} can't be resumed here: {difference}. Give --out another folder.")
