"""The settings that a plan allows, as points that the model can compare."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perwatt.engines.defaults import default_value
from perwatt.knobs.families import is_pace, needs_restart, restart_key
from perwatt.records.load import RequestClass
from perwatt.records.plan import Plan
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT, Settings, settings_key, without, without_defaults
from perwatt.records.units import parse_seconds
from perwatt.tune.catalogue.rules import inert, invalid, recompiles
from perwatt.tune.model.gp import Floats, Points

SMOOTH = 0.95  # The rest of a value's effect is its own: engines have cliffs.
REACH = 0.7  # the share of a knob's range over which its values stay alike


class Cell(NamedTuple):
    settings: dict[str, Any]
    key: str
    start: str  # the key of the part that needs a restart


class Space:
    def __init__(self, plan: Plan, facts: RigFacts, classes: Mapping[str, RequestClass]) -> None:
        self._facts, self._classes = facts, classes
        listed = [{proposal.knob: value} for proposal in plan.knobs for value in proposal.values]
        self._index: dict[str, dict[str, int]] = {}
        self.values: dict[str, list[Any]] = {}  # each knob's, with `default` first
        for settings in (*listed, *plan.companions):
            for knob, value in without_defaults(settings).items():
                values, index = self.values.setdefault(knob, [DEFAULT]), self._index.setdefault(knob, {})
                if index.setdefault(settings_key({knob: value}), len(values)) == len(values):
                    values.append(value)
        self.knobs = list(self.values)
        self.sizes = [len(values) for values in self.values.values()]
        self.size = math.prod(self.sizes)
        self.restarts = np.array([needs_restart(knob) for knob in self.knobs], dtype=bool)
        self.recompiles = np.array([recompiles(knob, facts) for knob in self.knobs], dtype=bool)
        self.places = [
            _places(_as_numbers(knob, values), default_value(knob, facts)) for knob, values in self.values.items()
        ]
        self.likeness = [_likeness(places) for places in self.places]

    def points(self, many: Iterable[Settings]) -> Points:
        rows = [
            [
                index[settings_key({knob: settings[knob]})] if knob in settings else 0
                for knob, index in self._index.items()
            ]
            for settings in many
        ]
        return np.array(rows, dtype=np.intp).reshape(len(rows), len(self.knobs))

    def settings(self, point: Points) -> dict[str, Any]:
        return without_defaults({knob: self.values[knob][place] for knob, place in zip(self.knobs, point, strict=True)})

    def every_point(self) -> Points:
        return np.indices(self.sizes, dtype=np.intp).reshape(len(self.sizes), self.size).T

    @cached_property
    def grid(self) -> tuple[Points, list[Cell]]:
        """Every setting that is worth trying, but for the baseline."""
        every = [settings for settings in map(self.settings, self.every_point()[1:]) if self.worth_trying(settings)]
        return self.points(every), [Cell(s, settings_key(s), restart_key(s)) for s in every]

    def active(self, settings: Settings) -> dict[str, Any]:
        """Without the knobs that do nothing beside the others."""
        while idle := inert(settings, self._facts, self._classes):
            settings = {knob: value for knob, value in settings.items() if knob not in idle}
        return dict(settings)

    def undo(self, settings: Settings, *knobs: str) -> dict[str, Any]:
        """Without these knobs, and those that then do nothing."""
        return self.active(without(settings, *knobs))

    def untried(self, tried: Iterable[Settings]) -> dict[str, list[Any]]:
        """Each knob's values that none of these settings has."""
        return {
            knob: [value for place, value in enumerate(values) if place and place not in column]
            for (knob, values), column in zip(self.values.items(), self.points(tried).T, strict=True)
        }

    def refusal(self, settings: Settings) -> str | None:
        return invalid(settings, self._facts)

    def worth_trying(self, settings: Settings) -> bool:
        return len(self.active(settings)) == len(settings) and self.refusal(settings) is None


def _as_numbers(knob: str, values: list[Any]) -> list[Any]:
    return [DEFAULT, *(parse_seconds(value, knob) for value in values[1:])] if is_pace(knob) else values


def _places(values: list[Any], default: float | None) -> Floats:
    """Where each value lies from 0 to 1 among a knob's numbers. A value that is no number lies nowhere: NaN."""
    given = [default or None, *values[1:]]  # A default of 0 means "off", which is nothing like a small number.
    numbers = [float(v) if isinstance(v, int | float) and not isinstance(v, bool) else math.nan for v in given]
    ordered = sorted({number for number in numbers if not math.isnan(number)})
    steps = max(len(ordered) - 1, 2)
    return np.array([math.nan if math.isnan(number) else ordered.index(number) / steps for number in numbers])


def _likeness(places: Floats) -> Floats:
    """A Matérn kernel between numbers. Any other value is like itself alone."""
    apart = np.sqrt(5) * np.abs(places[:, None] - places) / REACH
    alike: Floats = SMOOTH * np.nan_to_num((1 + apart + apart**2 / 3) * np.exp(-apart))
    np.fill_diagonal(alike, 1.0)
    return alike
