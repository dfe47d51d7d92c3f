"""A summary's figures by name: `energy`, `throughput` and `[class.]ttft_p95` with its kin, as goals are named."""

import math

from perwatt.analysis.intervals import Interval
from perwatt.records.goal import Goal
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain

_TINY = 1e-9  # Tokens that all come in one chunk have a TPOT of zero.


def value(summary: Summary, figure: str) -> float | None:
    return Goal(figure).value(summary)


def score(figure: str, amount: float) -> float:
    """On this scale higher is always better, and a difference is the logarithm of a ratio."""
    return math.log(max(amount, _TINY)) * (-1 if Goal(figure).lower_is_better else 1)


def score_of(summary: Summary, figure: str) -> float | None:
    return None if (amount := value(summary, figure)) is None else score(figure, amount)


def lead(figure: str, before: Summary | None, after: Summary | None) -> float | None:
    """The score that `after` has over `before`."""
    first, second = (score_of(side, figure) if side else None for side in (before, after))
    return None if first is None or second is None else second - first


def to_share(figure: str, gained: float) -> float:
    """A difference in score as a share of the earlier figure, positive where better."""
    gained = max(-50.0, min(50.0, gained))
    return -math.expm1(-gained) if Goal(figure).lower_is_better else math.expm1(gained)


def from_share(figure: str, share: float) -> float:
    return -math.log(max(1 - share, _TINY)) if Goal(figure).lower_is_better else math.log(max(1 + share, _TINY))


def to_gain(figure: str, gained: Interval, error: float = 1.0) -> Gain:
    """`error` is the factor by which a simulated effect may be off. It takes no end of the interval across zero."""
    ends = gained.estimate, min(gained.low * error, gained.low / error), max(gained.high * error, gained.high / error)
    estimate, low, high = (to_share(figure, end) for end in ends)
    return Gain(estimate=estimate, low=low, high=high)
