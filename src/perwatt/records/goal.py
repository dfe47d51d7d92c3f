"""The one figure that a study tries to improve."""

from typing import get_args

from msgspec import Struct

from perwatt.records.load import LatencyFigure
from perwatt.records.summary import ClassSummary, Summary

LATENCIES: tuple[str, ...] = get_args(LatencyFigure)


class Goal(Struct, frozen=True):
    name: str  # energy, throughput, or [class.]ttft_p95 and its kin
    note: str | None = None  # why it is this one, where the user named none

    @property
    def lower_is_better(self) -> bool:
        return self.name != "throughput"

    def value(self, summary: Summary) -> float | None:
        if self.name == "energy":
            return summary.energy.joules_per_output_token if summary.energy else None
        if self.name == "throughput":
            return summary.output_tokens_per_s
        class_name, _, figure = self.name.rpartition(".")
        part = summary.classes.get(class_name) if class_name else summary
        return latency(part, figure) if part else None


def latency(summary: ClassSummary, figure: str) -> float | None:
    """The figure that is named like `ttft_p95`."""
    metric, statistic = figure.split("_")
    value: float | None = getattr(getattr(summary, f"{metric}_s"), statistic)
    return value
