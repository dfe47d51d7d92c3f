"""The settings that a plan allows, as points that the model can compare."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perwatt.engines.defaults import default_value
from perwatt.engines.setting_rules import inert, invalid, recompiles
from perwatt.knobs.families import PACE_TPOT, is_pace, needs_restart, restart_key
from perwatt.knobs.values import AUTO
from perwatt.records.load import RequestClass
from perwatt.records.plan import Plan
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT, Settings, settings_key, without, without_defaults
from perwatt.records.units import parse_seconds

Floats = NDArray[np.float64]
Points = NDArray[np.intp]  # a row for each setting: the index of each knob's value, where 0 is the default

SMOOTH_SHARE = 0.95  # The rest of a value's effect is its own, because engines have cliffs.
LENGTH_SCALE = 0.7  # of the kernel, as a share of a knob's range
PACE_RANGE = 4.0  # Paces that differ by this factor are as far apart as the two ends of another knob.


class Cell(NamedTuple):
    settings: dict[str, Any]
    key: str
    restart_key: str


class Space:
    def __init__(
        self, plan: Plan, facts: RigFacts, classes: Mapping[str, RequestClass], fitted: tuple[Settings, ...] = ()
    ) -> None:
        self._plan, self._facts, self._classes, self._fitted = plan, facts, classes, fitted
        listed = [{proposal.knob: value} for proposal in plan.knobs for value in proposal.values]
        self._index: dict[str, dict[str, int]] = {}
        self.values: dict[str, list[Any]] = {}  # the values of each knob, with `default` first
        for settings in (*listed, *plan.companions, *fitted):
            for knob, value in without_defaults(settings).items():
                values, index = self.values.setdefault(knob, [DEFAULT]), self._index.setdefault(knob, {})
                if index.setdefault(settings_key({knob: value}), len(values)) == len(values):
                    values.append(value)
        self.knobs = list(self.values)
        self.sizes = [len(values) for values in self.values.values()]
        self.size = math.prod(self.sizes)
        self.restarts = np.array([needs_restart(knob) for knob in self.knobs], dtype=bool)
        self.recompiles = np.array([recompiles(knob, facts) for knob in self.knobs], dtype=bool)
        self.positions = [
            _pace_positions(knob, values) if is_pace(knob) else _positions(values, default_value(knob, facts))
            for knob, values in self.values.items()
        ]
        self.kernels = [_kernel(positions) for positions in self.positions]

    def including(self, tried: Iterable[Settings]) -> "Space":
        """A fitted pace is continuous, so each one that is tried becomes a value. Earlier points keep their meaning."""
        paces = [{knob: each[knob]} for each in tried for knob in self._plan.paces if knob in each]
        new = [pace for pace in paces if any(value not in self.values[knob] for knob, value in pace.items())]
        return Space(self._plan, self._facts, self._classes, (*self._fitted, *new)) if new else self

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
        return without_defaults({knob: self.values[knob][index] for knob, index in zip(self.knobs, point, strict=True)})

    def every_point(self) -> Points:
        return np.indices(self.sizes, dtype=np.intp).reshape(len(self.sizes), self.size).T

    @cached_property
    def grid(self) -> tuple[Points, list[Cell]]:
        """Every setting that is worth trying, except the baseline."""
        every = [settings for settings in map(self.settings, self.every_point()[1:]) if self.worth_trying(settings)]
        return self.points(every), [Cell(s, settings_key(s), restart_key(s)) for s in every]

    def active(self, settings: Settings) -> dict[str, Any]:
        """The settings without the knobs that have no effect beside the others."""
        while idle := inert(settings, self._facts, self._classes):
            settings = {knob: value for knob, value in settings.items() if knob not in idle}
        return dict(settings)

    def undo(self, settings: Settings, *knobs: str) -> dict[str, Any]:
        """The settings without these knobs, and without those that then have no effect."""
        if any(knob in self._plan.with_pace for knob in knobs):
            knobs = (*knobs, PACE_TPOT)
        return self.active(without(settings, *knobs))

    def untried(self, tried: Iterable[Settings]) -> dict[str, list[Any]]:
        """Each knob's values that none of these settings has."""
        seen = {settings_key({knob: value}) for settings in tried for knob, value in settings.items()}
        return {
            knob: [value for value in values[1:] if settings_key({knob: value}) not in seen]
            for knob, values in self.values.items()
        }

    def refusal(self, settings: Settings) -> str | None:
        """Why the engine is known to refuse these settings."""
        return invalid(settings, self._facts)

    def worth_trying(self, settings: Settings) -> bool:
        return len(self.active(settings)) == len(settings) and self.refusal(settings) is None


def _pace_positions(knob: str, values: list[Any]) -> Floats:
    """Fitted paces lie close together, so a pace's position follows its logarithm and not its rank."""
    seconds = [0.0 if value in (DEFAULT, AUTO) else parse_seconds(value, knob) for value in values]
    return np.array([math.log(each_s) / math.log(PACE_RANGE) if each_s else math.nan for each_s in seconds])


def _positions(values: list[Any], default: float | None) -> Floats:
    """Where each value lies from 0 to 1 among a knob's numbers. It is NaN for a value that is not a number."""
    given = [default or None, *values[1:]]  # A default of 0 means "off", which is nothing like a small number.
    numbers = [float(v) if isinstance(v, int | float) and not isinstance(v, bool) else math.nan for v in given]
    ordered = sorted({number for number in numbers if not math.isnan(number)})
    steps = max(len(ordered) - 1, 2)
    return np.array([math.nan if math.isnan(number) else ordered.index(number) / steps for number in numbers])


def _kernel(positions: Floats) -> Floats:
    """A Matérn kernel between numbers. Any other value is correlated only with itself."""
    distance = np.sqrt(5) * np.abs(positions[:, None] - positions) / LENGTH_SCALE
    kernel: Floats = SMOOTH_SHARE * np.nan_to_num((1 + distance + distance**2 / 3) * np.exp(-distance))
    np.fill_diagonal(kernel, 1.0)
    return kernel
