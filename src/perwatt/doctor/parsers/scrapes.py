"""Saved scrapes of an engine's /metrics or of dcgm-exporter, one after another."""

import re
from abc import abstractmethod
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import asdict, replace

from perwatt.doctor.evidence import Launch
from perwatt.doctor.parsers.gathered import Counts, Gathered, Reader
from perwatt.engines.known import ENGINES
from perwatt.engines.metrics import parse_metrics
from perwatt.gpu.dcgm import parse_dcgm
from perwatt.inputs.scrapes import ScrapeSplitter
from perwatt.net.prometheus import pattern_of, series_in, with_own_names
from perwatt.records.study import EngineKind

_SERIES = re.compile(
    r"((?:vllm:|ray_vllm|perwatt_pace|sglang:|llamacpp:|process_|python_|http_request)[\w:]+(?:\{.*\})?)"
    r" +[-+\dN]\S{0,30}(?: \d+)?$"
)
_BUCKET = re.compile(r'^\w+:time_to_first_token_seconds_bucket\{[^}\n]*?\ble="([^"]+)".*\} (\S+)', re.M)
_RESPONSES = pattern_of(["http_requests_total"])
_MODEL = re.compile(r'\bmodel_name="([^"]{1,200})"')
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


class ScrapeReader(Reader):
    """A reader of one exporter's scrapes."""

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._splitter = ScrapeSplitter(self.series_of, self.read)

    @abstractmethod
    def series_of(self, line: str) -> str | None:
        """The line's name with its labels, or None where the line is not this reader's."""

    @abstractmethod
    def read(self, text: str, t_s: float) -> None:
        """One scrape, with the date that stood before it, or 0."""

    def take(self, line: str) -> bool:
        return self._splitter.take(line)

    def close(self) -> None:
        self._splitter.end_scrape()


class Scrapes(ScrapeReader):
    kind = "/metrics"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._responses: dict[tuple[str, str, int], int] = {}  # the latest count, by server, route and status

    def close(self) -> None:
        super().close()
        for (_, _, status), count in self._responses.items():
            self.gathered.responses[status] += count

    def series_of(self, line: str) -> str | None:
        return found[1] if (found := _SERIES.match(line)) else None

    def read(self, text: str, t_s: float, server: str = "") -> None:
        gathered, text = self.gathered, with_own_names(text)
        # The process's start time tells two servers from two readings of one.
        server = server or (started[1] if (started := _STARTED.search(text)) else "")
        samples = parse_metrics(text, t_s)
        for rank, sample in samples.items():
            gathered.scraped[server, rank].append(sample)
        if counts := ttft_counts(text):
            gathered.ttft_counts[server].append(counts)
        for _, labels, count in series_in(text, _RESPONSES):
            if labels.get("method") == "POST" and re.fullmatch(r"[2-5]xx", status := labels.get("status", "")):
                self._responses[server, labels.get("handler", ""), int(status[0]) * 100] = int(count)
        launch = Launch(
            engine=engine_in(text), model=model[1] if (model := _MODEL.search(text)) else None, started=True
        )
        if (samples or counts) and launch not in gathered.launches:
            gathered.launches.append(launch)
        if not samples and not counts and re.search(r"^(python_|http_request)", text, re.M):
            gathered.metrics_hidden = True
            gathered.launches.append(Launch())


class DcgmScrapes(ScrapeReader):
    kind = "dcgm-exporter"

    def series_of(self, line: str) -> str | None:
        return line.rpartition("}")[0] if line.startswith("DCGM_FI_") else None

    def read(self, text: str, t_s: float) -> None:
        for gpu, sample in parse_dcgm(text, ""):
            facts = {name: value for name, value in asdict(gpu).items() if value not in ("", "unknown")}
            self.gpus.add(self.gpus.slot(facts), replace(sample, t_s=t_s))
