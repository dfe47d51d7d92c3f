"""How far a figure can be trusted: a percentile of one run, and a ratio over pairs of runs."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from msgspec import Struct

TAIL = 0.025  # each side of a 95% interval


class Interval(Struct, frozen=True):
    estimate: float
    low: float
    high: float


def percentile_bounds(values: Sequence[float], share: float) -> tuple[float, float]:
    """The order statistics that hold the true percentile 95 times in 100, whatever the distribution.

    With too few values for that (72 for a p95), a bound is the most extreme value seen.
    """
    from scipy.special import bdtrik

    ordered, count = sorted(values), len(values)
    below = math.floor(bdtrik(TAIL, count, share)) if (1 - share) ** count < TAIL else 0
    above = math.floor(bdtrik(TAIL, count, 1 - share)) if share**count < TAIL else 0
    return ordered[below], ordered[count - 1 - above]


def mean_difference(before: Sequence[float], after: Sequence[float], tail: float, *, paired: bool) -> Interval:
    """Student's interval for the mean of `after - before`, which leaves `tail` on each side. It needs two pairs.

    Ignoring the pairing doubles the degrees of freedom, which is worth more than the pairing where there are only
    two or three pairs. It errs on the wide side when the two runs of a pair have something in common.
    """
    count = len(before)
    differences = [second - first for first, second in zip(before, after, strict=True)]
    spread = variance(differences) if paired else variance(before) + variance(after)
    reach = _student(tail, (count - 1) * (1 if paired else 2)) * math.sqrt(spread / count)
    return Interval(fmean(differences), fmean(differences) - reach, fmean(differences) + reach)


def can_show(difference: float, pair_sd: float, pairs: int, tail: float, *, paired: bool) -> bool:
    """Whether so many pairs put the interval of a true `difference` above zero about nine times in ten."""
    freedom = (pairs - 1) * (1 if paired else 2)
    return (_student(tail, freedom) + _student(0.1, freedom)) * pair_sd / math.sqrt(pairs) <= difference


def _student(tail: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - tail))
