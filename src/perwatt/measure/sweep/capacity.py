"""The capacity that runs at several rates show, and how far it can be trusted."""

import math
from collections.abc import Mapping, Sequence

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.capacity import shortfall
from perwatt.analysis.latency import latency_interval
from perwatt.analysis.settling import needed_duration_s
from perwatt.records.metric import Metric
from perwatt.records.run import Run
from perwatt.records.sweep_result import Capacity, Point


def capacity_of(runs: Mapping[float, Run]) -> Capacity | None:
    """From runs by their rate. None unless the server kept up at one rate and fell short at a higher one."""
    short = [rate for rate, run in runs.items() if shortfall(run)]
    # A rate that passed above one that failed was lucky.
    kept_up = [rate for rate in runs if rate < min(short, default=0)]
    if not kept_up:
        return None
    clearly_kept_up = [rate for rate in kept_up if all(high <= 1 for _, high in _shares_of_limits(runs[rate]))]
    above_all_passes = [rate for rate in short if all(other in short for other in runs if other > rate)]
    clearly_short = [rate for rate in above_all_passes if _clearly_short(runs[rate])]
    # A short run hides a slight overload. A swamped server shows how many requests it can take up at all.
    swamped = [run for run in runs.values() if growing_backlog(run) and not needed_duration_s(run)]
    ceiling = max((_taken_up_per_s(run) for run in swamped), default=0) or math.inf
    rate = min(max(kept_up), float(f"{ceiling:.3g}"))
    low = min(max(clearly_kept_up, default=0.0), rate)
    return Capacity(rate_per_s=rate, low=low, high=min(clearly_short, default=max(runs)))


def needed_for_capacity_s(points: Sequence[Point]) -> float | None:
    """The duration that the sweep needs, if a run on either side of its edge was too short. They are by rate."""
    edge = next((place for place, point in enumerate(points) if point.shortfall), len(points))
    if not any(point.needs_duration_s for point in points[max(edge - 1, 0) : edge + 1]):
        return None
    return max(point.needs_duration_s or 0.0 for point in points)


def _taken_up_per_s(run: Run) -> float:
    start_s, end_s = run.window_start_s, run.window_end_s
    return sum(start_s <= (r.first_token_s or -math.inf) < end_s for r in run.requests) / (end_s - start_s)


def _clearly_short(run: Run) -> bool:
    """Whether the shortfall is beyond noise. A percentile whose interval includes its limit is not."""
    shares = _shares_of_limits(run)
    return bool(growing_backlog(run)) or any(low > 1 for low, _ in shares) or all(high <= 1 for _, high in shares)


def _shares_of_limits(run: Run) -> list[tuple[float, float]]:
    """Both ends of the 95% interval of each latency that has an SLO, as shares of that SLO."""
    return [
        (interval[0] / limit_s, interval[1] / limit_s)
        for name, request_class in run.load.classes.items()
        for metric, limit_s in request_class.limits.items()
        if limit_s and (interval := latency_interval(run, Metric.parse(metric, name)))
    ]
