"""When an open loop's conversations begin."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from random import Random

from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.workload.trace import read_trace

SHARED_CLOCK_S = 60.0  # traces that begin so close together were cut from one log


def rows_of(request_class: RequestClass) -> range:
    """The rows of its trace that the class plays."""
    times = read_trace(request_class.trace or "").times_s
    if not (stretch := request_class.stretch):
        return range(len(times))
    return range(bisect_left(times, times[0] + stretch.start_s), bisect_left(times, times[0] + stretch.end_s))


def arrivals(load: Load, name: str, *, warmup: bool = False) -> Iterator[float]:
    """Seconds from the start, in order. They are endless, except for a whole trace or an empty stretch."""
    request_class = load.classes[name]
    if request_class.trace and (stretch := request_class.stretch):
        times, rows = read_trace(request_class.trace).times_s, rows_of(request_class)
        once = [float(times[row] - times[0] - stretch.start_s) for row in rows]
        laps = itertools.count() if once else ()
        return ((lap * stretch.length_s + time) / request_class.speedup for lap in laps for time in once)
    if request_class.trace:
        times = read_trace(request_class.trace).times_s
        starts = [read_trace(other.trace).times_s[0] for other in load.classes.values() if other.trace]
        zero = min(start for start in starts if start >= times[0] - SHARED_CLOCK_S)
        return (float(time - zero) / request_class.speedup for time in times)
    if not isinstance(request_class.rate, int | float):
        raise InputError(f"workload.{name}: only `perwatt bench` can search for `rate: auto`. Give a number.")
    gap = request_class.turns / request_class.rate  # the rate is of requests, and each arrival brings all its turns
    if request_class.arrivals == "constant":
        return (number * gap for number in itertools.count())
    rng = Random(f"{load.seed}/{name}/{warmup}/arrivals")
    shape = request_class.burstiness if request_class.arrivals == "bursty" else 1.0
    return itertools.accumulate(rng.gammavariate(shape, gap / shape) for _ in itertools.count())
