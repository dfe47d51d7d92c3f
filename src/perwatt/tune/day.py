"""One measurement at several levels of load, as one summary.

Its own metrics are those of the usual level. Each other level adds its classes under names such as `chat@peak`, so
that whatever holds a class to its limits holds it to them at every level.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from perwatt.records.day import IDLE, Day
from perwatt.records.metric import ENERGY, THROUGHPUT, Metric, class_key, split_class_key
from perwatt.records.reasons import Breach
from perwatt.records.summary import Summary
from perwatt.tune.limits import Limit

T = TypeVar("T")


def at_level(metric: Metric, level: str, day: Day | None) -> Metric:
    """A class's metric as the merged summary has it. Other metrics belong to no level."""
    return replace(metric, level=_named(level, day)) if metric.request_class else metric


def _named(level: str, day: Day | None) -> str:
    """The usual level has no name in a merged summary."""
    return "" if day is None or level == day.usual else level


def in_order(day: Day | None) -> list[str]:
    """The usual level first, then from the peak down. Without levels, one that has no name."""
    return list(dict.fromkeys([day.usual, *(level.name for level in reversed(day.levels))])) if day else [""]


def limits_at_levels(limits: Sequence[Limit], day: Day | None) -> list[Limit]:
    """An open loop that falls behind shows it in its latencies, so throughput is held at the usual level only."""
    return [
        replace(limit, metric=at_level(limit.metric, level, day))
        for place, level in enumerate(in_order(day))
        for limit in limits
        if level != IDLE and (place == 0 or limit.metric != THROUGHPUT)
    ]


def worth_searching(day: Day, limits: Sequence[Limit], broken: Sequence[Breach]) -> list[str]:
    """The levels where a limit is likeliest to break, and any where one did, in a proof or under the baseline."""
    wanted = {day.usual, *(level.name for level in day.levels if level.extreme)}
    wanted |= {Metric.parse(breach.metric).level for breach in broken}
    if any(limit.slo_s is None and limit.metric != THROUGHPUT for limit in limits):
        # A tolerance is at its tightest where the baseline is at its fastest.
        wanted.add(next(level.name for level in day.levels if level.name != IDLE))
    return [name for name in in_order(day) if name in wanted]


def merged(by_level: Mapping[str, Mapping[str, T]], day: Day | None) -> dict[str, T]:
    """Values by request class, from each level, in one mapping."""
    parts = ((_named(level, day), part) for level, part in by_level.items() if level != IDLE)
    return {class_key(name, level): each for level, part in parts for name, each in part.items()}


def merged_metrics(by_level: Mapping[str, Mapping[Metric, T]], day: Day | None) -> dict[str, T]:
    """Values by metric, from each level, in one mapping by the metrics' names."""
    parts = ((level, part) for level, part in by_level.items() if level != IDLE)
    return {at_level(metric, level, day).name: each for level, part in parts for metric, each in part.items()}


def merged_summary(summaries: Mapping[str, Summary], day: Day | None) -> Summary:
    classes = merged({level: summary.classes for level, summary in summaries.items()}, day)
    return replace(summaries[day.usual if day else ""], classes=classes)


def usual_only(summary: Summary) -> Summary:
    return replace(
        summary, classes={name: part for name, part in summary.classes.items() if not split_class_key(name)[1]}
    )


def mean_power_w(day: Day, summaries: Mapping[str, Summary]) -> float | None:
    return _over_time(
        day, {name: part.energy.mean_power_w if part.energy else None for name, part in summaries.items()}
    )


def weighted(goal: Metric, day: Day, summaries: Mapping[str, Summary]) -> float | None:
    """The goal's metric over the whole day. Idle hours spend energy and make no tokens."""
    if goal == ENERGY:
        power_w = mean_power_w(day, summaries)
        tokens_per_s = _over_time(day, {name: part.output_tokens_per_s or 0.0 for name, part in summaries.items()})
        return power_w / tokens_per_s if power_w and tokens_per_s else None
    values = {name: goal.value(part) for name, part in summaries.items()}
    share = _over_time(day, {name: float(value is not None) for name, value in values.items()})
    total = _over_time(day, {name: value or 0.0 for name, value in values.items()})
    return total / share if total and share else None


def _over_time(day: Day, values: Mapping[str, float | None]) -> float | None:
    parts = [(level.share_of_time, values.get(level.name)) for level in day.levels if level.share_of_time]
    return None if any(value is None for _, value in parts) else sum(share * (value or 0) for share, value in parts)
