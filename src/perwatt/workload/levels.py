"""A trace that is too long to replay, as a few levels of load, each played from real stretches of it.

The trace is cut into windows as long as a run, and k-means clusters them by their prompt and output tokens. Each
cluster is a level, played from the windows nearest its centre. The peak is played from its busiest windows. So is any
other extreme, such as long prompts at night, that the peak does not cover.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from perwatt.records.day import IDLE, PEAK, Day, Level, Timeline
from perwatt.records.errors import InputError
from perwatt.records.load import DEFAULT_DURATION_S, Load, RequestClass, Stretch
from perwatt.records.units import format_seconds
from perwatt.workload.scale import at_rate, rate_of, steady
from perwatt.workload.trace import read_trace

LONGEST_REPLAY_S = 300.0  # At this length, the two dozen runs of a small study fit in two hours.
PAST_DURATION = 1.1  # A trace that outlasts the duration by less is as good as played whole.
LONGEST_SPAN_S = 35 * 86400.0
MAX_WINDOWS = 500_000
OUTPUT_WORK = 3.0  # prompt tokens that take a GPU about as long as one output token in a full batch
PEAK_S = 60.0  # The peak is averaged over this time, since a shorter one is mostly noise.
LENGTHS_S = 600.0  # Prompt and reply lengths are averaged over this time.
NEAR_PEAK = 0.95  # A window with this share of the peak's work counts as peak time.
EXTREME_FACTOR = 1.5  # A demand that gets this many times as high as it is at the peak becomes a level of its own.
MAX_EXTREMES = 2  # beside the peak: each adds a run to every trial
CLUSTER_TOLERANCE = 0.15  # Stop adding clusters once the mean distance to a centre is this share of the mean norm.
LEVEL_NAMES = (["usual"], ["low", "high"], ["low", "medium", "high"])
EXTREME_STRETCHES = 3  # of an extreme level; a proof plays all of them
TYPICAL_STRETCHES = 12  # of any other level
IDLE_RUN_S = 20.0  # An idle GPU's power is steady.
TIMELINE_STEPS = 336  # a week in half hours

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class _Windows:
    length_s: float
    starts_s: Floats
    sums: dict[str, Floats]  # for each class, three rows: its requests, prompt tokens and output tokens

    @property
    def total(self) -> Floats:
        total: Floats = np.sum(list(self.sums.values()), axis=0)
        return total

    def around(self, values: Floats, seconds: float) -> Floats:
        """The sum over so many seconds around each window."""
        count = max(1, min(round(seconds / self.length_s), len(values) // 4))
        return np.convolve(values, np.ones(count), "same")


def long_traces(load: Load) -> dict[str, RequestClass]:
    """The classes that replay a whole trace, if that takes longer than a run should."""
    traced = {
        name: request_class
        for name, request_class in load.classes.items()
        if request_class.trace and not (request_class.concurrency or request_class.stretch)
    }
    if not traced or load.requests or any(request_class.requests for request_class in load.classes.values()):
        return {}
    longest_s = PAST_DURATION * load.duration_s if load.duration_s else LONGEST_REPLAY_S
    return traced if _span_s(traced) > longest_s else {}


def find_day(load: Load, peak_rate_per_s: float | None = None) -> Day | None:
    """The levels of load, or None if one run covers the whole load."""
    day = _day_of(load, traced) if (traced := long_traces(load)) else None
    if not peak_rate_per_s:
        return day
    if day is None:
        day = Day(levels=[Level(name="usual", rate_per_s=rate_of(load), share_of_time=1.0, work=1.0)], usual="usual")
    top = day.levels[-1]
    if peak_rate_per_s <= top.rate_per_s:  # The study's own traffic already reaches that rate.
        return day if traced else None
    own = [
        replace(level, name=_below_peak(level.name), work=level.work * top.rate_per_s / peak_rate_per_s)
        for level in day.levels
    ]
    peak = replace(top, name=PEAK, rate_per_s=peak_rate_per_s, share_of_time=0.0, extreme=True, scaled=True)
    timeline = day.timeline and replace(day.timeline, levels=list(map(_below_peak, day.timeline.levels)))
    return Day(levels=[*own, peak], usual=_below_peak(day.usual), timeline=timeline)


def load_at(load: Load, level: Level, turn: int = 0) -> Load:
    """One run at this level. Each turn plays another stretch."""
    if level.starts_s:
        length_s = load.duration_s or DEFAULT_DURATION_S
        load = stretched(load, level.starts_s[turn % len(level.starts_s)], length_s)
    if level.name == IDLE:
        load = replace(load, duration_s=min(IDLE_RUN_S, length_s), warmup_s=min(IDLE_RUN_S / 4, load.warmup_s))
    return at_rate(steady(load), level.rate_per_s) if level.scaled else load


def stretched(load: Load, start_s: float, length_s: float) -> Load:
    """The load with each long trace cut to `length_s`, beginning `start_s` after their common start."""
    traced = long_traces(load)
    classes = {}
    for name, request_class in traced.items():
        own_s = start_s * request_class.speedup - _offset_s(request_class, traced)
        classes[name] = replace(
            request_class, stretch=Stretch(start_s=own_s, end_s=own_s + length_s * request_class.speedup)
        )
    return replace(load, classes=load.classes | classes, duration_s=length_s, wraps=True)


def peak_load(load: Load) -> Load:
    """The busiest stretch of a long trace, or else the load as it is."""
    return load_at(load, day.levels[-1]) if (day := find_day(load)) else load


def _below_peak(name: str) -> str:
    return "trace-peak" if name == PEAK else name


def _offset_s(request_class: RequestClass, traced: dict[str, RequestClass]) -> float:
    """How long after the earliest overlapping trace this one begins. Traces that overlap were cut from one log."""
    first_s = read_trace(request_class.trace or "").times_s[0]
    others = (read_trace(other.trace or "").times_s for other in traced.values())
    return float(first_s - min(times[0] for times in others if times[0] <= first_s <= times[-1]))


def _span_s(traced: dict[str, RequestClass]) -> float:
    ends_s = ((_offset_s(k, traced) + read_trace(k.trace or "").span_s) / k.speedup for k in traced.values())
    return float(max(ends_s))


def _windows(load: Load, traced: dict[str, RequestClass]) -> _Windows:
    length_s, span_s = load.duration_s or DEFAULT_DURATION_S, _span_s(traced)
    if span_s > LONGEST_SPAN_S:
        raise InputError(
            f"The trace spans {format_seconds(span_s)}, above the limit of {LONGEST_SPAN_S / 86400:.0f} days. Cut it,"
            " or look for a stray time. If its times are in milliseconds, name the column timestamp_ms."
        )
    # They overlap a little, so that the last one ends just after the last row.
    starts_s = np.linspace(0, span_s * (1 + 1e-9) - length_s, min(math.ceil(span_s / length_s), MAX_WINDOWS))
    sums = {}
    for name, request_class in traced.items():
        trace = read_trace(request_class.trace or "")
        own_s = trace.times_s[0] + (starts_s * request_class.speedup - _offset_s(request_class, traced))
        first, past = (
            np.searchsorted(trace.times_s, at_s) for at_s in (own_s, own_s + length_s * request_class.speedup)
        )
        rows = [past - first]
        for tokens in (trace.prompt_tokens, trace.output_tokens):
            before = np.zeros(len(trace) + 1, np.int64)
            np.cumsum(tokens, out=before[1:])
            rows.append(before[past] - before[first])
        sums[name] = np.array(rows, dtype=np.float64)
    return _Windows(length_s, starts_s, sums)


def _day_of(load: Load, traced: dict[str, RequestClass]) -> Day:
    windows = _windows(load, traced)
    requests, prompts, outputs = windows.total
    work = prompts + OUTPUT_WORK * outputs
    others = replace(
        load, classes={name: request_class for name, request_class in load.classes.items() if name not in traced}
    )
    rates = requests / windows.length_s + rate_of(others)
    peak = _busiest(windows.around(work, PEAK_S) * (work > 0))
    played = dict(_extremes(windows, work, peak)) | {PEAK: peak}
    names = np.full(len(work), "", dtype=object)
    names[work >= NEAR_PEAK * work[peak].mean()] = PEAK
    for name, indices in played.items():
        names[indices] = name
    typical = {}
    if not others.classes and (empty := np.flatnonzero(requests == 0)).size:
        names[empty], typical[IDLE] = IDLE, empty[:1]
    # Power grows about as the root of the load, so the levels lie closer together where the load is low.
    rest = np.flatnonzero(names == "")
    for name, members, nearest in _clusters(np.sqrt([prompts[rest], OUTPUT_WORK * outputs[rest]]).T):
        names[rest[members]], typical[name] = name, rest[nearest]
    levels = []
    for name, indices in (typical | played).items():
        among = indices if name in played else names == name
        level = Level(
            name=name,
            rate_per_s=float(rates[among].mean()),
            share_of_time=float(np.mean(names == name)),
            work=float(work[among].mean() / work[peak].mean()),
            starts_s=windows.starts_s[indices].tolist(),
            extreme=name in played,
        )
        levels.append(level)

    def unusual(name: str) -> tuple[int, bool, float]:
        first = (typical | played)[name][0]
        absent = sum(not sums[0, first] for sums in windows.sums.values())
        return absent, name in played, abs(work[first] - work[work > 0].mean())

    return Day(levels=levels, usual=min(typical | played, key=unusual), timeline=_timeline(windows, rates, names))


def _busiest(demand: Floats) -> Indices:
    """The windows with the highest demand: at most a tenth of those that have any."""
    return np.argsort(-demand, kind="stable")[: max(1, min(EXTREME_STRETCHES, np.count_nonzero(demand) // 10))]


def _extremes(windows: _Windows, work: Floats, peak: Indices) -> Iterator[tuple[str, Indices]]:
    """Long prompts at night, or one class's own busy hour, can break a limit that holds at the peak."""
    demands = {}
    for name, (requests, prompts, outputs) in windows.sums.items():
        owner = f"{name}-" if len(windows.sums) > 1 else ""
        nearby = np.maximum(windows.around(requests, LENGTHS_S), 1)
        for side, tokens in (("prompts", prompts), ("replies", outputs)):
            demands[f"{owner}most-{side}"] = windows.around(tokens, PEAK_S), windows.around(requests, PEAK_S)
            demands[f"{owner}long-{side}"] = windows.around(tokens, LENGTHS_S) / nearby * (requests > 0), nearby
    # Discount each mean by three standard errors: the maximum of many small samples is high by chance alone.
    lower_bound = {
        name: demand * np.clip(1 - 3 / np.sqrt(count + 1), 0, 1) for name, (demand, count) in demands.items()
    }
    covered = peak
    for _ in range(MAX_EXTREMES):
        excess = {
            name: lower_bound[name].max() / max(demand[covered].max(), 1) for name, (demand, _) in demands.items()
        }
        if excess[name := max(excess, key=excess.__getitem__)] < EXTREME_FACTOR:
            return
        indices = _busiest(np.where(lower_bound[name] * math.sqrt(EXTREME_FACTOR) >= lower_bound[name].max(), work, 0))
        covered = np.concatenate([covered, indices])
        yield name, indices


def _clusters(points: Floats) -> Iterator[tuple[str, Indices, Indices]]:
    """K-means with the fewest clusters that fit. Yields each one's name, members, and members nearest its centre."""
    if not len(points):
        return
    ordered = points[np.argsort((points**2).sum(axis=1))]
    for count in range(1, min(len(LEVEL_NAMES), max(1, len(points) // 4)) + 1):
        centres = np.array([part.mean(axis=0) for part in np.array_split(ordered, count)])
        for _ in range(20):
            distances = np.linalg.norm(points[:, None] - centres, axis=2)
            assigned = distances.argmin(axis=1)
            groups = [np.flatnonzero(assigned == place) for place in np.unique(assigned)]
            centres = np.array([points[group].mean(axis=0) for group in groups])
        if distances.min(axis=1).mean() <= CLUSTER_TOLERANCE * np.linalg.norm(points, axis=1).mean():
            break
    groups.sort(key=lambda group: float((points[group] ** 2).sum(axis=1).mean()))
    for name, group in zip(LEVEL_NAMES[len(groups) - 1], groups, strict=True):
        off = np.linalg.norm(points[group] - points[group].mean(axis=0), axis=1)
        yield (
            name,
            group,
            group[np.argsort(off, kind="stable")[: min(TYPICAL_STRETCHES, math.ceil(len(group) / 2))]],
        )


def _timeline(windows: _Windows, rates: Floats, names: NDArray[np.object_]) -> Timeline:
    """A step shows its busiest window, so that no burst is averaged away."""
    size = math.ceil(len(rates) / TIMELINE_STEPS)
    busiest = [at + int(rates[at : at + size].argmax()) for at in range(0, len(rates), size)]
    step_s = float(windows.starts_s[1] * size)
    return Timeline(step_s=step_s, rates_per_s=rates[busiest].round(3).tolist(), levels=names[busiest].tolist())
