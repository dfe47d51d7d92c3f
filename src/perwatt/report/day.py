"""A day's levels of load, before and after, as a table."""

from perwatt.records.summary import Summary
from perwatt.records.tune_result import TuneResult
from perwatt.wording.phrases import LATENCY_NAMES, number, percent, seconds
from perwatt.wording.table import Table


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


def _figures(summary: Summary) -> list[str]:
    tails = (
        seconds(spread.p95) if summary.requests.sent else ""
        for spread in (summary.ttft_s, summary.tpot_s, summary.e2e_s)
    )
    return [number(summary.energy.mean_power_w if summary.energy else None), *tails]
