"""The lengths and the rate of a server's traffic, from its /metrics: live and read only, or from saved scrapes."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from perwatt.inputs.scrapes import ScrapeSplitter, date_line
from perwatt.net.http import Unreachable, address_of, call
from perwatt.records.errors import InputError
from perwatt.records.load import Distribution
from perwatt.records.units import format_seconds
from perwatt.workload.length_counters import SERIES, Counters, Scrape, lengths_in, parse_scrape

SHORTEST_WATCH_S, LONGEST_WATCH_S = 5.0, 30.0
ENOUGH_REQUESTS = 100  # These give a rate within about 20%, 95 times in 100.
CONFIRMING_SCRAPES = 8
MAX_BYTES = 1 << 30
MOST_REQUESTS_PER_S = 5000  # No one server finishes more, so a larger jump is another server's counter.
SHORTEST_FILE_SPAN_S = 10  # Files that were copied together are closer in time than this.
MOST_CORES = 4  # An API server is one Python process, which uses about one.

_TIME_OF_DAY = re.compile(r"[^#{]*\d(?:[:時时]\d\d[:分]\d\d|\.\d\d\.\d\d |시 \d\d분)")
_HOW_TO_DATE = "Save each as `(date -Iseconds; curl -s URL/metrics) > FILE`, or add --rate N."
_SEVERAL = "the server restarted, or the scrapes are of several servers"


class Traffic(Struct, frozen=True):
    prompt_tokens: int | Distribution
    output_tokens: int | Distribution
    rate_per_s: float | None
    why_no_rate: str = ""


def read_traffic(sources: Sequence[str], say: Callable[[str], None]) -> Traffic:
    sources = list(dict.fromkeys(sources))
    urls = [source for source in sources if "://" in source]
    if urls and len(urls) < len(sources):
        raise InputError("--traffic-of takes either URLs or files, not both.")
    spans = _watch(urls, say) if urls else _spans_in_files([Path(source) for source in sources])
    grown, lifetime = Counters(float), Counters(float)
    for first, last in spans:
        for key, value in last.counters.items():
            lifetime[key] += value
            grown[key] += value - first.counters.get(key, 0)
    if not lifetime["prompt", "count"]:
        raise InputError(f"{sources[0]}: the server has finished no request yet, so it shows no traffic.")
    # A few seconds of a live server say less about its lengths than all that it has served.
    counters = grown if grown["prompt", "count"] and not urls else lifetime
    rate_per_s, how = _rate(spans, live=bool(urls))
    say(f"The lengths are those of {counters['prompt', 'count']:,.0f} requests. {how if rate_per_s else ''}".strip())
    return Traffic(
        lengths_in(counters, "prompt"), lengths_in(counters, "output"), rate_per_s, "" if rate_per_s else how
    )


def _with_lengths(scrapes: list[Scrape], source: str) -> list[Scrape]:
    if whole := [scrape for scrape in scrapes if scrape.has_lengths]:
        return whole
    raise InputError(
        f"{source} shows no request lengths. --traffic-of reads vLLM's and SGLang's /metrics; llama.cpp counts no "
        "requests. `perwatt route --record FILE.csv` records a trace in front of any server."
    )


def _watch(urls: Sequence[str], say: Callable[[str], None]) -> list[tuple[Scrape, Scrape]]:
    """The first and the last scrape of each server."""
    firsts = lasts = [_scrape(url) for url in urls]
    say(f"Reading the server's traffic for up to {format_seconds(LONGEST_WATCH_S)}. This sends it no load.")
    for _ in range(round(LONGEST_WATCH_S / SHORTEST_WATCH_S)):
        time.sleep(SHORTEST_WATCH_S)
        lasts = [_scrape_again(last) for last in lasts]
        if sum(last.requests for last in lasts) - sum(first.requests for first in firsts) >= ENOUGH_REQUESTS:
            break
    # Without a start time, only falling counters show that a load balancer answers.
    for scrape in (last for last in lasts if last.started_s is None):
        latest = scrape
        for _ in range(CONFIRMING_SCRAPES):
            latest = _scrape_again(latest)
    return list(zip(firsts, lasts, strict=True))


def _scrape(url: str) -> Scrape:
    try:
        _, body = call(address_of(url), "/metrics")
    except Unreachable as error:
        raise InputError(f"--traffic-of: {error}") from None
    return _with_lengths([parse_scrape(body.decode(errors="replace"), url, time.time())], url)[0]


def _scrape_again(earlier: Scrape) -> Scrape:
    scrape = _scrape(earlier.source)
    _check_one_process(earlier, scrape, "Give each replica's own URL, not that of a Service or a load balancer.")
    return scrape


def _check_one_process(earlier: Scrape, later: Scrape, way_out: str) -> None:
    seconds = (later.t_s or 0) - (earlier.t_s or 0) if earlier.dated and later.dated else None
    if later.started_s != earlier.started_s:
        fault = "the process's start time changed"
    elif not later.can_follow(earlier):
        fault = "the counters fell"
    elif seconds is not None and later.requests - earlier.requests > MOST_REQUESTS_PER_S * max(1, seconds):
        fault = f"the counters jumped by {later.requests - earlier.requests:,.0f} requests in {format_seconds(seconds)}"
    elif (
        seconds == 0
        and later.started_s is None
        and later.source != earlier.source
        and later.counters != earlier.counters
    ):
        fault = "scrapes with the same date differ"
    else:
        return
    where = " and ".join(dict.fromkeys([earlier.source, later.source]))
    raise InputError(f"--traffic-of {where}: {fault}, so {_SEVERAL}. {way_out}")


def _spans_in_files(paths: Sequence[Path]) -> list[tuple[Scrape, Scrape]]:
    """The first and the last scrape of each process. With no start time, a file of several scrapes is one process."""
    processes: defaultdict[float | Path | None, list[Scrape]] = defaultdict(list)
    for path in {path.resolve(): path for path in paths}.values():
        scrapes = _scrapes_in(path)
        for scrape in scrapes:
            processes[scrape.started_s or (path if len(scrapes) > 1 else None)].append(scrape)
    for scrapes in processes.values():
        if all(scrape.dated for scrape in scrapes):
            scrapes.sort(key=lambda scrape: (scrape.t_s, scrape.requests))
        elif len({scrape.source for scrape in scrapes}) > 1:
            scrapes.sort(key=lambda scrape: scrape.requests)
        for earlier, later in pairwise(scrapes):
            _check_one_process(earlier, later, "Put the scrapes of each process in one file of their own.")
    return [(scrapes[0], scrapes[-1]) for scrapes in processes.values()]


def _scrapes_in(path: Path) -> list[Scrape]:
    scrapes: list[Scrape] = []
    splitter = ScrapeSplitter(_series_of, lambda text, t_s: scrapes.append(parse_scrape(text, str(path), t_s or None)))
    has_unreadable_date = False
    try:
        if (info := path.stat()).st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB. Keep two scrapes of it.")
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for line in map(str.strip, lines):
                if not splitter.take(line) and _TIME_OF_DAY.match(line[:100]) and not date_line(line):
                    has_unreadable_date = True
    except OSError as error:
        raise InputError(f"--traffic-of {path}: {error.strerror}. A server's URL begins with http://.") from None
    splitter.end_scrape()
    whole = _with_lengths(scrapes, str(path))
    if len(whole) == 1 and not (whole[0].dated or has_unreadable_date):
        return [replace(whole[0], t_s=info.st_mtime)]  # `curl > FILE` leaves its time only on the file.
    return whole


def _series_of(line: str) -> str | None:
    return found[1] + found[2] if (found := SERIES.match(f"\n{line}")) else None


def _rate(spans: list[tuple[Scrape, Scrape]], *, live: bool) -> tuple[float | None, str]:
    """Requests a second and how they were found, or None and why not.

    The rate is taken over the time that all the scrapes span, so replicas add up and the two sides of a restart do not.
    """
    active = [(first, last) for first, last in spans if last.requests > first.requests]
    if not active:
        lives = [(last.requests, last.t_s - last.started_s) for _, last in spans if last.t_s and last.started_s]
        if live and len(lives) == len(spans) and all(life_s > 0 for _, life_s in lives):
            return sum(requests / life_s for requests, life_s in lives), "It is idle, so the rate is its mean so far."
        return None, "A rate takes two scrapes of one process, with requests between them. Give those, or add --rate N."
    if doubt := next(filter(None, (_doubt_about_times(first, last) for first, last in active)), None):
        return None, f"{doubt} {_HOW_TO_DATE}"
    span_s = max(last.t_s or 0 for _, last in active) - min(first.t_s or 0 for first, _ in active)
    finished = sum(last.requests - first.requests for first, last in active)
    clock = "" if live else ", by the scrapes' dates" if active[0][0].dated else ", by the files' times"
    return finished / span_s, f"The rate is that of {finished:,.0f} in {format_seconds(span_s)}{clock}."


def _doubt_about_times(first: Scrape, last: Scrape) -> str | None:
    if first.t_s is None or last.t_s is None or first.dated != last.dated:
        undated = first if first.t_s is None or (last.dated and not first.dated) else last
        return f"{undated.source} has a scrape with no date that can be read, such as one in another language."
    seconds = last.t_s - first.t_s
    if first.dated:
        return None if seconds >= 1 else "The scrapes are less than a second apart."
    cpu_s = (last.cpu_s or 0) - (first.cpu_s or 0)
    if seconds < SHORTEST_FILE_SPAN_S or cpu_s > MOST_CORES * seconds:
        return f"{first.source} and {last.source} hold no dates, and the files' times look like those of a copy."
    return None
