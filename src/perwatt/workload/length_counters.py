"""An engine's counters of requests and their lengths, as one scrape of /metrics shows them."""

import re
from collections import defaultdict

from msgspec import Struct

from perwatt.net.prometheus import pattern_of, series_in
from perwatt.records.load import MAX_TOKENS, Distribution

# Each engine's histograms of request lengths. Each has `_bucket`, `_sum` and `_count` series.
HISTOGRAMS = {
    "vllm:request_prompt_tokens": "prompt",
    "vllm:request_generation_tokens": "output",
    "sglang:prompt_tokens_histogram": "prompt",
    "sglang:generation_tokens_histogram": "output",
}
# SGLang's totals move only when a request ends, so they give the means where its histograms are off.
TOTALS = {
    "sglang:num_requests_total": [("prompt", "count"), ("output", "count")],
    "sglang:prompt_tokens_total": [("prompt", "sum")],
    "sglang:generation_tokens_total": [("output", "sum")],
}
STARTED = "process_start_time_seconds"
CPU = "process_cpu_seconds_total"
SERIES = pattern_of([*(f"{name}_(?:bucket|sum|count)" for name in HISTOGRAMS), *TOTALS, STARTED, CPU])

# Keyed by "prompt" or "output", and then by a bucket's upper bound, "sum" or "count".
Counters = defaultdict[tuple[str, str | float], float]


class Scrape(Struct, frozen=True, kw_only=True):
    counters: Counters
    source: str  # A URL or a file.
    t_s: float | None = None  # Unix time.
    dated: bool = False  # False where `t_s` is only a file's modification time, which copying the file changes.
    started_s: float | None = None  # SGLang has no start time, nor has vLLM with several API servers.
    cpu_s: float | None = None

    @property
    def requests(self) -> float:
        return self.counters.get(("prompt", "count"), 0)

    @property
    def has_lengths(self) -> bool:
        return all((side, "sum") in self.counters for side in ("prompt", "output"))

    def can_follow(self, earlier: "Scrape") -> bool:
        """Whether both may be of one process, whose counters never fall."""
        grew = all(value >= earlier.counters.get(key, 0) for key, value in self.counters.items())
        return grew and self.started_s == earlier.started_s


def parse_scrape(text: str, source: str, t_s: float | None) -> Scrape:
    counters, totals = Counters(float), Counters(float)
    process: dict[str, float] = {}
    for name, labels, value in series_in(text, SERIES):
        series, _, part = name.rpartition("_")
        if name in (STARTED, CPU):
            process[name] = value
        elif name in TOTALS:
            for key in TOTALS[name]:
                totals[key] += value
        elif part != "bucket":
            counters[HISTOGRAMS[series], part] += value
        elif re.fullmatch(r"\d{1,9}(\.\d+)?", bound := labels.get("le", "")):  # +Inf repeats the count
            counters[HISTOGRAMS[series], float(bound)] += value
    return Scrape(
        counters=counters or totals,
        source=source,
        t_s=t_s,
        dated=t_s is not None,
        started_s=process.get(STARTED),
        cpu_s=process.get(CPU),
    )


def lengths_in(counters: Counters, side: str) -> int | Distribution:
    """The distribution of "prompt" or "output" lengths, or their mean where there is no histogram."""
    count = counters[side, "count"]
    mean = min(max(1.0, counters[side, "sum"] / max(count, 1)), MAX_TOKENS)
    bounds = sorted(bound for own, bound in counters if own == side and isinstance(bound, float) and bound < MAX_TOKENS)
    buckets, below = {}, 0.0
    for bound in bounds:
        buckets[max(1, int(bound))], below = max(0.0, counters[side, bound] - below), max(below, counters[side, bound])
    if not buckets:
        return round(mean)
    if count > below:  # past the last bound, which vLLM puts within a factor of 2.5 of the model's context
        buckets[min(2 * max(buckets), MAX_TOKENS)] = count - below
    return Distribution(distribution="histogram", mean=mean, buckets=buckets)
