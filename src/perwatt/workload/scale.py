"""The same traffic at another rate."""

from msgspec.structs import replace

from perwatt.records.load import DEFAULT_DURATION_S, Load, RequestClass, Stretch
from perwatt.workload.arrivals import rows_of
from perwatt.workload.source import streams_of
from perwatt.workload.trace import read_trace

SHORTEST_LOOP_S = 1.0  # A trace whose rows all came at once has no rate of its own.


def rate_of(load: Load) -> float:
    """Requests a second, of the classes in an open loop."""
    return sum(_rate(kind) for kind in load.classes.values() if not streams_of(kind))


def at_rate(load: Load, rate_per_s: float) -> Load:
    """The open loops share this rate as they did their own. Where there is none, the closed loops are opened."""
    if all(map(streams_of, load.classes.values())):
        load = replace(load, classes={name: _opened(kind) for name, kind in load.classes.items()})
    factor = rate_per_s / rate_of(load)
    return replace(load, classes={name: _faster(kind, factor) for name, kind in load.classes.items()})


def steady(load: Load) -> Load:
    """For a fixed time and with no count, a trace going round and round. The window holds a short trace once."""
    classes = {
        name: replace(
            kind, requests=None, stretch=_stretch(kind) if kind.trace and not kind.concurrency else kind.stretch
        )
        for name, kind in load.classes.items()
    }
    loops_s = [kind.stretch.length_s / kind.speedup for kind in classes.values() if kind.stretch]
    return replace(
        load, classes=classes, requests=None, duration_s=load.duration_s or max(loops_s or [DEFAULT_DURATION_S])
    )


def _stretch(kind: RequestClass) -> Stretch:
    """Its own, or else its whole trace and one mean gap."""
    trace = read_trace(kind.trace or "")
    whole_s = float(trace.span_s) * len(trace) / max(1, len(trace) - 1)
    return kind.stretch or Stretch(start_s=0.0, end_s=max(whole_s, SHORTEST_LOOP_S))


def _rate(kind: RequestClass) -> float:
    if kind.trace:
        return len(rows_of(kind)) / _stretch(kind).length_s * kind.speedup
    return kind.rate if isinstance(kind.rate, int | float) else 0.0


def _opened(kind: RequestClass) -> RequestClass:
    """At one request a second for each stream, which keeps the classes in proportion."""
    streams = streams_of(kind) or 1
    if kind.trace:
        return replace(kind, concurrency=None, speedup=kind.speedup * streams / _rate(kind))
    return replace(kind, concurrency=None, rate=float(streams))


def _faster(kind: RequestClass, factor: float) -> RequestClass:
    if streams_of(kind):
        return kind
    return replace(kind, speedup=kind.speedup * factor) if kind.trace else replace(kind, rate=_rate(kind) * factor)
