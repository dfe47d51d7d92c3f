"""A summary's figures by name: `energy`, `throughput` and `[class.]ttft_p95` with its kin, as goals are named."""

import math

from perwatt.analysis.intervals import Interval
from perwatt.records.goal import Goal
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain
from perwatt.report.phrases import percent

_TINY = 1e-9  # Tokens that all come in one chunk have a TPOT of zero.


def value(summary: Summary, figure: str) -> float | None:
    return Goal(figure).value(summary)


def merit(figure: str, amount: float) -> float:
    """On this scale higher is always better, and a difference is the logarithm of a ratio."""
    return math.log(max(amount, _TINY)) * (-1 if Goal(figure).lower_is_better else 1)


def merit_of(summary: Summary, figure: str) -> float | None:
    return None if (amount := value(summary, figure)) is None else merit(figure, amount)


def lead(figure: str, before: Summary, after: Summary) -> float | None:
    """The merit that `after` has over `before`."""
    first, second = merit_of(before, figure), merit_of(after, figure)
    return None if first is None or second is None else second - first


def to_share(figure: str, gained: float) -> float:
    """A difference in merit as a share of the earlier figure, positive where better."""
    gained = max(-50.0, min(50.0, gained))
    return -math.expm1(-gained) if Goal(figure).lower_is_better else math.expm1(gained)


def from_share(figure: str, share: float) -> float:
    return -math.log(max(1 - share, _TINY)) if Goal(figure).lower_is_better else math.log(max(1 + share, _TINY))


def to_gain(figure: str, gained: Interval) -> Gain:
    estimate, low, high = (to_share(figure, end) for end in (gained.estimate, gained.low, gained.high))
    return Gain(estimate=estimate, low=low, high=high)


def in_words(figure: str, gained: float | None) -> str:
    """Such as "26% worse" or "25 times better"."""
    if gained is None:
        return "not measured"
    share, side = to_share(figure, gained), "better" if gained > 0 else "worse"
    if (times := math.exp(abs(gained))) >= 3:
        return f"{times:.{1 if times < 10 else 0}f} times {side}"
    return "no change" if abs(share) < 0.0005 else f"{percent(abs(share))} {side}"
