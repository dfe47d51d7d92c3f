"""What the simulator says of settings, corrected by the runs so far.

A figure is its forecast, times a factor near one, plus an error for each knob's value and one for the setting as a
whole. All are Gaussian, so the runs give each setting a mean and a deviation in closed form.
"""

from typing import NamedTuple

import numpy as np

from perwatt.tune.model.gp import Floats, Points
from perwatt.tune.model.space import Space

LEVEL_SD = 0.05  # The baseline's own run is noisy too.


class Errors(NamedTuple):
    """Deviations, in merit or as a share of the forecast."""

    factor: float
    smooth: float  # along each knob
    of_effect: float  # on top of that, of the largest effect that the knob has alone
    seen: float  # of one value that the simulator models
    unseen: float  # of one that it does not
    whole: float  # of the setting's forecast


# The simulator's published errors on a change are a quarter to a half of it.
TRUSTED = Errors(factor=0.25, smooth=0.01, of_effect=0.2, seen=0.015, unseen=0.05, whole=0.1)
IGNORED = Errors(factor=0.0, smooth=0.08, of_effect=0.5, seen=0.04, unseen=0.05, whole=0.5)


class Forecasts(NamedTuple):
    points: Points
    merits: Floats  # of one figure, over the baseline's


class Corrected:
    def __init__(
        self,
        space: Space,
        unseen: list[Floats],
        effects: Floats,
        errors: Errors,
        runs: Forecasts,
        misses: Floats,
        noise_sd: float,
    ) -> None:
        """`misses` holds what each run gave, less what was expected. `unseen` marks each knob's unmodelled values."""
        self._errors, self._runs, self._misses = errors, runs, misses
        self._by_knob = []
        for alike, blind, effect in zip(space.likeness, unseen, effects, strict=True):
            from_default = (alike - alike[:, :1] - alike[:1] + 1) / 2
            own = np.where(blind, errors.unseen, errors.seen) * (np.arange(len(alike)) > 0)
            self._by_knob.append((errors.smooth + errors.of_effect * effect) ** 2 * from_default + np.diag(own**2))
        whole = self._covariance(runs, runs) + LEVEL_SD**2 + noise_sd**2 * np.eye(len(misses))
        self._inverse = np.linalg.inv(whole)
        self.log_likelihood = -0.5 * float(misses @ self._inverse @ misses + np.linalg.slogdet(whole)[1])

    def predict(self, of: Forecasts, less: int) -> tuple[Floats, Floats]:
        """The mean and deviation of each setting's lead over the one at this place among them."""
        other = Forecasts(of.points[[less]], of.merits[[less]])
        cross = self._covariance(of, self._runs) - self._covariance(other, self._runs)
        own = self._variance(of)
        prior = own + own[less] - 2 * self._covariance(of, other)[:, 0]
        variance = prior - np.einsum("ij,ij->i", cross @ self._inverse, cross)
        mean = of.merits - other.merits + cross @ self._inverse @ self._misses
        return mean, np.sqrt(np.maximum(variance, 1e-12))

    def _covariance(self, rows: Forecasts, columns: Forecasts) -> Floats:
        same = rows.merits[:, None] == columns.merits  # Settings that the simulator can't tell apart share its error.
        total: Floats = np.outer(rows.merits, columns.merits) * (self._errors.factor**2 + same * self._errors.whole**2)
        for knob, between in enumerate(self._by_knob):
            total += between[np.ix_(rows.points[:, knob], columns.points[:, knob])]
        return total

    def _variance(self, of: Forecasts) -> Floats:
        total: Floats = of.merits**2 * (self._errors.factor**2 + self._errors.whole**2)
        for knob, between in enumerate(self._by_knob):
            total += between.diagonal()[of.points[:, knob]]
        return total
