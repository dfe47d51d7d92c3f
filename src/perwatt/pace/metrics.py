"""The pacing metrics, written by the engine core and served on the API server's /metrics.

The two are different processes. The core writes prometheus_client's own multiprocess files, which a server in that mode
reads anyway, and which `serve_metrics` adds to a server that is not.
"""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

ENABLED_METRIC = "perwatt_pace_enabled"
PACE_METRIC = "perwatt_pace_seconds"
PAUSED_METRIC = "perwatt_pace_paused_seconds_total"
STEPPING_METRIC = "perwatt_pace_stepping_seconds_total"
OFF_METRIC = "perwatt_pace_off_seconds_total"
REQUESTS_METRIC = "perwatt_pace_requests_total"
SUM_METRIC = "perwatt_pace_request_sum_total"
METRIC_HELP = {
    ENABLED_METRIC: "1 while this engine can pace. At 0, `reason` says why it can't.",
    PACE_METRIC: "The server's pace in force, in seconds a token. 0 is full speed.",
    PAUSED_METRIC: "Time that the engine rested with requests in flight.",
    STEPPING_METRIC: "Time in steps while pacing was in force.",
    OFF_METRIC: "Time in steps while pacing had let go or was off, by reason.",
    REQUESTS_METRIC: "Requests by ttft, tpot, e2e and tokens, each in the one bucket that ends at `up_to`.",
    SUM_METRIC: "The sum of each figure over those requests, in seconds or tokens.",
}


class MetricFiles:
    """The metrics of one engine core. Only one thread may write them."""

    def __init__(self, folder: str, rank: int) -> None:
        self._library, self._labels = import_module("prometheus_client.mmap_dict"), {"engine": str(rank)}
        self._gauges, self._counters = (
            self._library.MmapedDict(str(Path(folder, f"{kind}_perwatt{os.getpid()}.db")))
            for kind in ("gauge_max", "counter")
        )

    def set(self, name: str, value: float, labels: Mapping[str, str] | None = None) -> None:
        labels = {**self._labels, **(labels or {})}
        family = name.removesuffix("_total")
        key = self._library.mmap_key(family, name, list(labels), list(labels.values()), METRIC_HELP[name])
        (self._gauges if family == name else self._counters).write_value(key, value, 0.0)


def serve_metrics(prometheus_client: Any, folder: str) -> None:
    import_module("prometheus_client.multiprocess").MultiProcessCollector(prometheus_client.REGISTRY, path=folder)
