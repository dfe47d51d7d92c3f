"""A load with the warm-up and the duration that perwatt chose for it."""

import heapq
import itertools
import math

from msgspec.structs import replace

from perwatt.records.load import DEFAULT_DURATION_S, Load, Timing
from perwatt.records.study import Study
from perwatt.workload.arrivals import arrivals
from perwatt.workload.levels import long_traces
from perwatt.workload.scale import steady

ARRIVALS_A_WINDOW, FEWEST_ARRIVALS = 10, 2
LONGEST_FOR_RAREST_S, LONGEST_FOR_ALL_S = 600.0, 4 * 3600.0  # A rare class beside a busy one makes every run longer.


def with_enough_arrivals(study: Study, load: Load) -> Load:
    """Unless the study gives the duration, the window is long enough for sparse traffic to show in it."""
    if study.duration_s or study.requests or not load.duration_s:
        return load
    rates = [each.rate for each in load.classes.values() if isinstance(each.rate, int | float)]
    wanted_s = min(ARRIVALS_A_WINDOW / min(rates, default=math.inf), LONGEST_FOR_RAREST_S)
    if len(rates) == len(load.classes):
        # By chance a window may hold far fewer than expected, or none, and the seed tells beforehand.
        times_s = heapq.merge(*(arrivals(load, name) for name in load.classes))
        drawn_s = next(itertools.islice(times_s, FEWEST_ARRIVALS, None))
        wanted_s = max(wanted_s, min(max(ARRIVALS_A_WINDOW / sum(rates), drawn_s), LONGEST_FOR_ALL_S))
    return replace(load, duration_s=max(load.duration_s, float(math.ceil(wanted_s))))


def with_timing(load: Load, timing: Timing) -> Load:
    """A trace that is too short to be cut into windows of this duration is played in a loop."""
    load = replace(load, warmup_s=timing.warmup_s, wraps=True)
    if timing.duration_s <= (load.duration_s or DEFAULT_DURATION_S):
        return load
    longer = replace(load, duration_s=timing.duration_s)
    if long_traces(load) and long_traces(longer):
        return longer
    looped = steady(load)
    return replace(looped, duration_s=max(looped.duration_s or 0.0, timing.duration_s))


def timing_of(load: Load) -> Timing | None:
    """What `with_timing` gave this load, if anything."""
    return Timing(load.warmup_s, load.duration_s or 0.0) if load.wraps else None
