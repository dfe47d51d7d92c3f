"""Watching GPUs, engines and their processes for a short time. Without a probe it only reads."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Protocol

import psutil
from msgspec.structs import replace

from perwatt.client.metrics import MetricsSampler
from perwatt.client.server import probe
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.ollama import with_ollama
from perwatt.doctor.parsers.gathered import recent_counts
from perwatt.doctor.parsers.scrapes import engine_in, ttft_counts
from perwatt.doctor.probe import probe_order
from perwatt.doctor.processes import CpuWatch, Engine, engines_among
from perwatt.gpu.metered import MeteredGpus
from perwatt.gpu.sampler import sampling
from perwatt.gpu.server import local_server
from perwatt.host.secrets import environment_key
from perwatt.net.http import Unreachable, address_of, ask, call
from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu, GpuHistory

# Faults that the probe's load can bring out in a GPU that was idle.
_SHOWN_BY_LOAD = ("power-brake", "thermal-throttle", "stuck-clock")


class Meter(Protocol):
    def histories(self) -> list[GpuHistory]: ...


class Gpus(Protocol):
    """This machine's and dcgm-exporters', or a Ray cluster's."""

    @property
    def gpus(self) -> list[Gpu]: ...

    @property
    def notes(self) -> list[str]: ...

    def sampling(self, origin: float) -> AbstractContextManager[Meter]: ...


class NearGpus:
    """One server's GPUs are found as for `bench`. Several servers, or none, get all that this machine has."""

    def __init__(self, urls: Sequence[str], gpus: Sequence[str], dcgm: Sequence[str]) -> None:
        several_here = len(urls) > 1 and any(map(local_server, urls))
        metered = MeteredGpus(gpus, dcgm, {}, url=urls[0] if urls and not several_here else None)
        self._sources, self.notes = metered.sources, metered.notes
        self.gpus = [gpu for source in self._sources for gpu in source.gpus]

    def sampling(self, origin: float) -> AbstractContextManager[Meter]:
        return sampling(self._sources, origin)


def watch(urls: Sequence[str], duration_s: float, gpus: Gpus, *, probing: bool = False) -> tuple[Evidence, list[str]]:
    """The evidence, and notes on how it was got. Without a URL, the engines are those of this machine."""
    notes: list[str] = []
    # Only a server that the user named is given the key.
    key = environment_key() if urls else None
    engines = [engine for url in urls for engine in _engines_behind(url)] if urls else _find_engines(notes)
    before = _first_scrapes(urls or [engine.url for engine in engines], key, notes, required=bool(urls))
    if not (before or engines or gpus.gpus):
        raise InputError(
            " ".join([*gpus.notes, "This machine has no NVIDIA GPU to read, and no engine runs on it."])
            + " Give a server with --url, a launch command with --command, or files: `perwatt doctor FILE...`."
        )
    origin = time.monotonic()
    metrics, cpu = MetricsSampler(list(before), key, origin), CpuWatch(engines)
    with gpus.sampling(origin) as meter:
        metrics.start()
        try:
            time.sleep(duration_s)
        finally:
            metrics.stop()
    histories, first = metrics.histories(wait_s=3), next(iter(before), None)
    counts = [ttft_counts(text) for text in (before[first], _scrape(first, key) or "")] if first else []
    evidence = Evidence(
        gpus=[gpu for gpu in meter.histories() if gpu.samples],
        engines=histories,
        processes=cpu.uses(),
        launch=_launch(engines, first, before.get(first or "", ""), key, named=bool(urls)),
        metrics_hidden=bool(before) and not histories,
        ttft_counts=recent_counts(counts) if counts and all(counts) else [],
        same_time=True,
    )
    if first and urls and not histories:
        evidence = with_ollama(evidence, first, key)
    if stale := [gpu.info.label for gpu in meter.histories() if not gpu.samples]:
        notes.append(f"No fresh reading came from {', '.join(stale)}. dcgm-exporter's default period is 30 s.")
    return _with_probe(evidence, urls[0], gpus) if probing else evidence, gpus.notes + notes


def _engines_behind(url: str) -> list[Engine]:
    with suppress(psutil.Error):
        return engines_among(map(psutil.Process, server.pids if (server := local_server(url)) else []))
    return []


def _find_engines(notes: list[str]) -> list[Engine]:
    """Those of one model: servers of different models are not each other's replicas."""
    found = {
        engine.url: engine for engine in reversed(engines_among(psutil.process_iter())) if local_server(engine.url)
    }
    engines = sorted(found.values(), key=lambda engine: engine.url)
    others = [engine.url for engine in engines if engine.launch.model != engines[0].launch.model]
    if others:
        notes.append(f"Other models are served at {', '.join(others)}. To watch one of them, give it with --url.")
    return [engine for engine in engines if engine.url not in others]


def _first_scrapes(urls: Sequence[str], key: str | None, notes: list[str], *, required: bool) -> dict[str, str]:
    scrapes = {}
    for url in urls:
        try:
            status, data = call(address_of(url, key), "/metrics")
        except Unreachable as error:
            if required:
                raise InputError(f"--url: {error} Is the server running?") from None
            notes.append(f"An engine's command names {url}, which does not answer. Give its address with --url.")
            continue
        if status in (401, 403) and required:
            raise InputError(
                f"--url: /metrics answers HTTP {status}. Set OPENAI_API_KEY, or give the engine's own port."
            )
        if status in (401, 403):
            notes.append(f"{url} needs an API key. Set OPENAI_API_KEY, and give the server with --url.")
            continue
        scrapes[url] = data.decode(errors="replace") if status == 200 else ""
    return scrapes


def _scrape(url: str, key: str | None) -> str | None:
    return _first_scrapes([url], key, [], required=False).get(url)


def launch_at(url: str, scrape: str, key: str | None) -> Launch:
    """A server's make and version, and its flags if it runs on this machine."""
    return _launch(_engines_behind(url), url, scrape, key, named=True)


def _launch(engines: Sequence[Engine], url: str | None, scrape: str, key: str | None, *, named: bool) -> Launch:
    launch = engines[0].launch if engines else Launch(engine=engine_in(scrape), started=True)
    if url and named:
        with suppress(InputError, Unreachable):  # /metrics is open even where the API needs a key
            server = probe(url, kind=launch.engine)
            model = launch.model or server.model
            return replace(launch, engine=server.kind, version=server.version, model=model)
    if url and launch.engine == "vllm" and (version := ask(address_of(url, key), "/version").get("version")):
        return replace(launch, version=str(version))
    return launch


def _with_probe(evidence: Evidence, url: str, gpus: Gpus) -> Evidence:
    server = probe(url, kind=evidence.launch.engine)
    with gpus.sampling(time.monotonic()) as meter:
        requests = probe_order(server)
    findings = diagnose([Evidence(gpus=meter.histories(), chosen={})])[0]
    return replace(evidence, requests=requests, probed=True, carried=[f for f in findings if f.code in _SHOWN_BY_LOAD])
