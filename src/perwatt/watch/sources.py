"""Reading the cards and the engines. A source that hangs or is gone delays a round only so long, and is left out."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from msgspec.structs import replace

from perwatt.captures.evidence import Launch
from perwatt.doctor.live import launch_at
from perwatt.engines.metrics import parse_metrics
from perwatt.gpu.metered import cards_behind
from perwatt.gpu.nvml import Device
from perwatt.gpu.sampler import CardReader
from perwatt.records.errors import InputError
from perwatt.records.gpu import GpuSample
from perwatt.system.http import address_of, fetch
from perwatt.system.secrets import remember
from perwatt.watch.ledger import Scrape
from perwatt.watch.watcher import NO_METRICS, Round

T = TypeVar("T")

PATIENCE_S = 3.0
STALE_S = 120.0  # four of dcgm-exporter's default periods
ASKS = 3  # for an engine's version, which it may not know while it loads
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")


class _Errand(Generic[T]):
    """A blocking call, on a thread that nobody has to wait for: a call to a card that has hung never returns."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._future: Future[T] | None = None

    def start(self) -> "Future[T] | None":
        """None while the last call is still out."""
        if self._future and not self._future.done():
            return None
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(future,), daemon=True).start()
        self._future = future
        return future

    def _run(self, future: "Future[T]") -> None:
        try:
            future.set_result(self._call())
        except Exception as error:  # It is raised where the result is taken.
            future.set_exception(error)


class _Cards:
    def __init__(self, reader: CardReader, origin: float) -> None:
        self.reader, self._origin, self._errand = reader, origin, _Errand(self._read)
        self._changed: dict[str, GpuSample] = {}

    async def read(self) -> dict[str, GpuSample]:
        future = self._errand.start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), PATIENCE_S) if future else {}
        except TimeoutError:
            return {}

    def _read(self) -> dict[str, GpuSample]:
        if isinstance(self.reader, Device):
            self.reader.refresh_limit()
            return self.reader.read(self._origin)
        # An exporter whose DCGM has died repeats its last readings for ever.
        samples = self.reader.read(self._origin)
        for uuid, sample in samples.items():
            if uuid not in self._changed or replace(sample, t_s=self._changed[uuid].t_s) != self._changed[uuid]:
                self._changed[uuid] = sample
        return {uuid: sample for uuid, sample in samples.items() if sample.t_s - self._changed[uuid].t_s < STALE_S}


class _Engine:
    def __init__(self, url: str, key: str | None, origin: float) -> None:
        self._address, self._origin = address_of(url, key), origin
        self.name = self._address.headers["Host"] + self._address.root
        self.launch: Launch | None = None
        self._text = ""
        self._errand = _Errand(partial(self._identify, url, key))
        self._started: str | None = None
        self._asks_left = ASKS

    async def read(self) -> Scrape:
        scrape = await self._scrape()
        if not scrape.ranks and scrape.fault != NO_METRICS:
            self.launch, self._asks_left = None, ASKS  # What comes back may be another version.
        else:
            if scrape.started != self._started:
                self._started, self._asks_left = scrape.started, ASKS
            if self._asks_left > 0 and self._errand.start():
                self._asks_left -= 1
        return scrape

    async def _scrape(self) -> Scrape:
        try:
            reply = await fetch(self._address, "/metrics", timeout_s=PATIENCE_S)
        except OSError as error:
            return Scrape(fault=error.strerror or "it does not answer")
        if reply.fault:
            return Scrape(fault=reply.fault, refused=isinstance(reply.error, ConnectionRefusedError))
        if reply.status in (401, 403):
            return Scrape(fault="it needs an API key: set OPENAI_API_KEY")
        if reply.status not in (200, 404, 501):
            return Scrape(fault=f"it answers HTTP {reply.status}")
        self._text = text = reply.body.decode(errors="replace")
        ranks = parse_metrics(text, time.monotonic() - self._origin)
        # llama.cpp gives its start in a header.
        started = found[1] if (found := _STARTED.search(text)) else reply.headers.get(b"process-start-time-unix")
        return Scrape(ranks=ranks, started=str(started) if started else None, fault=None if ranks else NO_METRICS)

    def _identify(self, url: str, key: str | None) -> None:
        self.launch = launch_at(url, self._text, key)
        if self.launch.version:
            self._asks_left = 0


class Sources:
    def __init__(self, urls: Sequence[str], gpus: Sequence[str], dcgm: Sequence[str]) -> None:
        key = os.environ.get("OPENAI_API_KEY", "").strip() or None
        remember([key or ""])
        self._origin = time.monotonic()
        self._engines = [_Engine(url, key, self._origin) for url in urls]
        self.names = [engine.name for engine in self._engines]
        if len(set(self.names)) < len(urls):
            raise InputError("--url names one server twice, and its tokens would count twice.")
        readers, self.notes = cards_behind(urls, gpus, dcgm)
        self._cards = [_Cards(reader, self._origin) for reader in readers]
        self.cards = [card for reader in readers for card in reader.cards]

    async def read(self) -> Round:
        scrapes, samples = await asyncio.gather(
            asyncio.gather(*(engine.read() for engine in self._engines)),
            asyncio.gather(*(cards.read() for cards in self._cards)),
        )
        return Round(
            t_s=time.monotonic() - self._origin,
            cards=[card for each in self._cards for card in each.reader.cards],
            samples={uuid: sample for some in samples for uuid, sample in some.items()},
            scrapes=dict(zip(self.names, scrapes, strict=True)),
            launches={engine.name: engine.launch for engine in self._engines if engine.launch},
        )
