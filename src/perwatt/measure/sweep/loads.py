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
    classes = {
        name: replace(request_class, rate=1.0) if request_class.rate == "auto" else request_class
        for name, request_class in study.workload.items()
    }
    timed = replace(study.load, classes=classes, duration_s=study.duration_s or DEFAULT_DURATION_S, requests=None)
    return steady(peak_load(timed))


def peak_rate(study: Study, load: Load) -> float | None:
    """Where the study knows one. `load` is its busiest."""
    traced = any(request_class.trace and not request_class.concurrency for request_class in load.classes.values())
    return max(study.peak_rate or 0, rate_of(load) if traced else 0) or None


def load_at(load: Load, rate_per_s: float, requests: int | None) -> Load:
    """With `requests`, the window is as long as that many requests take to arrive."""
    load = at_rate(replace(load, duration_s=requests / rate_per_s if requests else load.duration_s), rate_per_s)
    return replace(load, classes={name: _with_exact_count(load, name) for name in load.classes})


def closed_loop(load: Load, requests: int | None) -> Load:
    """The same mix in a closed loop, whose rate is a first guess of the capacity."""
    classes = {
        name: request_class
        if request_class.concurrency
        else replace(request_class, rate=None, concurrency=max(1, round(_rate(load, request_class))))
        for name, request_class in at_rate(load, FIRST_STREAMS).classes.items()
    }
    return replace(load, classes=classes, requests=requests, duration_s=None if requests else load.duration_s)


def _rate(load: Load, request_class: RequestClass) -> float:
    return rate_of(replace(load, classes={"": request_class}))


def _with_exact_count(load: Load, name: str) -> RequestClass:
    """Scale time so that the window holds the expected arrivals. By chance, a hundred would be about 10% off."""
    request_class, window_s = load.classes[name], load.duration_s or 0.0
    count = round(_rate(load, request_class) * window_s / request_class.turns)
    if not count or request_class.arrivals == "constant":
        return request_class
    last_s, next_s = itertools.islice(arrivals(load, name), count - 1, count + 1)
    factor = (last_s + next_s) / 2 / window_s if next_s > last_s else 1.0  # A trace's rows may come at once.
    return at_rate(replace(load, classes={name: request_class}), _rate(load, request_class) * factor).classes[name]
