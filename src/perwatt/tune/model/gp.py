"""A Gaussian process over settings: what the runs so far say of every setting, tried or not.

Two settings are alike by the product, over knobs, of `1 - weight * (1 - likeness of their values)`. Small weights
make effects add up, large ones let knobs interact, and a weight near zero is a knob that does not matter. Each value
may also have a small effect of its own, a cliff, which no run of its neighbours rules out. Noise has three sources: the
run, the start of the engine, and the seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Points = NDArray[np.intp]  # a row for each setting: the index of each knob's value, where 0 is the default

LEVEL_VARIANCE = 1.0  # of the mean of all settings
NOISE_FLOOR = 0.002  # keeps the covariance invertible where runs repeat exactly, as simulated ones do
SIGNAL = 0.3  # what is expected before any run: the spread over settings, and the logit of a weight
WEIGHT = -1.5
MOST_STEPS = 15  # The search fits at every trial, so a fit must be quick.
SETTLED = 0.02  # in log probability


@dataclass(frozen=True)
class Process:
    likeness: Sequence[Floats]  # for each knob, between each two of its values
    points: Points
    weights: Floats
    signal: float  # a variance
    cliff: float  # a variance
    run_sd: float
    start_sd: float
    inverse: Floats
    pull: Floats
    surprise: float  # how unlikely the runs are under it, as a logarithm

    @property
    def noise_sd(self) -> float:
        """Of one run on a new start."""
        return float(np.hypot(self.run_sd, self.start_sd))

    def predict(self, points: Points, less: Points | None = None) -> tuple[Floats, Floats]:
        """The mean and standard deviation at each point, or of its difference from the one point in `less`."""
        cross = self._covariance(points, self.points)
        if less is None:
            cross, prior = cross + LEVEL_VARIANCE, np.full(len(points), self._variance + LEVEL_VARIANCE)
        else:
            cross = cross - self._covariance(less, self.points)
            prior = 2 * (self._variance - self._covariance(points, less)[:, 0])
        variance = prior - np.einsum("ij,ij->i", cross @ self.inverse, cross)
        return cross @ self.pull, np.sqrt(np.maximum(variance, 1e-12))

    def distance(self, rows: Points, columns: Points) -> Floats:
        """By how much each two settings would be expected to differ, before any run."""
        variance: Floats = 2 * np.maximum(self._variance - self._covariance(rows, columns), 0)
        return np.sqrt(variance)

    def _covariance(self, rows: Points, columns: Points) -> Floats:
        product = np.full((len(rows), len(columns)), self.signal)
        for knob, (alike, weight) in enumerate(zip(self.likeness, self.weights, strict=True)):
            product *= (1 - weight * (1 - alike))[:, columns[:, knob]][rows[:, knob]]
        if self.cliff:
            product += self.cliff * _shared_values(rows, columns)
        return product

    @property
    def _variance(self) -> float:
        return self.signal + self.cliff * len(self.likeness)


def _shared_values(rows: Points, columns: Points) -> Floats:
    count = np.zeros((len(rows), len(columns)))
    for knob in range(rows.shape[1]):
        count += rows[:, knob, None] == columns[:, knob]
    return count


def fit(
    likeness: Sequence[Floats],
    points: Points,
    values: Floats,
    starts: Points,
    seeds: Points,
    usual_noise: float,
    cliff_sd: float = 0.0,
    signal_sd: float = SIGNAL,
) -> Process:
    """The most probable weights and noise, given the runs and what is usual."""
    count, knobs = len(points), len(likeness)
    unlike = np.array([1 - alike[np.ix_(points[:, k], points[:, k])] for k, alike in enumerate(likeness)])
    unlike = unlike.reshape(knobs, count, count)
    shared = np.array([np.eye(count), starts[:, None] == starts, seeds[:, None] == seeds])
    cliffs = cliff_sd**2 * _shared_values(points, points)
    # The parameters: each weight's logit, then the logarithms of the signal's and the three noises' deviations.
    centre = np.array([WEIGHT] * knobs + [np.log(signal_sd)] + [np.log(usual_noise)] * 3)
    width = np.array([1.5] * knobs + [1.2, 1.0, 1.0, 1.0])

    def state(parameters: Floats) -> tuple[float, Floats, Floats]:
        """How unlikely the runs are, the inverse of their covariance, and its slope along each parameter."""
        weights, variances = _natural(parameters, knobs)
        factors = 1 - weights[:, None, None] * unlike
        parts = variances[:, None, None] * np.concatenate([factors.prod(axis=0)[None], shared])
        whole = parts.sum(axis=0) + LEVEL_VARIANCE + NOISE_FLOOR**2 * shared[0] + cliffs
        inverse, off = np.linalg.inv(whole).astype(np.float64), (parameters - centre) / width
        by_weight = -(weights * (1 - weights))[:, None, None] * unlike / factors * parts[0]
        surprise = 0.5 * (values @ inverse @ values + np.linalg.slogdet(whole)[1] + off @ off)
        return float(surprise), inverse, np.concatenate([by_weight, 2 * parts])

    # Fisher scoring takes a few steps where a general optimiser takes dozens.
    best, (surprise, inverse, slopes) = centre, state(centre)
    for _ in range(MOST_STEPS):
        pull, scaled = inverse @ values, inverse @ slopes
        gradient = 0.5 * (np.einsum("kii->k", scaled) - slopes @ pull @ pull) + (best - centre) / width**2
        information = 0.5 * np.einsum("kij,lji->kl", scaled, scaled) + np.diag(width**-2)
        step = np.linalg.solve(information, gradient)
        step /= max(1.0, np.abs(step).max() / 1.5)
        tries = ((moved, state(moved)) for moved in (best - step, best - 0.3 * step))
        if (better := next((tried for tried in tries if tried[1][0] < surprise - SETTLED), None)) is None:
            break
        best, (surprise, inverse, slopes) = better
    weights, variances = _natural(best, knobs)
    run_sd, start_sd = np.sqrt(variances[1:3])
    pull = inverse @ values
    return Process(likeness, points, weights, variances[0], cliff_sd**2, run_sd, start_sd, inverse, pull, surprise)


def _natural(parameters: Floats, knobs: int) -> tuple[Floats, Floats]:
    return 1 / (1 + np.exp(-parameters[:knobs])), np.exp(2 * parameters[knobs:])


def chance_above(mean: Floats, sd: Floats, level: float = 0.0) -> Floats:
    chance: Floats = np.vectorize(math.erfc, otypes=[float])((level - mean) / sd / math.sqrt(2)) / 2
    return chance


def expected_excess(mean: Floats, sd: Floats) -> Floats:
    """The mean of the positive part of a normal variable."""
    density: Floats = np.exp(-0.5 * (mean / sd) ** 2) / np.sqrt(2 * np.pi)
    return mean * chance_above(mean, sd) + sd * density
