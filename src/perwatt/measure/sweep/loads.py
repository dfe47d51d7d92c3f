"""A study's traffic at any rate: the same lengths, the same mix of classes and, from a trace, its busiest stretch."""

import itertools

from msgspec.structs import replace

from perwatt.analysis.capacity import FIRST_STREAMS
from perwatt.records.load import DEFAULT_DURATION_S, Load, RequestClass
from perwatt.records.study import Study
from perwatt.workload.arrivals import arrivals
from perwatt.workload.levels import peak_load
from perwatt.workload.scale import at_rate, rate_of, steady


def busiest(study: Study) -> Load:
    classes = {name: replace(kind, rate=1.0) if kind.rate == "auto" else kind for name, kind in study.workload.items()}
    timed = replace(study.load, classes=classes, duration_s=study.duration_s or DEFAULT_DURATION_S, requests=None)
    return steady(peak_load(timed))


def peak_rate(study: Study, load: Load) -> float | None:
    """Where the study knows one. `load` is its busiest."""
    traced = any(kind.trace and not kind.concurrency for kind in load.classes.values())
    return max(study.peak_rate or 0, rate_of(load) if traced else 0) or None


def load_at(load: Load, rate_per_s: float, requests: int | None) -> Load:
    """With `requests`, the window is as long as so many take to arrive."""
    load = at_rate(replace(load, duration_s=requests / rate_per_s if requests else load.duration_s), rate_per_s)
    return replace(load, classes={name: _with_exact_count(load, name) for name in load.classes})


def closed_loop(load: Load, requests: int | None) -> Load:
    """The same mix in a closed loop, whose rate is a first guess of the capacity."""
    classes = {
        name: kind if kind.concurrency else replace(kind, rate=None, concurrency=max(1, round(_rate(load, kind))))
        for name, kind in at_rate(load, FIRST_STREAMS).classes.items()
    }
    return replace(load, classes=classes, requests=requests, duration_s=None if requests else load.duration_s)


def _rate(load: Load, kind: RequestClass) -> float:
    return rate_of(replace(load, classes={"": kind}))


def _with_exact_count(load: Load, name: str) -> RequestClass:
    """Chance puts a hundred expected arrivals 10% off, and would put the point as far. So time stretches to fit."""
    kind, window_s = load.classes[name], load.duration_s or 0.0
    count = round(_rate(load, kind) * window_s / kind.turns)
    if not count or kind.arrivals == "constant":
        return kind
    last_s, next_s = itertools.islice(arrivals(load, name), count - 1, count + 1)
    factor = (last_s + next_s) / 2 / window_s if next_s > last_s else 1.0  # A trace's rows may come at once.
    return at_rate(replace(load, classes={name: kind}), _rate(load, kind) * factor).classes[name]
