"""A metric: a number of a summary that a goal or a limit can name."""

from functools import lru_cache
from typing import get_args

from msgspec import Struct

from perwatt.records.load import LatencyFigure
from perwatt.records.summary import ClassSummary, Summary

LATENCIES: tuple[str, ...] = get_args(LatencyFigure)


class Metric(Struct, frozen=True):
    """Users and stored files know it by its name: `energy`, `ttft_p95`, `chat.ttft_p95` or `chat@peak.ttft_p95`."""

    quantity: str  # energy, throughput, or a latency: ttft, tpot or e2e
    statistic: str = ""  # of a latency: p50, p95, p99 or max
    request_class: str = ""  # empty for all requests together
    level: str = ""  # of load; empty for the usual level

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(name: str, request_class: str = "") -> "Metric":
        """`request_class` applies where the name has no class of its own, as in the keys of a class's SLO."""
        scope, _, short_name = name.rpartition(".")
        quantity, _, statistic = short_name.partition("_")
        return Metric(quantity, statistic, *split_class_key(scope or request_class))

    @property
    def name(self) -> str:
        return f"{self.class_key}.{self.short_name}" if self.request_class else self.short_name

    def __str__(self) -> str:
        return self.name

    @property
    def short_name(self) -> str:
        """The name without class and level, such as `ttft_p95`."""
        return f"{self.quantity}_{self.statistic}" if self.statistic else self.quantity

    @property
    def class_key(self) -> str:
        return class_key(self.request_class, self.level)

    @property
    def is_latency(self) -> bool:
        return bool(self.statistic)

    @property
    def lower_is_better(self) -> bool:
        return self != THROUGHPUT

    def value(self, summary: Summary) -> float | None:
        if self == ENERGY:
            return summary.energy.joules_per_output_token if summary.energy else None
        if self == THROUGHPUT:
            return summary.output_tokens_per_s
        part = summary.classes.get(self.class_key) if self.request_class else summary
        return self.latency_s(part) if part else None

    def latency_s(self, part: ClassSummary) -> float | None:
        """This latency in one class's summary, whichever class the metric names."""
        seconds: float | None = getattr(getattr(part, f"{self.quantity}_s"), self.statistic)
        return seconds


ENERGY = Metric("energy")
THROUGHPUT = Metric("throughput")
TAILS = ("ttft_p95", "tpot_p95", "e2e_p95")  # the latencies of each class that a tolerance protects


def class_key(request_class: str, level: str) -> str:
    """A class's key in the `classes` of a summary that holds several levels of load."""
    return f"{request_class}@{level}" if level else request_class


def split_class_key(key: str) -> tuple[str, str]:
    """The request class and the level."""
    request_class, _, level = key.partition("@")
    return request_class, level
