"""Reading the GPUs and the engines. A source that hangs or is gone delays a round only so long, and is left out."""

import asyncio
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from msgspec.structs import replace

from perwatt.doctor.evidence import Launch
from perwatt.doctor.live import launch_at
from perwatt.engines.metrics import parse_metrics
from perwatt.gpu.metered import gpus_behind
from perwatt.gpu.nvml import Device
from perwatt.gpu.sampler import GpuReader
from perwatt.host.secrets import environment_key
from perwatt.net.http import address_of, fetch
from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu, GpuSample
from perwatt.watch.ledger import SEVERAL_SERVERS, Scrape, counters_fell
from perwatt.watch.watcher import NO_METRICS, Round

T = TypeVar("T")
Samples = dict[str, GpuSample]  # by UUID

PATIENCE_S = 3.0
STALE_S = 120.0  # four of dcgm-exporter's default periods
# Eight energy counters each 5 s would take 0.7% of a core, so past these they are read every other round.
FEW_GPUS, MANY_ROUNDS = 4, 6
ASKS = 3  # for an engine's version, which it may not know while it loads
CONFIRMING_SCRAPES = 8
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")


class _Errand(Generic[T]):
    """A blocking call, on a thread that nobody has to wait for: a call to a GPU that has hung never returns."""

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


async def _patiently(errand: _Errand[Samples]) -> Samples:
    future = errand.start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), PATIENCE_S) if future else {}
    except TimeoutError:
        return {}


def _read_exporter(exporter: GpuReader, changed: Samples, origin: float) -> Samples:
    """`changed` keeps each GPU's last new reading: an exporter whose DCGM has died repeats it for ever."""
    samples = exporter.read(origin)
    for uuid, sample in samples.items():
        if uuid not in changed or replace(sample, t_s=changed[uuid].t_s) != changed[uuid]:
            changed[uuid] = sample
    return {uuid: sample for uuid, sample in samples.items() if sample.t_s - changed[uuid].t_s < STALE_S}


class _Engine:
    def __init__(self, url: str, key: str | None, origin: float) -> None:
        self._address, self._origin = address_of(url, key), origin
        self.name = self._address.headers["Host"] + self._address.root
        self.launch: Launch | None = None
        self.text = ""
        self._errand = _Errand(partial(self._identify, url, key))
        self._started: str | None = None
        self._is_one_server = False
        self._asks_left = ASKS

    async def read(self) -> Scrape:
        scrape = await self._scrape()
        if scrape.ranks and not (scrape.started or self._is_one_server):
            scrape = await self._from_one_server(scrape)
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
            return Scrape(fault=reply.fault)
        if reply.status in (401, 403):
            return Scrape(fault="it needs an API key: set OPENAI_API_KEY")
        if reply.status not in (200, 404, 501):
            return Scrape(fault=f"it answers HTTP {reply.status}")
        self.text = text = reply.body.decode(errors="replace")
        ranks = parse_metrics(text, time.monotonic() - self._origin)
        # llama.cpp gives its start in a header.
        started = found[1] if (found := _STARTED.search(text)) else reply.headers.get(b"process-start-time-unix")
        scrape = Scrape(ranks=ranks, fault=None if ranks else NO_METRICS)
        with suppress(ValueError):
            if started:
                return replace(scrape, started=str(float(started)), age_s=time.time() - float(started))
        return scrape

    async def _from_one_server(self, scrape: Scrape) -> Scrape:
        """Without a start time, only falling counters show a load balancer, so look for them before counting any."""
        for _ in range(CONFIRMING_SCRAPES):
            last, scrape = scrape, await self._scrape()
            if not scrape.ranks:
                return scrape
            if counters_fell(last, scrape):
                return Scrape(fault=SEVERAL_SERVERS)
        self._is_one_server = True
        return scrape

    def _identify(self, url: str, key: str | None) -> None:
        self.launch = launch_at(url, self.text, key)
        if self.launch.version:
            self._asks_left = 0


class Sources:
    def __init__(
        self,
        urls: Sequence[str],
        gpus: Sequence[str],
        dcgm: Sequence[str],
        rounds_a_window: float,
        *,
        same_host: bool = False,
    ) -> None:
        key = environment_key() or None
        self._origin = time.monotonic()
        self._engines = [_Engine(url, key, self._origin) for url in urls]
        self.names = [engine.name for engine in self._engines]
        if len(set(self.names)) < len(urls):
            raise InputError("--url names one server twice, and its tokens would count twice.")
        self._readers, self.notes = gpus_behind([None] if same_host else urls, gpus, dcgm)
        self._devices = [reader for reader in self._readers if isinstance(reader, Device)]
        exporters = [reader for reader in self._readers if not isinstance(reader, Device)]
        self._spares_counters = len(self._devices) > FEW_GPUS and rounds_a_window >= MANY_ROUNDS
        self._counting = False
        self._errands = [_Errand(self._read_devices)]
        self._errands += [_Errand(partial(_read_exporter, exporter, {}, self._origin)) for exporter in exporters]

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for reader in self._readers for gpu in reader.gpus]

    @property
    def texts(self) -> list[str]:
        """Each engine's latest /metrics."""
        return [engine.text for engine in self._engines]

    def _read_devices(self) -> Samples:
        """In one go, since a thread for each would cost more than all the rest of a round."""
        samples = {}
        for device in self._devices:
            device.refresh_limit()
            t_s = time.monotonic() - self._origin
            samples[device.info.uuid] = device.sample(t_s, energy=self._counting, event_counters=False)
        return samples

    async def read(self) -> Round:
        self._counting = not (self._counting and self._spares_counters)
        scrapes, samples = await asyncio.gather(
            asyncio.gather(*(engine.read() for engine in self._engines)),
            asyncio.gather(*map(_patiently, self._errands)),
        )
        return Round(
            t_s=time.monotonic() - self._origin,
            gpus=self.gpus,
            samples={uuid: sample for some in samples for uuid, sample in some.items()},
            scrapes=dict(zip(self.names, scrapes, strict=True)),
            counted=self._counting,
            launches={engine.name: engine.launch for engine in self._engines if engine.launch},
        )
