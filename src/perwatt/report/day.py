"""A day's bill, its levels, the headroom and the GPUs set free, in words and tables."""

from collections.abc import Iterator

from perwatt.records.day import Day
from perwatt.records.finding import Finding
from perwatt.records.reasons import Headroom
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.tune_result import TuneResult
from perwatt.report.phrases import LATENCY_NAMES, change, number, percent, seconds
from perwatt.report.tables import Table
from perwatt.workload.levels import long_traces

LOST_REDUNDANCY = "One replica is left, so redundancy is lost: if it fails or restarts, nothing serves."


def day_notes(study: Study, goal: str, day: Day | None) -> Iterator[str]:
    """What the study's load covers, said before it begins."""
    if day and day.timeline:
        span = seconds(day.timeline.step_s * len(day.timeline.levels))
        levels = (
            f"{level.name} ({number(level.rate_per_s)}/s, {percent(level.share_of_time)})" for level in day.levels
        )
        yield f"The trace's {span} are played as these levels: {', '.join(levels)}."
    elif goal != "throughput" and long_traces(study.load):
        yield "This study was begun before tune planned for whole traces. For the whole day, give --out a new folder."
    elif study.requests and goal != "throughput" and any(kind.trace for kind in study.workload.values()):
        yield f"Only the trace's first {study.requests:,} rows are played. Without --requests, all of it counts."
    if study.peak_rate and not (day and day.levels[-1].scaled):
        yield "--peak-rate adds nothing: the study's own load is as high."


def bill_lines(result: TuneResult) -> Iterator[str]:
    improved = result.verdict == "improved"
    if day := result.per_day:
        line = f"A day: {_before_after(day.baseline_kwh, day.best_kwh, improved)} kWh"
        if day.baseline_cost is not None and day.best_cost is not None:
            line += f", costing {_before_after(day.baseline_cost, day.best_cost, improved)}"
        yield f"{line} (GPUs only{'' if result.timeline else ', if this load lasts all day'})."
    if result.freed_gpus:
        names = (gpu.uuid if gpu.index is None else f"GPU {gpu.index}" for gpu in result.freed_gpus)
        priced = result.per_day and result.per_day.best_cost is not None
        counted = "Their idle draw still counts" + (", but no price per GPU-hour" if priced else "")
        yield f"GPUs set free: {', '.join(names)}. {counted}."
    if room := result.capacity:
        both = f"{number(room.baseline_per_s)} -> {number(room.best_per_s)} requests/s"
        yield f"Capacity: about {both} ({change(room.baseline_per_s, room.best_per_s)})."


def levels_table(result: TuneResult) -> Table:
    """With the replicas that an autoscaler would keep, where those differ."""
    improved, scales = result.verdict == "improved", len({level.replicas for level in result.levels}) > 1
    rows = []
    for level in result.levels:
        before, after = (_figures(side) for side in (level.baseline, level.best))
        cells = [f"{old} -> {new}" if improved and old != new else old for old, new in zip(before, after, strict=True)]
        row = [level.name, number(level.rate_per_s), percent(level.share_of_time), *cells]
        rows.append([*row, number(level.replicas)] if scales else row)
    headers = ["Level", "req/s", "time", "power W", *(f"{LATENCY_NAMES[name]} p95" for name in ("ttft", "tpot", "e2e"))]
    return Table("", [*headers, "replicas"] if scales else headers, rows)


def headroom_finding(room: Headroom, *, peak_given: bool) -> Finding:
    evidence = f"The recipe does not hold at {number(room.wanted_per_s)} requests a second, a quarter above the peak."
    if room.baseline_per_s:
        evidence += f" It holds up to about {number(room.held_per_s)}, and the baseline {number(room.baseline_per_s)}."
    return Finding(
        code="no-headroom",
        severity="note" if peak_given else "problem",
        evidence=evidence,
        advice=f"If traffic may grow, tune again with --peak-rate {room.wanted_per_s:.3g} or more.",
    )


def headroom_note(room: Headroom) -> str:
    """Where the capacity could not be found."""
    if room.held_per_s is None:
        return "No time was left to check the recipe at a higher load. Give a larger --budget, or --peak-rate."
    held = f"The recipe held at {number(room.held_per_s)} requests a second. " if room.held_per_s else ""
    return f"{held}Its capacity and the baseline's were not both found: `perwatt sweep` measures them."


def _before_after(before: float, after: float, improved: bool) -> str:
    return f"{number(before)} -> {number(after)}" if improved else number(before)


def _figures(summary: Summary) -> list[str]:
    tails = (
        seconds(spread.p95) if summary.requests.sent else ""
        for spread in (summary.ttft_s, summary.tpot_s, summary.e2e_s)
    )
    return [number(summary.energy.mean_power_w if summary.energy else None), *tails]
