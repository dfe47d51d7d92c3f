"""The prior of the Gaussian process: the simulator's forecasts where there are any, and otherwise no effect at all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from perwatt.records.metric import Metric
from perwatt.tune.model.gp import Prior
from perwatt.tune.space import Floats, Points, Space

# All deviations are in score, so 0.04 is about 4%.
MEAN_NOISE_SD, TAIL_NOISE_SD = 0.02, 0.03  # of energy or throughput, and of a latency, until repeats show better
SIGNAL_SD, KNOB_WEIGHT = 0.3, 0.18  # Without forecasts, one knob is expected to move a metric by about 18%.
VALUE_SD = 0.04  # Without an effect for each value, a few flat runs would end the search with values untried.
KNOB_ERROR_SD, KNOB_ERROR_SHARE = 0.01, 0.2  # the simulator's error along a knob: fixed, plus a share of its effect
MODELLED_VALUE_SD = 0.02  # of a flag's value that the simulator models. Clocks, caps and paces have no such cliffs.
UNMODELLED_VALUE_SD = 0.05


@dataclass(frozen=True, eq=False)
class Forecasts:
    """What the simulator predicts for some of the settings."""

    points: Points  # The first is the baseline.
    gains: Mapping[Metric, Floats]  # for each point, its score less the baseline's
    unmodelled: Sequence[NDArray[np.bool_]]  # for each knob, a mask of the values that the simulator ignores
    accurate: bool  # The simulator reproduces the runs that it was fitted to closely.

    def rows(self, points: Points) -> Points:
        """Each point's row. A point without a forecast gets the baseline's, and so is expected to change nothing."""
        return np.array([self._rows.get(point.tobytes(), 0) for point in points], dtype=np.intp)

    @cached_property
    def _rows(self) -> dict[bytes, int]:
        return {point.tobytes(): row for row, point in enumerate(self.points)}


def flat_prior(space: Space, metric: Metric, value_sd: float, signal_sd: float = SIGNAL_SD) -> Prior:
    value_sds = [np.full(size, value_sd) for size in space.sizes]
    return Prior(space.kernels, value_sds, np.full(len(space.knobs), KNOB_WEIGHT), signal_sd, _noise_sd(metric))


def simulator_prior(space: Space, metric: Metric, forecasts: Forecasts, means: Floats) -> Prior:
    """`means` has an entry for each forecast. The process then only has to learn the simulator's error."""
    changed = forecasts.points != 0
    changed_alone = changed & (changed.sum(axis=1, keepdims=True) == 1)
    error_sd = KNOB_ERROR_SD + KNOB_ERROR_SHARE * (np.abs(means)[:, None] * changed_alone).max(axis=0)
    # Two unlike values of a knob differ by a variance of 2 * weight * signal_sd**2, which is to be error_sd**2.
    signal_sd = float(error_sd.max())
    weights = (error_sd / signal_sd) ** 2 / 2
    value_sds = _value_sds(space, forecasts)
    return Prior(space.kernels, value_sds, weights, signal_sd, _noise_sd(metric), lambda at: means[forecasts.rows(at)])


def _value_sds(space: Space, forecasts: Forecasts) -> list[Floats]:
    """For each knob, how far each value may be from its forecast. The default is what the others are measured from."""
    return [
        np.where(unmodelled, UNMODELLED_VALUE_SD, MODELLED_VALUE_SD * restarts) * (np.arange(len(unmodelled)) > 0)
        for unmodelled, restarts in zip(forecasts.unmodelled, space.restarts, strict=True)
    ]


def _noise_sd(metric: Metric) -> float:
    return TAIL_NOISE_SD if metric.is_latency else MEAN_NOISE_SD
