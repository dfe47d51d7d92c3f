"""Scores: metrics on a log scale on which higher is better, so that gains add and compare."""

import math

from perwatt.analysis.intervals import Interval
from perwatt.records.metric import Metric
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain

_TINY = 1e-9  # Tokens that all come in one chunk have a TPOT of zero.


def score(metric: Metric, amount: float) -> float:
    """On this scale higher is always better, and a difference is the logarithm of a ratio."""
    return math.log(max(amount, _TINY)) * (-1 if metric.lower_is_better else 1)


def score_of(summary: Summary, metric: Metric) -> float | None:
    return None if (amount := metric.value(summary)) is None else score(metric, amount)


def lead(metric: Metric, before: Summary | None, after: Summary | None) -> float | None:
    """The score that `after` has over `before`."""
    first, second = (score_of(side, metric) if side else None for side in (before, after))
    return None if first is None or second is None else second - first


def to_share(metric: Metric, gained: float) -> float:
    """A difference in score as a share of the earlier metric, positive where better."""
    gained = max(-50.0, min(50.0, gained))
    return -math.expm1(-gained) if metric.lower_is_better else math.expm1(gained)


def from_share(metric: Metric, share: float) -> float:
    return -math.log(max(1 - share, _TINY)) if metric.lower_is_better else math.log(max(1 + share, _TINY))


def to_gain(metric: Metric, gained: Interval, error: float = 1.0, reach: tuple[float, float] = (0.0, 0.0)) -> Gain:
    """`error` is the factor by which a simulated effect may be off. It takes no end of the interval across zero.

    `reach` is how far an assumption may move the score down and up. It is independent of the rest.
    """
    middle = gained.estimate
    least, most = min(gained.low * error, gained.low / error), max(gained.high * error, gained.high / error)
    ends = middle, middle - math.hypot(middle - least, reach[0]), middle + math.hypot(most - middle, reach[1])
    estimate, low, high = (to_share(metric, end) for end in ends)
    return Gain(estimate=estimate, low=low, high=high)
