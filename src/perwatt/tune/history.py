"""A read-only view of a study: what is fixed about it, and everything that it has measured so far."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from perwatt.engines.setting_rules import needs_gate
from perwatt.records.day import Day
from perwatt.records.fidelity import Fidelity
from perwatt.records.load import Load
from perwatt.records.metric import Metric
from perwatt.records.plan import Plan
from perwatt.records.reasons import Breach
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import DEFAULT_BUDGET_S, Study
from perwatt.records.summary import Summary
from perwatt.results.journal import Crash, Event, Gated, Judged, Measured, Probed
from perwatt.tune.day import in_order, limits_at_levels, worth_searching
from perwatt.tune.limits import Limit, breaches, limits_of
from perwatt.tune.space import Space
from perwatt.workload.levels import load_at
from perwatt.workload.scale import rate_of

E = TypeVar("E", bound=Event)


@dataclass(frozen=True, eq=False)
class History:
    """It never changes: each new event of the journal makes a new History."""

    study: Study
    goal: Metric
    facts: RigFacts
    load: Load
    day: Day | None
    plan: Plan
    space: Space
    events: tuple[Event, ...]
    read_run: Callable[[str], Run]  # loads a raw run by its file name

    @property
    def budget_s(self) -> float:
        return self.study.budget_s or DEFAULT_BUDGET_S

    def all(self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if type(event) is event_type]

    def last(self, event_type: type[E]) -> E | None:
        return next(reversed(self.all(event_type)), None)

    @cached_property
    def runs(self) -> tuple[Measured, ...]:
        """The first one is the baseline's."""
        return tuple(self.all(Measured))

    @cached_property
    def attempted(self) -> tuple[dict[str, Any], ...]:
        """The settings of every run and every crash."""
        return tuple(event.settings for event in self.events if isinstance(event, Measured | Crash))

    @property
    def baseline(self) -> Summary:
        return self.runs[0].summary

    @property
    def baseline_too_short(self) -> bool:
        """Then no comparison with it can be trusted, and nothing more is measured."""
        return bool(self.runs) and self.runs[0].needs_duration_s is not None

    @cached_property
    def winner(self) -> Judged | None:
        """The latest recipe that was proved, and that is not short of headroom."""
        proved = (judged for judged in reversed(self.all(Judged)) if judged.outcome == "improved")
        return next((judged for judged in proved if judged.settings not in self.short_of_headroom), None)

    @cached_property
    def wanted_per_s(self) -> float:
        """The rate at which a recipe must still hold. It is 0 for a closed loop, which fills any server."""
        return (1 + self.study.headroom) * rate_of(self.peak_load)

    @cached_property
    def short_of_headroom(self) -> list[dict[str, Any]]:
        """The settings that did not hold at the wanted rate. There are none if the baseline does not hold there."""
        failed = [
            probe.settings for probe in self.all(Probed) if not probe.held and probe.rate_per_s == self.wanted_per_s
        ]
        return [] if {} in failed or not self.study.headroom else failed

    def runs_of(self, settings: Settings) -> list[Measured]:
        key = settings_key(settings)
        return [run for run in self.runs if run.key == key]

    def cap_is_idle(self, settings: Settings) -> bool:
        """Whether the power limit of these settings never held a GPU back."""
        return all(run.idle_cap for run in self.runs_of(settings))

    def untried_knobs(self) -> list[str]:
        """The knobs that every attempt so far has left at the default."""
        return [knob for knob in self.space.knobs if not any(knob in settings for settings in self.attempted)]

    def text_settings(self, settings: Settings) -> dict[str, Any]:
        """The part of these settings that can change the generated text."""
        return {knob: settings[knob] for knob in needs_gate(settings, self.facts)} if self.facts.makes_text else {}

    def fidelity_of(self, settings: Settings) -> Fidelity | None:
        key = settings_key(self.text_settings(settings))
        return next((gated.fidelity for gated in self.all(Gated) if settings_key(gated.settings) == key), None)

    def has_text_sample(self, settings: Settings) -> bool:
        key = settings_key(self.text_settings(settings))
        return any(settings_key(gated.settings) == key for gated in self.all(Gated))

    @cached_property
    def peak_load(self) -> Load:
        return load_at(self.load, self.day.levels[-1]) if self.day else self.load

    @cached_property
    def every_level(self) -> list[str]:
        """The levels of load at which the baseline and the proof are measured."""
        return in_order(self.day)

    @cached_property
    def searched_levels(self) -> list[str]:
        """The levels of load at which a trial of the search is measured."""
        if not self.day:
            return self.every_level
        broken = [judged.reason for judged in self.all(Judged) if isinstance(judged.reason, Breach)]
        broken += self.breaches(self.baseline, self.baseline) if self.runs else []
        return worth_searching(self.day, self.class_limits, broken)

    @cached_property
    def class_limits(self) -> list[Limit]:
        """The limits that apply to one run, at whichever level."""
        return limits_of(self.study)

    @cached_property
    def all_limits(self) -> list[Limit]:
        """Each limit at each level of load."""
        return limits_at_levels(self.class_limits, self.day)

    @cached_property
    def searched_limits(self) -> list[Limit]:
        """The limits at the levels that the search measures."""
        return [limit for limit in self.all_limits if limit.metric.level in ("", *self.searched_levels)]

    def breaches(self, summary: Summary, baseline: Summary) -> list[Breach]:
        return breaches(self.all_limits, summary, baseline)
