"""A trace that is too long to replay, as a few levels of load, each played from real stretches of it.

The trace is cut into windows as long as a run. Windows that ask for like work form a level, and those nearest to its
middle stand for it. The peak, and any other demand that the peak does not cover, is played from its hardest windows.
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

LONGEST_REPLAY_S = 300.0  # The two dozen runs of a small study then fit two hours.
PAST_DURATION = 1.1  # A trace that outlasts the duration by less is as good as played whole.
LONGEST_SPAN_S = 35 * 86400.0
MOST_WINDOWS = 500_000
OUTPUT_WORK = 3.0  # prompt tokens that take a GPU about as long as one output token in a full batch
PEAK_S = 60.0  # Over less, the busiest window is mostly chance.
LENGTHS_S = 600.0  # what lengths are averaged over
AS_PEAK = 0.95  # of the peak's work: a window above this counts to the peak's share
UNCOVERED = 1.5  # times what the peak has of a demand: from here on, the limits are checked at its own highest too
MOST_EXTREMES = 2  # beside the peak: each adds a run to every trial
ALIKE = 0.15  # One level will do where the roots of the windows' work differ by less than this share.
NAMES = (["usual"], ["low", "high"], ["low", "medium", "high"])
HARDEST, NEAREST = 3, 12  # the stretches of an extreme level, all of which a proof plays, and of another
IDLE_RUN_S = 20.0  # An idle GPU's power is steady.
TIMELINE_STEPS = 336  # a week in half hours

Floats = NDArray[np.float64]
Places = NDArray[np.intp]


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
        name: kind for name, kind in load.classes.items() if kind.trace and not (kind.concurrency or kind.stretch)
    }
    if not traced or load.requests or any(kind.requests for kind in load.classes.values()):
        return {}
    longest_s = PAST_DURATION * load.duration_s if load.duration_s else LONGEST_REPLAY_S
    return traced if _span_s(traced) > longest_s else {}


def find_day(load: Load, peak_rate_per_s: float | None = None) -> Day | None:
    """None where one run shows all of the load."""
    day = _cut(load, traced) if (traced := long_traces(load)) else None
    if not peak_rate_per_s:
        return day
    if day is None:
        day = Day(levels=[Level(name="usual", rate_per_s=rate_of(load), share_of_time=1.0, work=1.0)], usual="usual")
    top = day.levels[-1]
    if peak_rate_per_s <= top.rate_per_s:  # The study's own traffic is as busy.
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
    """So much of the long traces, from so long after they begin."""
    traced = long_traces(load)
    classes = {}
    for name, kind in traced.items():
        own_s = start_s * kind.speedup - _late_s(kind, traced)
        classes[name] = replace(kind, stretch=Stretch(start_s=own_s, end_s=own_s + length_s * kind.speedup))
    return replace(load, classes=load.classes | classes, duration_s=length_s, wraps=True)


def peak_load(load: Load) -> Load:
    """The busiest stretch of a long trace, or else the load as it is."""
    return load_at(load, day.levels[-1]) if (day := find_day(load)) else load


def _below_peak(name: str) -> str:
    return "trace-peak" if name == PEAK else name


def _late_s(kind: RequestClass, traced: dict[str, RequestClass]) -> float:
    """Traces that overlap in time were cut from one log: by how much this one begins after it."""
    first_s = read_trace(kind.trace or "").times_s[0]
    others = (read_trace(other.trace or "").times_s for other in traced.values())
    return float(first_s - min(times[0] for times in others if times[0] <= first_s <= times[-1]))


def _span_s(traced: dict[str, RequestClass]) -> float:
    ends_s = ((_late_s(k, traced) + read_trace(k.trace or "").span_s) / k.speedup for k in traced.values())
    return float(max(ends_s))


def _windows(load: Load, traced: dict[str, RequestClass]) -> _Windows:
    length_s, span_s = load.duration_s or DEFAULT_DURATION_S, _span_s(traced)
    if span_s > LONGEST_SPAN_S:
        raise InputError(
            f"The trace spans {format_seconds(span_s)}, above the limit of {LONGEST_SPAN_S / 86400:.0f} days. Cut it,"
            " or look for a stray time. If its times are in milliseconds, name the column timestamp_ms."
        )
    # They overlap a little, so that the last one ends just after the last row.
    starts_s = np.linspace(0, span_s * (1 + 1e-9) - length_s, min(math.ceil(span_s / length_s), MOST_WINDOWS))
    sums = {}
    for name, kind in traced.items():
        trace = read_trace(kind.trace or "")
        own_s = trace.times_s[0] + (starts_s * kind.speedup - _late_s(kind, traced))
        first, past = (np.searchsorted(trace.times_s, at_s) for at_s in (own_s, own_s + length_s * kind.speedup))
        rows = [past - first]
        for tokens in (trace.prompt_tokens, trace.output_tokens):
            before = np.zeros(len(trace) + 1, np.int64)
            np.cumsum(tokens, out=before[1:])
            rows.append(before[past] - before[first])
        sums[name] = np.array(rows, dtype=np.float64)
    return _Windows(length_s, starts_s, sums)


def _cut(load: Load, traced: dict[str, RequestClass]) -> Day:
    windows = _windows(load, traced)
    requests, prompts, outputs = windows.total
    work = prompts + OUTPUT_WORK * outputs
    others = replace(load, classes={name: kind for name, kind in load.classes.items() if name not in traced})
    rates = requests / windows.length_s + rate_of(others)
    peak = _hardest(windows.around(work, PEAK_S) * (work > 0))
    played = dict(_uncovered(windows, work, peak)) | {PEAK: peak}
    names = np.full(len(work), "", dtype=object)
    names[work >= AS_PEAK * work[peak].mean()] = PEAK
    for name, places in played.items():
        names[places] = name
    typical = {}
    if not others.classes and (empty := np.flatnonzero(requests == 0)).size:
        names[empty], typical[IDLE] = IDLE, empty[:1]
    # Power grows about as the root of the load, so the levels lie closer together where the load is low.
    rest = np.flatnonzero(names == "")
    for name, members, nearest in _clusters(np.sqrt([prompts[rest], OUTPUT_WORK * outputs[rest]]).T):
        names[rest[members]], typical[name] = name, rest[nearest]
    levels = []
    for name, places in (typical | played).items():
        among = places if name in played else names == name
        level = Level(
            name=name,
            rate_per_s=float(rates[among].mean()),
            share_of_time=float(np.mean(names == name)),
            work=float(work[among].mean() / work[peak].mean()),
            starts_s=windows.starts_s[places].tolist(),
            extreme=name in played,
        )
        levels.append(level)

    def unusual(name: str) -> tuple[int, bool, float]:
        first = (typical | played)[name][0]
        absent = sum(not sums[0, first] for sums in windows.sums.values())
        return absent, name in played, abs(work[first] - work[work > 0].mean())

    return Day(levels=levels, usual=min(typical | played, key=unusual), timeline=_timeline(windows, rates, names))


def _hardest(demand: Floats) -> Places:
    """At most a tenth of the windows that have any."""
    return np.argsort(-demand, kind="stable")[: max(1, min(HARDEST, np.count_nonzero(demand) // 10))]


def _uncovered(windows: _Windows, work: Floats, peak: Places) -> Iterator[tuple[str, Places]]:
    """Long prompts at night, or one class's own busy hour, can break a limit that holds at the peak."""
    demands = {}
    for name, (requests, prompts, outputs) in windows.sums.items():
        owner = f"{name}-" if len(windows.sums) > 1 else ""
        nearby = np.maximum(windows.around(requests, LENGTHS_S), 1)
        for side, tokens in (("prompts", prompts), ("replies", outputs)):
            demands[f"{owner}most-{side}"] = windows.around(tokens, PEAK_S), windows.around(requests, PEAK_S)
            demands[f"{owner}long-{side}"] = windows.around(tokens, LENGTHS_S) / nearby * (requests > 0), nearby
    # The highest of many means of a few requests is high by chance alone.
    sure = {name: demand * np.clip(1 - 3 / np.sqrt(count + 1), 0, 1) for name, (demand, count) in demands.items()}
    covered = peak
    for _ in range(MOST_EXTREMES):
        excess = {name: sure[name].max() / max(demand[covered].max(), 1) for name, (demand, _) in demands.items()}
        if excess[name := max(excess, key=excess.__getitem__)] < UNCOVERED:
            return
        places = _hardest(np.where(sure[name] * math.sqrt(UNCOVERED) >= sure[name].max(), work, 0))
        covered = np.concatenate([covered, places])
        yield name, places


def _clusters(points: Floats) -> Iterator[tuple[str, Places, Places]]:
    """By k-means, with as few as will do: each one's name, its members, and those nearest to its middle."""
    if not len(points):
        return
    ordered = points[np.argsort((points**2).sum(axis=1))]
    for count in range(1, min(len(NAMES), max(1, len(points) // 4)) + 1):
        centres = np.array([part.mean(axis=0) for part in np.array_split(ordered, count)])
        for _ in range(20):
            apart = np.linalg.norm(points[:, None] - centres, axis=2)
            home = apart.argmin(axis=1)
            groups = [np.flatnonzero(home == place) for place in np.unique(home)]
            centres = np.array([points[group].mean(axis=0) for group in groups])
        if apart.min(axis=1).mean() <= ALIKE * np.linalg.norm(points, axis=1).mean():
            break
    groups.sort(key=lambda group: float((points[group] ** 2).sum(axis=1).mean()))
    for name, group in zip(NAMES[len(groups) - 1], groups, strict=True):
        off = np.linalg.norm(points[group] - points[group].mean(axis=0), axis=1)
        yield name, group, group[np.argsort(off, kind="stable")[: min(NEAREST, math.ceil(len(group) / 2))]]


def _timeline(windows: _Windows, rates: Floats, names: NDArray[np.object_]) -> Timeline:
    """A step shows its busiest window, so that no burst is averaged away."""
    size = math.ceil(len(rates) / TIMELINE_STEPS)
    busiest = [at + int(rates[at : at + size].argmax()) for at in range(0, len(rates), size)]
    step_s = float(windows.starts_s[1] * size)
    return Timeline(step_s=step_s, rates_per_s=rates[busiest].round(3).tolist(), levels=names[busiest].tolist())
