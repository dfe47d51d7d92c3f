"""A day's bill, its levels, the headroom and the GPUs set free, in words and tables."""

from collections.abc import Iterator

from perwatt.records.summary import Summary
from perwatt.records.tune_result import TuneResult
from perwatt.wording.phrases import LATENCY_NAMES, change, number, percent, seconds
from perwatt.wording.table import Table

NEARLY_A_DAY_S = 22 * 3600


def bill_lines(result: TuneResult) -> Iterator[str]:
    improved = result.verdict == "improved"
    if day := result.per_day:
        line = f"A day: {_before_after(day.baseline_kwh, day.best_kwh, improved)} kWh"
        if day.baseline_cost is not None and day.best_cost is not None:
            line += f", costing {_before_after(day.baseline_cost, day.best_cost, improved)}"
        covers_a_day = result.timeline and result.timeline.step_s * len(result.timeline.levels) >= NEARLY_A_DAY_S
        yield f"{line} (GPUs only{'' if covers_a_day else ', if this load lasts all day'})."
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


def _before_after(before: float, after: float, improved: bool) -> str:
    return f"{number(before)} -> {number(after)}" if improved else number(before)


def _figures(summary: Summary) -> list[str]:
    tails = (
        seconds(spread.p95) if summary.requests.sent else ""
        for spread in (summary.ttft_s, summary.tpot_s, summary.e2e_s)
    )
    return [number(summary.energy.mean_power_w if summary.energy else None), *tails]
