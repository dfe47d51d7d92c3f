"""When an open loop's conversations begin."""

import itertools
from collections.abc import Iterator
from random import Random

from perwatt.records.errors import InputError
from perwatt.records.load import Load
from perwatt.workload.trace import read_trace

SHARED_CLOCK_S = 60.0  # traces that begin so close together were cut from one log


def arrivals(load: Load, name: str, *, warmup: bool = False) -> Iterator[float]:
    """Seconds from the start, in order. Only a trace's come to an end."""
    kind = load.classes[name]
    if kind.trace:
        times = read_trace(kind.trace).times_s
        starts = [read_trace(other.trace).times_s[0] for other in load.classes.values() if other.trace]
        zero = min(start for start in starts if start >= times[0] - SHARED_CLOCK_S)
        return ((time - zero) / kind.speedup for time in times)
    if not isinstance(kind.rate, int | float):
        raise InputError(f"workload.{name}: only `perwatt bench` can search for `rate: auto`. Give a number.")
    gap = kind.turns / kind.rate  # the rate is of requests, and each arrival brings all its turns
    if kind.arrivals == "constant":
        return (number * gap for number in itertools.count())
    rng = Random(f"{load.seed}/{name}/{warmup}/arrivals")
    shape = kind.burstiness if kind.arrivals == "bursty" else 1.0
    return itertools.accumulate(rng.gammavariate(shape, gap / shape) for _ in itertools.count())
