"""The lengths and the rate of a server's traffic, from its /metrics: live and read only, or from saved scrapes."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from perwatt.doctor.parsers.gathered import Gathered
from perwatt.doctor.parsers.scrapes import ScrapeReader
from perwatt.net.http import Unreachable, address_of, call
from perwatt.net.prometheus import pattern_of, series_in
from perwatt.records.errors import InputError
from perwatt.records.load import MAX_TOKENS, Distribution
from perwatt.records.units import format_seconds

# A series of either engine, and what it counts. Each has `_bucket`, `_sum` and `_count`.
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
SERIES = pattern_of([*(f"{name}_(?:bucket|sum|count)" for name in HISTOGRAMS), *TOTALS, STARTED])
SHORTEST_WATCH_S, LONGEST_WATCH_S = 5.0, 30.0
ENOUGH_REQUESTS = 100  # for a rate within about 20%, 95 times in 100
MAX_BYTES = 1 << 30

Counters = defaultdict[tuple[str, str | float], float]  # by prompt or output, and a bucket's bound, `sum` or `count`


class Scrape(Struct, frozen=True):
    counters: Counters
    server: str  # tells one process's counters from another's
    t_s: float | None  # Unix time
    started_s: float | None = None

    @property
    def requests(self) -> float:
        return self.counters.get(("prompt", "count"), 0)


class Traffic(Struct, frozen=True):
    prompt_tokens: int | Distribution
    output_tokens: int | Distribution
    rate_per_s: float | None


def read_traffic(sources: Sequence[str], say: Callable[[str], None]) -> Traffic:
    urls = [source for source in sources if "://" in source]
    if urls and len(urls) < len(sources):
        raise InputError("--traffic-of takes either URLs or files, not both.")
    scrapes = _watch(urls, say) if urls else [scrape for source in sources for scrape in _saved(Path(source))]
    servers: dict[str, list[Scrape]] = defaultdict(list)
    for scrape in sorted(scrapes, key=lambda scrape: (scrape.requests, scrape.t_s or 0)):
        servers[scrape.server].append(scrape)
    ends = [(own[0], own[-1]) for own in servers.values()]
    grown, ever = Counters(float), Counters(float)
    for first, last in ends:
        for key, value in last.counters.items():
            ever[key] += value
            grown[key] += value - first.counters.get(key, 0)
    if not ever["prompt", "count"]:
        raise InputError(f"{sources[0]}: the server has finished no request yet, so it shows no traffic.")
    # A few seconds of a live server say less of its lengths than all that it has served.
    counters = grown if grown["prompt", "count"] and not urls else ever
    rate_per_s, how = _rate(ends, grown["prompt", "count"], live=bool(urls))
    say(f"The lengths are those of {counters['prompt', 'count']:,.0f} requests.{how}")
    return Traffic(_lengths(counters, "prompt"), _lengths(counters, "output"), rate_per_s)


def _scrape_in(text: str, t_s: float | None, server: str = "") -> Scrape:
    counters, totals, started_s = Counters(float), Counters(float), None
    for name, labels, value in series_in(text, SERIES):
        series, _, part = name.rpartition("_")
        if name == STARTED:
            started_s = value
        elif name in TOTALS:
            for key in TOTALS[name]:
                totals[key] += value
        elif part != "bucket":
            counters[HISTOGRAMS[series], part] += value
        elif re.fullmatch(r"\d{1,9}(\.\d+)?", bound := labels.get("le", "")):  # +Inf repeats the count
            counters[HISTOGRAMS[series], float(bound)] += value
    return Scrape(counters or totals, server or str(started_s), t_s, started_s)


def _checked(scrapes: list[Scrape], source: str) -> list[Scrape]:
    whole = [s for s in scrapes if all((side, "sum") in s.counters for side in ("prompt", "output"))]
    if not whole:
        raise InputError(
            f"{source} shows no request lengths. --traffic-of reads vLLM's and SGLang's /metrics; llama.cpp counts no "
            "requests. `perwatt route --record FILE.csv` records a trace in front of any server."
        )
    return whole


def _watch(urls: Sequence[str], say: Callable[[str], None]) -> list[Scrape]:
    def scrape(url: str) -> Scrape:
        try:
            _, body = call(address_of(url), "/metrics")
        except Unreachable as error:
            raise InputError(f"--traffic-of: {error}") from None
        return _checked([_scrape_in(body.decode(errors="replace"), time.time(), url)], url)[0]

    firsts = lasts = [scrape(url) for url in urls]
    say(f"Reading the server's traffic for up to {format_seconds(LONGEST_WATCH_S)}. This sends it no load.")
    for _ in range(round(LONGEST_WATCH_S / SHORTEST_WATCH_S)):
        time.sleep(SHORTEST_WATCH_S)
        lasts = [scrape(url) for url in urls]
        growth = [last.requests - first.requests for first, last in zip(firsts, lasts, strict=True)]
        if min(growth) < 0:
            raise InputError("--traffic-of: the counters fell, so the server restarted or the URL is of several.")
        if sum(growth) >= ENOUGH_REQUESTS:
            break
    return [*firsts, *lasts]


class _SavedScrapes(ScrapeReader):
    def __init__(self) -> None:
        super().__init__(Gathered(""))
        self.scrapes: list[Scrape] = []

    def series_of(self, line: str) -> str | None:
        return found[1] + found[2] if (found := SERIES.match(f"\n{line}")) else None

    def read(self, text: str, t_s: float) -> None:
        self.scrapes.append(_scrape_in(text, t_s or None))


def _saved(path: Path) -> list[Scrape]:
    reader = _SavedScrapes()
    try:
        if (info := path.stat()).st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB. Keep two scrapes of it.")
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for line in lines:
                reader.take(line.strip())
    except OSError as error:
        raise InputError(f"--traffic-of {path}: {error.strerror}. A server's URL begins with http://.") from None
    reader.close()
    scrapes = _checked(reader.scrapes, str(path))
    if len(scrapes) == 1 and scrapes[0].t_s is None:  # `curl > FILE` leaves its time only on the file
        return [Scrape(scrapes[0].counters, scrapes[0].server, info.st_mtime, scrapes[0].started_s)]
    return scrapes


def _rate(ends: list[tuple[Scrape, Scrape]], finished: float, *, live: bool) -> tuple[float | None, str]:
    """Over the time that all the scrapes span, so that replicas add up and the two sides of a restart do not."""
    pairs = [(first.t_s, last.t_s) for first, last in ends if last.requests > first.requests]
    spans = [(first_s, last_s) for first_s, last_s in pairs if first_s and last_s and last_s - first_s >= 1]
    if spans and len(spans) == len(pairs):
        span_s = max(last_s for _, last_s in spans) - min(first_s for first_s, _ in spans)
        clock = "" if live else ", by the scrapes' dates, or else the files' times"
        return finished / span_s, f" The rate is that of {finished:,.0f} in {format_seconds(span_s)}{clock}."
    lives = [(last.requests, last.t_s - last.started_s) for _, last in ends if last.t_s and last.started_s]
    if live and len(lives) == len(ends) and all(life_s > 0 for _, life_s in lives):
        return sum(requests / life_s for requests, life_s in lives), " It is idle, so the rate is its mean so far."
    return None, ""


def _lengths(counters: Counters, side: str) -> int | Distribution:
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
