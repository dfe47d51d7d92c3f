"""What the simulator says of settings, corrected by the runs so far.

A metric is its forecast, times a factor near one, plus an error for each knob's value and one for the setting as a
whole. A value that makes the engine faster than forecast moves all the metrics together, and so does a lucky start:
each metric of a run is then evidence for the others. All errors are Gaussian, so the runs give each setting a mean and
a deviation in closed form.
"""

from typing import NamedTuple

import numpy as np

from perwatt.tune.model.gp import Floats, Points
from perwatt.tune.model.space import Space

LEVEL_SD = 0.05  # The baseline's own run is noisy too.
TOGETHER = 0.7  # the share of the variance of a value's own effect that all metrics have in common


class Errors(NamedTuple):
    """Deviations, in score or as a share of the forecast."""

    factor: float
    smooth: float  # along each knob
    of_effect: float  # on top of that, of the largest effect that the knob has alone
    seen: float  # of one value of a flag that the simulator models. Clocks, caps and paces have no such cliffs.
    unseen: float  # of one that it does not
    whole: float  # of the setting's forecast


# The simulator's published errors on a change are a quarter to a half of it.
TRUSTED = Errors(factor=0.25, smooth=0.01, of_effect=0.2, seen=0.02, unseen=0.05, whole=0.1)
IGNORED = Errors(factor=0.0, smooth=0.08, of_effect=0.5, seen=0.04, unseen=0.05, whole=0.5)


class Forecasts(NamedTuple):
    points: Points
    scores: Floats  # over the baseline's: a row for each setting, and a column for each metric

    def at(self, places: list[int]) -> "Forecasts":
        return Forecasts(self.points[places], self.scores[places])


class Misses(NamedTuple):
    places: list[int]  # of each run's settings among the forecasts
    scores: Floats  # what each run gave, less what was expected; NaN where it gave no such metric
    run_sd: Floats  # of each metric
    luck: Floats  # the covariance that each two runs have from their starts


class Corrected:
    def __init__(self, space: Space, unseen: list[Floats], errors: Errors, every: Forecasts, misses: Misses) -> None:
        """`unseen` marks each knob's unmodelled values."""
        self._errors, self._every, self._runs = errors, every, every.at(misses.places)
        self._own_sd = _own_sd(space, unseen, errors)
        self._common: list[Floats] = []  # for each knob, between each two of its values
        self._apart: list[Floats] = []  # the same, for each metric by itself
        alone = (every.points != 0).sum(axis=1) == 1
        for alike, own_sd, column in zip(space.likeness, self._own_sd, every.points.T, strict=True):
            effects = np.abs(every.scores[alone & (column != 0)]).max(axis=0, initial=0)
            from_default = (alike - alike[:, :1] - alike[:1] + 1) / 2
            own = np.diag(own_sd**2)
            smooth = (errors.smooth + errors.of_effect * effects)[:, None, None] ** 2 * from_default
            self._common.append(TOGETHER * own)
            self._apart.append(smooth + (1 - TOGETHER) * own)
        count, metrics = misses.scores.shape
        self._known = ~np.isnan(misses.scores.T.ravel())
        noise = np.kron(np.eye(metrics), np.full((count, count), LEVEL_SD**2))
        noise += np.diag(np.repeat(misses.run_sd**2, count)) + np.tile(misses.luck, (metrics, metrics))
        whole = (np.concatenate(self._with_runs(self._runs)) + noise[:, self._known])[self._known]
        self._inverse, missed = np.linalg.inv(whole), misses.scores.T.ravel()[self._known]
        self._pull = self._inverse @ missed
        self.log_likelihood = -0.5 * float(missed @ self._pull + np.linalg.slogdet(whole)[1])

    def predict(self, less: int) -> tuple[Floats, Floats]:
        """For each metric, the mean and deviation of each setting's lead over the one at this place."""
        every = self._every
        cross = self._with_runs(every)
        cross = cross - cross[:, [less]]
        common, apart = self._covariance(every, every.at([less]))
        own = self._variance()
        prior = own + own[:, [less]] - 2 * (common + apart)[:, :, 0]
        variance = prior - (cross @ self._inverse * cross).sum(axis=2)
        return (every.scores - every.scores[less]).T + cross @ self._pull, np.sqrt(np.maximum(variance, 1e-12))

    def apart_from_runs(self) -> Floats:
        """By how much each setting could differ from the run that is most like it, in the metric that differs most."""
        every, runs = self._every, self._runs
        variance = np.abs(every.scores[:, None] - runs.scores).max(axis=2) ** 2
        for own, other, sd in zip(every.points.T, runs.points.T, self._own_sd, strict=True):
            variance += (own[:, None] != other) * (sd[own, None] ** 2 + sd[other] ** 2)
        nearest: Floats = np.sqrt(variance.min(axis=1))
        return nearest

    def _with_runs(self, rows: Forecasts) -> Floats:
        """For each metric, the covariance of each row with every metric of every run."""
        common, apart = self._covariance(rows, self._runs)
        blocks = common[:, None, :] + np.eye(len(apart))[:, None, :, None] * apart[:, :, None, :]
        return blocks.reshape(len(apart), len(common), -1)[:, :, self._known]

    def _covariance(self, rows: Forecasts, columns: Forecasts) -> tuple[Floats, Floats]:
        """What all metrics share, and what each has by itself."""
        own, other = rows.scores.T[:, :, None], columns.scores.T[:, None, :]
        same = own == other  # Settings that the simulator can't tell apart share its error.
        apart = own * other * (self._errors.factor**2 + same * self._errors.whole**2)
        common = np.zeros(apart.shape[1:])
        for knob, (shared, single) in enumerate(zip(self._common, self._apart, strict=True)):
            here, there = np.ix_(rows.points[:, knob], columns.points[:, knob])
            common += shared[here, there]
            apart += single[:, here, there]
        return common, apart

    def _variance(self) -> Floats:
        total: Floats = self._every.scores.T**2 * (self._errors.factor**2 + self._errors.whole**2)
        for values, shared, single in zip(self._every.points.T, self._common, self._apart, strict=True):
            total += (shared + single)[:, values, values]
        return total


def _own_sd(space: Space, unseen: list[Floats], errors: Errors) -> list[Floats]:
    """For each knob, of the effect that each value has by itself. The default is what the others are measured from."""
    return [
        np.where(blind, errors.unseen, errors.seen if restarts else 0.0) * (np.arange(len(blind)) > 0)
        for blind, restarts in zip(unseen, space.restarts, strict=True)
    ]
