"""A Gaussian process over settings, which predicts one metric for every setting, tried or not.

The kernel is a sum of three terms:

- A product over knobs of `1 - weight * (1 - kernel of the two values)`. Small weights make effects add up, large ones
  let knobs interact, and a weight near zero means that the knob does not matter.
- An independent effect of each value. Engines have cliffs, so runs of a value's neighbours do not rule one out.
- The error of the prior mean, in proportion to that mean. It is zero where the prior mean is zero.

Noise has three sources: the run, the start of the engine, and the seed. The weights, the signal and the noise are
fitted to the runs by maximum a posteriori.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perwatt.tune.space import Floats, Points

CONSTANT_VARIANCE = 1.0  # of the level that all settings share
JITTER_SD = 0.002  # keeps the covariance invertible where runs repeat exactly, as simulated ones do
# The simulator's published errors on a change are a quarter to a half of that change.
SHARED_ERROR = 0.25  # All predicted changes may be too large or too small by this share.
OWN_ERROR = 0.1  # Each predicted change may be off by this share as well.
MAX_STEPS = 15  # The search fits before every trial, so a fit must be quick.
CONVERGED = 0.02  # the smallest gain in log posterior that is worth another step


def zero_mean(points: Points) -> Floats:
    return np.zeros(len(points))


@dataclass(frozen=True)
class Prior:
    """What is expected before any run. The fit starts from `signal_sd`, `weights` and `noise_sd`, and may move them."""

    kernels: Sequence[Floats]  # for each knob, between each two of its values
    value_sd: Sequence[Floats]  # for each knob, of the independent effect of each of its values
    weights: Floats  # for each knob, between 0 and 1
    signal_sd: float
    noise_sd: float  # of each source of noise
    mean: Callable[[Points], Floats] = zero_mean

    def fixed_covariance(self, rows: Points, columns: Points) -> Floats:
        """The terms of the kernel that have no fitted parameter."""
        row_mean, column_mean = self.mean(rows)[:, None], self.mean(columns)
        # Settings that the prior mean can't tell apart share its error.
        total: Floats = row_mean * column_mean * (SHARED_ERROR**2 + (row_mean == column_mean) * OWN_ERROR**2)
        for knob, sd in enumerate(self.value_sd):
            if sd.any():
                total += (rows[:, knob, None] == columns[:, knob]) * sd[columns[:, knob]] ** 2
        return total

    def fixed_variance(self, points: Points) -> Floats:
        total: Floats = self.mean(points) ** 2 * (SHARED_ERROR**2 + OWN_ERROR**2)
        for knob, sd in enumerate(self.value_sd):
            total += sd[points[:, knob]] ** 2
        return total


class Observations(NamedTuple):
    """One entry for each run. Runs with the same start, or the same seed, share that source of noise."""

    points: Points
    values: Floats
    starts: Points
    seeds: Points


@dataclass(frozen=True)
class GaussianProcess:
    prior: Prior
    points: Points  # of the runs
    weights: Floats
    signal_variance: float
    run_sd: float
    start_sd: float
    precision: Floats  # the inverse of the runs' covariance
    alpha: Floats  # the precision times the runs' residuals
    neg_log_posterior: float

    @property
    def noise_sd(self) -> float:
        """The noise of one run on a new start."""
        return float(np.hypot(self.run_sd, self.start_sd))

    def predict(self, points: Points, relative_to: Points | None = None) -> tuple[Floats, Floats]:
        """The mean and standard deviation at each point, or of its difference from the one point in `relative_to`."""
        mean, cross = self.prior.mean(points), self._kernel(points, self.points)
        if relative_to is None:
            cross, variance = cross + CONSTANT_VARIANCE, self._variance(points) + CONSTANT_VARIANCE
        else:
            mean, cross = mean - self.prior.mean(relative_to), cross - self._kernel(relative_to, self.points)
            variance = self.distance(points, relative_to)[:, 0] ** 2
        variance = variance - np.einsum("ij,ij->i", cross @ self.precision, cross)
        return mean + cross @ self.alpha, np.sqrt(np.maximum(variance, 1e-12))

    def distance(self, rows: Points, columns: Points) -> Floats:
        """The standard deviation of the difference between each two settings, before any run."""
        variance: Floats = self._variance(rows)[:, None] + self._variance(columns) - 2 * self._kernel(rows, columns)
        return np.sqrt(np.maximum(variance, 0))

    def _kernel(self, rows: Points, columns: Points) -> Floats:
        product = np.full((len(rows), len(columns)), self.signal_variance)
        for knob, (kernel, weight) in enumerate(zip(self.prior.kernels, self.weights, strict=True)):
            product *= (1 - weight * (1 - kernel))[:, columns[:, knob]][rows[:, knob]]
        product += self.prior.fixed_covariance(rows, columns)
        return product

    def _variance(self, points: Points) -> Floats:
        variance: Floats = self.signal_variance + self.prior.fixed_variance(points)
        return variance


def fit(prior: Prior, runs: Observations) -> GaussianProcess:
    points, count, knobs = runs.points, len(runs.points), len(prior.kernels)
    residuals = runs.values - prior.mean(points)
    apart = np.array([1 - kernel[np.ix_(points[:, k], points[:, k])] for k, kernel in enumerate(prior.kernels)])
    apart = apart.reshape(knobs, count, count)
    shared_noise = np.array([np.eye(count), runs.starts[:, None] == runs.starts, runs.seeds[:, None] == runs.seeds])
    fixed = prior.fixed_covariance(points, points) + CONSTANT_VARIANCE + JITTER_SD**2 * np.eye(count)
    # The parameters are each weight's logit, then the log deviations of the signal and of the three sources of noise.
    # Each has a normal hyperprior with this centre and width.
    centre = np.log([*(prior.weights / (1 - prior.weights)), prior.signal_sd, *[prior.noise_sd] * 3])
    width = np.array([1.5] * knobs + [1.2, 1.0, 1.0, 1.0])

    def evaluate(parameters: Floats) -> tuple[float, Floats, Floats]:
        """The negative log posterior, the precision, and the covariance's derivative along each parameter."""
        weights, variances = _weights_and_variances(parameters, knobs)
        factors = 1 - weights[:, None, None] * apart
        terms = variances[:, None, None] * np.concatenate([factors.prod(axis=0)[None], shared_noise])
        covariance = terms.sum(axis=0) + fixed
        precision, z = np.linalg.inv(covariance).astype(np.float64), (parameters - centre) / width
        by_weight = -(weights * (1 - weights))[:, None, None] * apart / factors * terms[0]
        loss = 0.5 * (residuals @ precision @ residuals + np.linalg.slogdet(covariance)[1] + z @ z)
        return float(loss), precision, np.concatenate([by_weight, 2 * terms])

    # Fisher scoring takes a few steps where a general optimiser takes dozens.
    best, (loss, precision, derivatives) = centre, evaluate(centre)
    for _ in range(MAX_STEPS):
        alpha, scaled = precision @ residuals, precision @ derivatives
        gradient = 0.5 * (np.einsum("kii->k", scaled) - derivatives @ alpha @ alpha) + (best - centre) / width**2
        information = 0.5 * np.einsum("kij,lji->kl", scaled, scaled) + np.diag(width**-2)
        step = np.linalg.solve(information, gradient)
        step /= max(1.0, np.abs(step).max() / 1.5)
        tries = ((moved, evaluate(moved)) for moved in (best - step, best - 0.3 * step))
        if (better := next((tried for tried in tries if tried[1][0] < loss - CONVERGED), None)) is None:
            break
        best, (loss, precision, derivatives) = better
    weights, variances = _weights_and_variances(best, knobs)
    run_sd, start_sd = np.sqrt(variances[1:3])
    alpha = precision @ residuals
    return GaussianProcess(prior, points, weights, variances[0], run_sd, start_sd, precision, alpha, loss)


def _weights_and_variances(parameters: Floats, knobs: int) -> tuple[Floats, Floats]:
    return 1 / (1 + np.exp(-parameters[:knobs])), np.exp(2 * parameters[knobs:])


def chance_above(mean: Floats, sd: Floats, level: float = 0.0) -> Floats:
    chance: Floats = np.vectorize(math.erfc, otypes=[float])((level - mean) / sd / math.sqrt(2)) / 2
    return chance


def expected_improvement(mean: Floats, sd: Floats) -> Floats:
    """The mean of the positive part of a normal variable."""
    density: Floats = np.exp(-0.5 * (mean / sd) ** 2) / np.sqrt(2 * np.pi)
    return mean * chance_above(mean, sd) + sd * density
