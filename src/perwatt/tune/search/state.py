"""What a way to choose a trial may read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perwatt.knobs.families import restart_key, restart_part
from perwatt.records.settings import Settings, settings_key
from perwatt.tune.budget import Budget
from perwatt.tune.history import History
from perwatt.tune.model.prior import Forecasts
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.space import Floats, Points

Choice = dict[str, Any] | None  # the settings to try next, or None to pass


class OtherLanes(NamedTuple):
    """What the other lanes have taken, where several search side by side."""

    searching: int = 0  # how many of them are still searching
    settings_keys: frozenset[str] = frozenset()
    restart_keys: frozenset[str] = frozenset()  # A start costs minutes, so settings that share one stay on one lane.

    def have(self, settings: Settings) -> bool:
        if not self.settings_keys:
            return False
        return settings_key(settings) in self.settings_keys or restart_key(settings) in self.restart_keys


ALONE = OtherLanes()


@dataclass(frozen=True, eq=False)
class SearchState:
    history: History
    budget: Budget
    surrogate: Surrogate  # of the measurements alone
    forecasts: Forecasts | None  # None where there is no simulator, or the runs contradict it
    other_lanes: OtherLanes
    grid_s: float  # the time that a whole grid may take
    spare_s: float  # the time that the next trial may take

    def is_new(self, settings: Settings) -> bool:
        """Whether these settings are valid, hold no knob without effect, and were not tried here or on another lane."""
        return (
            self.history.space.active(settings) == settings
            and self.surrogate.faults.open_to_try(settings)
            and not self.other_lanes.have(settings)
            and self._has_fitted_paces(settings)
        )

    def _has_fitted_paces(self, settings: Settings) -> bool:
        """Only `search/flat.py` moves a fitted pace. Every other trial takes that of the best setting so far."""
        plan = self.history.plan
        fitted = (*plan.paces, *plan.with_pace)
        return settings in plan.companions or all(settings.get(knob) == self._incumbent.get(knob) for knob in fitted)

    @cached_property
    def _incumbent(self) -> Settings:
        return self.surrogate.incumbent() or {}

    def can_try(self, settings: Settings) -> bool:
        """Whether these settings are new, and there is time for them."""
        return self.is_new(settings) and self.budget.fits(settings, self.spare_s)

    def best_new(self, points: Points, scores: Floats, allowed: NDArray[np.bool_]) -> Choice:
        """The allowed point with the highest score that is new."""
        ranked = points[allowed][np.argsort(-scores[allowed], kind="stable")]
        return next(filter(self.is_new, map(self.history.space.settings, ranked)), None)

    @cached_property
    def has_restarted(self) -> bool:
        """Whether any trial has needed another engine than the baseline's."""
        return any(map(restart_part, self.history.attempted))

    @property
    def relies_on_simulator(self) -> bool:
        """Whether knobs in which the simulator sees no gain may go untried. Those that the user named never may."""
        return bool(self.forecasts and self.forecasts.accurate and not self.history.study.knobs)

    @property
    def simulator_suffices(self) -> bool:
        """Whether the search may end when the forecasts show no more gain. One restart must have tested them first."""
        return self.relies_on_simulator and self.has_restarted
