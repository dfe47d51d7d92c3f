"""Saved scrapes of an engine's /metrics, one after another."""

import re
from collections import defaultdict
from contextlib import suppress

from perwatt.captures.evidence import Launch
from perwatt.captures.gathered import Counts, Gathered
from perwatt.captures.scrape_reader import ScrapeReader
from perwatt.engines.known import ENGINES
from perwatt.engines.metrics import parse_metrics
from perwatt.records.study import EngineKind

_SERIES = re.compile(
    r"((?:vllm:|sglang:|llamacpp:|process_|python_|http_request)[\w:]+(?:\{.*\})?) +[-+\dN]\S{0,30}(?: \d+)?$"
)
_BUCKET = re.compile(r'^\w+:time_to_first_token_seconds_bucket\{[^}\n]*?\ble="([^"]+)".*\} (\S+)', re.M)
_STARTED = re.compile(r"^process_start_time_seconds (\S+)", re.M)


def ttft_counts(text: str) -> Counts:
    counts: defaultdict[float, float] = defaultdict(float)
    for bound, count in _BUCKET.findall(text):
        with suppress(ValueError):
            counts[min(1e9, float(bound))] += float(count)
    ordered = sorted(counts.items())
    whole = ordered and ordered[-1][0] == 1e9 and all(0 <= count <= ordered[-1][1] < 1e15 for _, count in ordered)
    return ordered if whole else []


def engine_in(text: str) -> EngineKind | None:
    return next((kind for kind, spec in ENGINES.items() if any(series in text for series in spec.metrics)), None)


class Scrapes(ScrapeReader):
    kind = "/metrics"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__()
        self._gathered = gathered

    def series_of(self, line: str) -> str | None:
        return found[1] if (found := _SERIES.match(line)) else None

    def read(self, text: str, t_s: float) -> None:
        gathered = self._gathered
        # The process's start time tells two servers from two readings of one.
        server = started[1] if (started := _STARTED.search(text)) else ""
        samples = parse_metrics(text, t_s)
        for rank, sample in samples.items():
            gathered.scraped[server, rank].append(sample)
        if counts := ttft_counts(text):
            gathered.ttft_counts[server].append(counts)
        if (samples or counts) and (launch := Launch(engine=engine_in(text), started=True)) not in gathered.launches:
            gathered.launches.append(launch)
        if not samples and not counts and re.search(r"^(python_|http_request)", text, re.M):
            gathered.metrics_hidden = True
            gathered.launches.append(Launch())
