"""The watch itself: a round each period, and /metrics beside it."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from perwatt.net.loop import run_to_end
from perwatt.records.errors import InputError
from perwatt.records.watch_status import WatchStatus
from perwatt.watch.proved import proved_in
from perwatt.watch.series import series_of
from perwatt.watch.sources import Sources
from perwatt.watch.watcher import Watcher

SHORTEST_PERIOD_S, MOST_ROUNDS = 0.1, 720  # in a window
FILES = {"dashboard": "dashboard.json", "alerts": "alerts.yaml"}


class Options(Struct, frozen=True, kw_only=True):
    urls: list[str]
    gpus: list[str]
    dcgm: list[str]
    host: str
    port: int
    against: Path | None
    period_s: float
    window_s: float
    duration_s: float | None

    def __post_init__(self) -> None:
        if not self.urls:
            raise InputError("Name the server to watch, as in --url http://127.0.0.1:8000.")
        if self.period_s < SHORTEST_PERIOD_S:
            raise InputError(f"--period must be at least {SHORTEST_PERIOD_S * 1000:g}ms.")
        if not self.period_s <= self.window_s <= MOST_ROUNDS * self.period_s:
            raise InputError(f"--window must be from 1 to {MOST_ROUNDS} times --period.")


class _Series(Collector):
    def __init__(self, series: Callable[[], Iterable[Metric]]) -> None:
        self._series = series

    def collect(self) -> Iterable[Metric]:
        return self._series()


@contextmanager
def serving(host: str, port: int, series: Callable[[], Iterable[Metric]]) -> Iterator[str]:
    """Serve /metrics, and give its URL. `series` has the last round's figures, so a scrape costs the GPUs nothing."""
    registry = CollectorRegistry()
    registry.register(_Series(series))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, OverflowError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't listen on {host}:{port}: {cause}. See --port and --host.") from None
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()


def shipped_file(name: str) -> str:
    if name not in FILES:
        raise InputError(f"--print takes {' or '.join(FILES)}.")
    return (Path(__file__).parent / FILES[name]).read_text(encoding="utf-8")


def watch(options: Options, show: Callable[[WatchStatus], None]) -> None:
    """Until the duration ends or SIGTERM comes. `show` gets every round's status."""
    proved = proved_in(options.against) if options.against else None
    sources = Sources(options.urls, options.gpus, options.dcgm, round(options.window_s / options.period_s))
    latest: WatchStatus | None = None
    watcher = Watcher(sources.gpus, sources.names, options.period_s, options.window_s, proved)
    watcher.notes += sources.notes
    if not sources.gpus:
        watcher.notes.append("No GPU is metered, so there are no joules: see --gpus and --dcgm.")

    async def rounds(url: str) -> None:
        nonlocal latest
        stop, began = asyncio.Event(), time.monotonic()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        while not stop.is_set():
            latest = replace(watcher.add(await sources.read()), url=url)
            show(latest)
            elapsed_s = time.monotonic() - began
            if elapsed_s >= (options.duration_s or math.inf):
                return
            with suppress(TimeoutError):  # A round that overran is skipped, and not made up for.
                await asyncio.wait_for(stop.wait(), options.period_s - elapsed_s % options.period_s + 0.001)

    with serving(options.host, options.port, lambda: series_of(latest) if latest else ()) as url:
        run_to_end(rounds(url))
