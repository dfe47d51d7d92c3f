"""Arithmetic on readings that may have gaps. Readings without a time all have `t_s` 0."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import fmean

MOSTLY, NEARLY_ALL = 0.5, 0.9  # of the readings
FEWEST_READINGS = 3  # Fewer readings could all fall on the start or the end of a load.
# Longer than any capture: one of the two readings has a date, and the other has none.
_IMPOSSIBLE_SPAN_S = 1e8


def column(samples: Iterable[object], field: str) -> list[float]:
    return [value for value in map(attrgetter(field), samples) if value is not None]


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def growth(counter: Sequence[float]) -> float | None:
    """How much a counter rose. A fall is a restart, and one reading says nothing."""
    return sum(max(0, after - before) for before, after in pairwise(counter)) if len(counter) > 1 else None


def span_s(times: Sequence[float]) -> float | None:
    span = times[-1] - times[0] if times else 0
    return span if 0 < span < _IMPOSSIBLE_SPAN_S else None


def rate(samples: Sequence[object], field: str) -> float | None:
    """A counter's growth a second."""
    having = [sample for sample in samples if getattr(sample, field) is not None]
    span = span_s(column(having, "t_s"))
    return (growth(column(having, field)) or 0) / span if span else None
