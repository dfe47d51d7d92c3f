"""The same traffic at another rate."""

from msgspec.structs import replace

from perwatt.records.load import DEFAULT_DURATION_S, Load, RequestClass, Stretch
from perwatt.workload.arrivals import rows_of
from perwatt.workload.source import streams_of
from perwatt.workload.trace import read_trace

SHORTEST_LOOP_S = 1.0  # A trace whose rows all came at once has no rate of its own.


def rate_of(load: Load) -> float:
    """Requests a second, of the classes in an open loop."""
    return sum(_rate(request_class) for request_class in load.classes.values() if not streams_of(request_class))


def at_rate(load: Load, rate_per_s: float) -> Load:
    """Scale the open-loop classes to this total rate. If there are none, the closed loops become open ones first."""
    if all(map(streams_of, load.classes.values())):
        load = replace(
            load, classes={name: _as_open_loop(request_class) for name, request_class in load.classes.items()}
        )
    factor = rate_per_s / rate_of(load)
    return replace(load, classes={name: _scaled(request_class, factor) for name, request_class in load.classes.items()})


def steady(load: Load) -> Load:
    """The load with a fixed duration and no request count. Traces loop, and by default the window holds one lap."""
    classes = {
        name: replace(
            request_class,
            requests=None,
            stretch=_stretch(request_class)
            if request_class.trace and not request_class.concurrency
            else request_class.stretch,
        )
        for name, request_class in load.classes.items()
    }
    loops_s = [
        request_class.stretch.length_s / request_class.speedup
        for request_class in classes.values()
        if request_class.stretch
    ]
    return replace(
        load, classes=classes, requests=None, duration_s=load.duration_s or max(loops_s or [DEFAULT_DURATION_S])
    )


def _stretch(request_class: RequestClass) -> Stretch:
    """The class's own stretch, or else its whole trace plus one mean gap between arrivals."""
    trace = read_trace(request_class.trace or "")
    whole_s = float(trace.span_s) * len(trace) / max(1, len(trace) - 1)
    return request_class.stretch or Stretch(start_s=0.0, end_s=max(whole_s, SHORTEST_LOOP_S))


def _rate(request_class: RequestClass) -> float:
    if request_class.trace:
        return len(rows_of(request_class)) / _stretch(request_class).length_s * request_class.speedup
    return request_class.rate if isinstance(request_class.rate, int | float) else 0.0


def _as_open_loop(request_class: RequestClass) -> RequestClass:
    """A closed loop as an open one, at one request a second for each stream, so the classes keep their proportions."""
    streams = streams_of(request_class) or 1
    if request_class.trace:
        return replace(request_class, concurrency=None, speedup=request_class.speedup * streams / _rate(request_class))
    return replace(request_class, concurrency=None, rate=float(streams))


def _scaled(request_class: RequestClass, factor: float) -> RequestClass:
    if streams_of(request_class):
        return request_class
    return (
        replace(request_class, speedup=request_class.speedup * factor)
        if request_class.trace
        else replace(request_class, rate=_rate(request_class) * factor)
    )
