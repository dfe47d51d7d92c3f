"""Confidence intervals: for a percentile of one run, and for a ratio over pairs of runs."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, variance

import numpy as np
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
    ordered, count = sorted(values), len(values)
    return ordered[_rarely_at_most(count, share)], ordered[count - 1 - _rarely_at_most(count, 1 - share)]


def mean_difference(before: Sequence[float], after: Sequence[float], tail: float, *, paired: bool) -> Interval:
    """Student's interval for the mean of `after - before`, which leaves `tail` on each side. It needs two pairs.

    Ignoring the pairing doubles the degrees of freedom, which is worth more than the pairing where there are only
    two or three pairs. It errs on the wide side when the two runs of a pair have something in common.
    """
    count = len(before)
    differences = [second - first for first, second in zip(before, after, strict=True)]
    spread = variance(differences) if paired else variance(before) + variance(after)
    reach = student(tail, (count - 1) * (1 if paired else 2)) * math.sqrt(spread / count)
    return Interval(fmean(differences), fmean(differences) - reach, fmean(differences) + reach)


def can_show(difference: float, pair_sd: float, pairs: int, tail: float, *, paired: bool) -> bool:
    """Whether this many pairs put the interval of a true `difference` above zero about nine times in ten."""
    freedom = (pairs - 1) * (1 if paired else 2)
    return (student(tail, freedom) + student(0.1, freedom)) * pair_sd / math.sqrt(pairs) <= difference


# SciPy has these two, but would be a third of perwatt's install. The tests compare them with SciPy.
def _rarely_at_most(count: int, chance: float) -> int:
    """The largest number of successes in `count` tries whose lower tail is within TAIL, or else 0."""
    successes = np.arange(count)
    steps = np.log((count - successes) / (successes + 1) * chance / (1 - chance))
    logs = count * math.log1p(-chance) + np.concatenate([[0], steps.cumsum()])
    return max(0, int(np.searchsorted(np.exp(logs).cumsum(), TAIL, side="right")) - 1)


@functools.cache
def student(tail: float, freedom: int) -> float:
    """Written as `sqrt(freedom) / tan(angle)`, Student's t has the density `sin(angle) ** (freedom - 1)`."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.concatenate([[0], (np.sin((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)).cumsum()])
    return math.sqrt(freedom) / math.tan(np.interp(2 * tail * mass[-1], mass, angles))
