"""The governor beside live servers: it reads their metrics each round, and sets their paces and clocks."""

import asyncio
import hashlib
import itertools
import math
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import Metric

from perwatt.govern.clocks import GpuClocks
from perwatt.govern.control_file import ControlFile
from perwatt.govern.governor import Governor
from perwatt.govern.journal import Journal
from perwatt.govern.options import Options, SloOfClass, setup_of
from perwatt.govern.plan import Plan
from perwatt.govern.policy import OWN, Policy, Setting
from perwatt.govern.proof import Block
from perwatt.govern.readings import Reader
from perwatt.govern.series import govern_series
from perwatt.govern.traffic import Reading
from perwatt.gpu.restore import restore_gpus
from perwatt.gpu.server import local_server
from perwatt.host import undo
from perwatt.net.http import address_of, fetch
from perwatt.net.loop import run_to_end
from perwatt.records.errors import InputError
from perwatt.records.govern_result import GovernResult
from perwatt.records.watch_status import WatchedEngine, WatchStatus
from perwatt.results.new_folder import locked_folder
from perwatt.watch.series import series_of
from perwatt.watch.serve import serving
from perwatt.watch.sources import PATIENCE_S, Sources
from perwatt.watch.watcher import Round, Watcher

WATCH_WINDOW_S = 30.0
RETRY_S = 2.0
WAKE_POLL_S = 0.1  # Reading a GPU's utilisation costs next to nothing, unlike a scrape.
UNHEEDED_S = 10.0  # A server shows a new pace within a second.
NOT_READ, MOSTLY_NOT_READ = ("unstreamed-request", "tool-request"), 0.5  # reasons why a pace was off, and a share
OUR_OWN_DOING = ("stuck-clock",)  # findings of the doctor about what the governor sets on purpose


class Servers(Struct, frozen=True, kw_only=True):
    urls: list[str]
    controls: list[Path]  # one for all servers, or one for each
    gpus: list[list[str]] = []  # likewise
    dcgm: list[str] = []
    slo: SloOfClass = {}
    same_host: bool = False  # They use this machine's GPUs, whatever their addresses say.
    host: str = "127.0.0.1"
    port: int = 9478

    def __post_init__(self) -> None:
        for flag, given in (("--control", self.controls), ("--gpus", self.gpus)):
            if len(given) not in (0, 1, len(self.urls)):
                raise InputError(f"Give {flag} once for all servers, or once for each of the {len(self.urls)}.")


def govern(
    servers: Servers, options: Options, say: Callable[[str], None], show: Callable[[GovernResult], None]
) -> GovernResult:
    """Until the duration ends or a signal comes. `show` gets the result so far after each block."""
    if not (servers.controls or options.gpu_control):
        raise InputError("Give --control FILE, the file that `perwatt pace --control` was given, or --gpu-control.")
    with ExitStack() as stack:
        live = _Live(servers, options, stack, say, show)
        say(f"Serving {stack.enter_context(serving(servers.host, servers.port, live.series))}")
        try:
            with suppress(KeyboardInterrupt):
                run_to_end(live.rounds())
        finally:
            live.put([OWN] * len(servers.urls))
        return live.end()


class _Live:
    def __init__(
        self,
        servers: Servers,
        options: Options,
        stack: ExitStack,
        say: Callable[[str], None],
        show: Callable[[GovernResult], None],
    ) -> None:
        self._options, self._say, self._show = options, say, show
        self._setup, urls = setup_of(options, [servers.slo], simulated=False), servers.urls
        self._period_s = options.period_for(len(urls))
        named = list(dict.fromkeys(name for names in servers.gpus for name in names))
        if options.gpu_control:  # What a killed governor left must not wait for a server that is slow to answer.
            for line in restore_gpus().done:
                say(line)
        run_to_end(_wait_for(urls, None if options.duration_s else say))
        rounds = round(WATCH_WINDOW_S / self._period_s)
        self._sources = sources = Sources(urls, named, servers.dcgm, rounds, same_host=servers.same_host)
        for url, name in zip(urls, sources.names, strict=True):
            stack.enter_context(undo.lock(_lock_name(url), f"Another perwatt govern holds {name}. End that one first."))
        paths = [path.absolute() for path in servers.controls] * (len(urls) if len(servers.controls) == 1 else 1)
        self._files = [
            (stack.enter_context(closing(ControlFile(path))), [place for place, own in enumerate(paths) if own == path])
            for path in dict.fromkeys(paths)
        ]
        self._clocks: GpuClocks | None = None
        if options.gpu_control:
            each = servers.gpus if len(servers.gpus) == len(urls) else [named] * len(urls)
            self._clocks = stack.enter_context(
                closing(GpuClocks([None if servers.same_host else u for u in urls], each, say))
            )
        plan = Plan(
            seed=random.SystemRandom().randrange(2**32) if options.seed is None else options.seed,
            block_s=options.block_s,
            holdout=options.holdout,
            limits=self._setup.limits,
            gpu_control=options.gpu_control,
            replicas=len(urls),
            gpus=len(sources.gpus),
        )
        self._journal = Journal(stack.enter_context(locked_folder(options.out)), plan)
        self._tally = self._journal.tally
        self._policies = [self._new_policy(replica) for replica in range(len(urls))]
        self._governor = Governor(self._tally, self._policies, self._keep)
        self._watcher = Watcher(sources.gpus, sources.names, self._period_s, WATCH_WINDOW_S, None)
        self._readers = [Reader(controlled=bool(paths)) for _ in urls]
        self._status: WatchStatus | None = None
        self._settings = [OWN] * len(urls)
        self._paces_s: list[float | None] = [None] * len(urls)  # that each replica's file holds
        self._unheeded_s = [0.0] * len(urls)
        self._notes: list[str] = []
        for note in (*self._setup.notes, *sources.notes):
            self._note(note)
        self._result = self._tally.result(options.price_per_kwh, self._notes)
        self._journal.show(self._result)

    def series(self) -> Iterator[Metric]:
        if status := self._status:
            ours = OUR_OWN_DOING if self._clocks else ()
            yield from series_of(replace(status, findings=[f for f in status.findings if f.code not in ours]))
        settings = dict(zip(self._sources.names, self._settings, strict=True))
        yield from govern_series(self._result, settings, governed=self._governor.governed)

    async def rounds(self) -> None:
        stop, began_s, duration_s = asyncio.Event(), time.monotonic(), self._options.duration_s
        left_s = duration_s - self._tally.seconds if duration_s else math.inf
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        # With no end of its own, a stopped governor stays up: a service manager would only start it again.
        while left_s > self._period_s / 2 and not stop.is_set() and not (duration_s and self._tally.stopped):
            now_s = time.monotonic() - began_s
            self._round(now_s, await self._sources.read())
            if now_s >= left_s:
                return
            next_s = began_s + ((time.monotonic() - began_s) // self._period_s + 1) * self._period_s + 0.001
            while (wait_s := next_s - time.monotonic()) > 0 and not stop.is_set():
                polls = any(setting.asleep for setting in self._settings)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), min(wait_s, WAKE_POLL_S) if polls else wait_s)
                self._wake_busy_gpus()

    def put(self, settings: list[Setting]) -> None:
        """Servers that share a file get the fastest pace that any of them asks for."""
        self._settings = settings
        for file, replicas in self._files:
            asked = [settings[replica].pace_s for replica in replicas]
            pace_s = None if None in asked else min(each or 0.0 for each in asked)
            file.write(pace_s)
            for replica in replicas:
                self._paces_s[replica] = pace_s
        if self._clocks:
            self._clocks.put([setting.clock_mhz for setting in settings])

    def end(self) -> GovernResult:
        self._show = lambda _: None
        self._governor.close()
        self._journal.show(result := self._tally.result(self._options.price_per_kwh, self._notes))
        return result

    def _round(self, now_s: float, read: Round) -> None:
        before, self._status = self._status, self._watcher.add(read)
        readings: list[Reading | None] = []
        for replica, (engine, text) in enumerate(zip(self._status.engines, self._sources.texts, strict=True)):
            last = before.engines[replica] if before else None
            if last and engine.restarts != last.restarts:  # It may have come back with other settings.
                self._policies[replica] = self._new_policy(replica)
            if engine.fault != (last and last.fault):
                unread = f"{engine.name} can't be read, and runs by itself until it can: {engine.fault}."
                self._say(unread if engine.fault else f"{engine.name} can be read again.")
            busy = bool(self._clocks and self._clocks.has_work(replica))
            reading = (
                None if engine.fault else self._readers[replica].read(read.scrapes[engine.name], text, gpu_busy=busy)
            )
            readings.append(reading)
            if reading and self._files:
                self._check_pace(replica, engine, reading)
        self.put(self._governor.step(now_s, readings, self._joules(self._status)))

    def _joules(self, status: WatchStatus) -> float | None:
        """Of all GPUs, since the first round."""
        each = [gpu.joules for gpu in status.gpus if gpu.joules is not None]
        return sum(each) if each and len(each) == len(status.gpus) else None

    def _check_pace(self, replica: int, engine: WatchedEngine, reading: Reading) -> None:
        name, shown_s, asked_s = engine.name, engine.pace_s, self._paces_s[replica]
        if asked_s and sum((engine.pace_off or {}).get(reason, 0.0) for reason in NOT_READ) > MOSTLY_NOT_READ:
            self._note(
                f"Unstreamed requests or tool calls kept {name} at full speed for much of its busy time. To pace"
                " them too, start it with `perwatt pace --unstreamed`."
            )
        heeded = shown_s is not None and (asked_s is None or math.isclose(shown_s, asked_s, rel_tol=0.01))
        self._unheeded_s[replica] = 0.0 if heeded else self._unheeded_s[replica] + reading.traffic.seconds
        if shown_s is None or self._unheeded_s[replica] > UNHEEDED_S:
            self._note(
                f"{name} does not follow the control file, so it is not paced. Start it with"
                " `perwatt pace 0 --control FILE -- COMMAND`. If it was, `perwatt doctor` says why pacing is off."
            )

    def _wake_busy_gpus(self) -> None:
        clocks, settings = self._clocks, list(self._settings)
        for replica, setting in enumerate(settings):
            if clocks and setting.asleep and clocks.has_work(replica):
                settings[replica] = self._policies[replica].wake()
        if settings != self._settings:
            self.put(settings)

    def _new_policy(self, replica: int) -> Policy:
        return self._setup.policy(self._tally.plan, self._clocks.ranges[replica] if self._clocks else None)

    def _keep(self, block: Block) -> None:
        self._journal.keep(block)
        self._result = self._tally.result(self._options.price_per_kwh, self._notes)
        self._journal.show(self._result)
        self._show(self._result)

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
            self._say(note)


async def _wait_for(urls: list[str], say: Callable[[str], None] | None) -> None:
    """A server that is still starting can't be seen on its GPUs. Without `say`, one that is not up is an error."""
    for address in [address_of(url) for url in urls]:
        for attempt in itertools.count():
            try:
                await fetch(address, "/metrics", timeout_s=PATIENCE_S)
                break
            except OSError as error:
                silent = f"{address.headers['Host']} does not answer: {error.strerror or 'no reply came'}."
                if say is None:
                    raise InputError(f"{silent} Start the server first.") from None
                if not attempt:
                    say(f"{silent} The governor waits for it.")
            await asyncio.sleep(RETRY_S)


def _lock_name(url: str) -> str:
    """The same for every way of writing the address of a server on this machine."""
    address = address_of(url)
    host = "" if local_server(url) else address.host.lower()
    return f"govern-{hashlib.sha256(f'{host}:{address.port}{address.root}'.encode()).hexdigest()[:16]}"
