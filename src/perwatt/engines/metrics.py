"""One scrape of any engine's /metrics, as samples."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from perwatt.engines.known import ENGINES
from perwatt.pace.in_vllm import GAUGE
from perwatt.records.engine import EngineSample

_OF_ALL_RANKS = {"process_cpu_seconds_total": "frontend_cpu_s", GAUGE: "pace_s"}
_FIELDS = {series: field for spec in ENGINES.values() for series, field in spec.metrics.items()}
# A scrape is 90 kB of histograms, and parsing all of it would stall a load driver for tens of milliseconds.
_WANTED = re.compile(rf"\n((?:{'|'.join([*_FIELDS, *_OF_ALL_RANKS])})[{{ ].*)")


def parse_metrics(text: str, t_s: float) -> dict[str, EngineSample]:
    """A sample for each data-parallel rank, by its label. Empty where the scrape has no engine's series."""
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    shared: dict[str, float] = {}
    for line in _WANTED.findall(f"\n{text}"):
        try:
            (family,) = text_string_to_metric_families(line)
            sample = family.samples[0]._replace(value=float(family.samples[0].value))
        except (ValueError, IndexError, OverflowError):
            continue  # a line that was cut
        if sample.name in _OF_ALL_RANKS:
            shared[_OF_ALL_RANKS[sample.name]] = sample.value
        elif math.isfinite(sample.value) and sample.labels.get("tp_rank", "0") == "0":
            totals[sample.labels.get("engine") or sample.labels.get("dp_rank") or "0"][sample.name] += sample.value
    # An old and a new name of one series can stand side by side, so the names are merged only after adding up.
    return {
        rank: EngineSample(t_s=t_s, **shared, **{_FIELDS[name]: v for name, v in series.items()})
        for rank, series in totals.items()
    }
