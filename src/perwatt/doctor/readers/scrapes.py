"""Saved scrapes of an engine's /metrics, one after another."""

import re
from collections import defaultdict
from contextlib import suppress

from perwatt.doctor.evidence import Launch
from perwatt.doctor.readers.gathered import Counts, Gathered
from perwatt.engines.known import ENGINES
from perwatt.engines.metrics import parse_metrics
from perwatt.gpu.captures.values import date_line
from perwatt.records.study import EngineKind

LONGEST_LINE = 5000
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


class Scrapes:
    kind = "/metrics"

    def __init__(self, gathered: Gathered) -> None:
        self._gathered = gathered
        self._lines: dict[str, str] = {}
        self._t_s = self._next_s = 0.0

    def take(self, line: str) -> bool:
        if len(line) > LONGEST_LINE or not (found := _SERIES.match(line)):
            self._next_s = date_line(line) or self._next_s
            return False
        if found[1] in self._lines:
            self.close()
        if not self._lines:
            self._t_s, self._next_s = self._next_s, 0.0
        self._lines[found[1]] = line
        return True

    def close(self) -> None:
        text, gathered = "\n".join(self._lines.values()), self._gathered
        self._lines.clear()
        # The process's start time tells two servers from two readings of one.
        server = started[1] if (started := _STARTED.search(text)) else ""
        samples = parse_metrics(text, self._t_s)
        for rank, sample in samples.items():
            gathered.scraped[server, rank].append(sample)
        if counts := ttft_counts(text):
            gathered.ttft_counts[server].append(counts)
        if (samples or counts) and (launch := Launch(engine=engine_in(text), started=True)) not in gathered.launches:
            gathered.launches.append(launch)
        if not samples and not counts and re.search(r"^(python_|http_request)", text, re.M):
            gathered.metrics_hidden = True
            gathered.launches.append(Launch())
