"""Which GPUs a study is charged: `--gpus`, else the engine's processes', else CUDA_VISIBLE_DEVICES, else all."""

import os
from collections.abc import Collection, Mapping, Sequence

import psutil

from perwatt.gpu import choose
from perwatt.gpu.dcgm import Exporter
from perwatt.gpu.nvml import Device, devices, driver_fault
from perwatt.gpu.sampler import GpuReader
from perwatt.gpu.server import local_server
from perwatt.gpu.tenants import other_engines, with_descendants
from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu


class MeteredGpus:
    """The GPUs that are metered. For an engine that is yet to start, `local` holds those that it may use."""

    def __init__(
        self,
        gpus: Sequence[str],
        dcgm: Sequence[str],
        env: Mapping[str, str],
        *,
        url: str | None = None,
        starts_engine: bool = False,
        container: Sequence[str] | None = None,
    ) -> None:
        """`gpus` and `dcgm` are those flags' values, `url` is a running server, and `container` is Docker's GPUs."""
        self.notes: list[str] = []
        self.engine_env: dict[str, str] = {}
        self.pids: set[int] = set()  # the engine's, where they are seen on a GPU
        self.present = devices()
        self.exporters = _exporters(dcgm, self.present)
        names = [] if [name.lower() for name in gpus] == ["none"] else list(gpus)
        self.named = bool(names)
        if gpus and not names:
            self.present = []
        elif not self.present and (fault := driver_fault()):
            self.notes.append(f"No GPU of this machine is metered, because NVML does not start: {fault}.")
        if self.present and url:
            env = self._find_server(url, env)
        self.reach = self.local = self._within_reach(env, container)  # `reach`: where a new engine may land
        self._narrowed = choose.VISIBLE in env or (container is not None and "all" not in container)
        if self.named:
            self._take_named(names, pin=starts_engine and container is None and not self._narrowed)
        elif self.pids:
            self.local = self.holding(self.pids)

    @property
    def sources(self) -> list[GpuReader]:
        return [*self.local, *(exporter for exporter in self.exporters if exporter.gpus)]

    @property
    def guessed(self) -> bool:
        """Nothing says that the engine uses these GPUs."""
        return bool(self.local) and not (self.named or self.pids or self._narrowed)

    def holding(self, pids: Collection[int]) -> list[Device]:
        return [device for device in self.present if any(process.pid in pids for process in device.processes())]

    def sharing(self) -> str | None:
        """In words, another engine on a GPU of ours. It can be told only where ours has been seen."""
        shared = ((device, other) for device in self.local if self.pids for other in other_engines(device, self.pids))
        return next((f"{device.info.label} also carries {other}" for device, other in shared), None)

    def pids_on_gpus(self) -> set[int]:
        return {process.pid for device in self.present for process in device.processes()}

    def find_engine(self, roots: Collection[int], before: Collection[int] | None = None) -> list[Device]:
        """The GPUs that hold these processes or their workers. `before`: who was on the GPUs before the start."""
        now = self.pids_on_gpus()
        self.pids = now & with_descendants(roots)
        if not self.pids and before is not None:
            # Inside a container NVML gives the host's process ids, so ours are known only by being new.
            new = {process.pid for device in self.reach for process in device.processes()} - set(before)
            self.pids = {pid for pid in new if not psutil.pid_exists(pid)}
        return self.holding(self.pids)

    def _find_server(self, url: str, env: Mapping[str, str]) -> Mapping[str, str]:
        server = local_server(url)
        if server is None:
            self.present = []
            if self.named and not self.exporters:
                raise InputError(
                    f"--gpus: {url} is on another machine, so this one's GPUs are not its own. Run perwatt there, or"
                    " give that host's dcgm-exporter with --dcgm."
                )
            if not self.exporters:
                self.notes.append("The server is on another machine, so no GPU here is metered: see --dcgm.")
            return env
        self.find_engine(server.pids)
        return env if server.visible is None else {**env, choose.VISIBLE: server.visible}

    def _within_reach(self, env: Mapping[str, str], container: Sequence[str] | None) -> list[Device]:
        gpus = [device.info for device in self.present]
        if gpus and "MIG-" in ",".join([env.get(choose.VISIBLE, ""), *(container or ())]):
            self.notes.append("The engine has a MIG slice, which has no power sensor. --gpus meters the whole GPU.")
            if not self.named:
                self.present, self.pids = [], set()
            return []
        if container is not None:
            gpus = choose.in_container(container, gpus)
        if choose.order_is_unsure(env, gpus):
            self.notes.append(
                f"The GPUs differ, so CUDA may number them otherwise than nvidia-smi, and {choose.VISIBLE} was not"
                " relied on. Put UUIDs in it, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
            )
        elif choose.VISIBLE in env:
            gpus = choose.visible(env[choose.VISIBLE], gpus)
        return self._devices_of(gpus)

    def _take_named(self, names: list[str], *, pin: bool) -> None:
        remote = [gpu for exporter in self.exporters for gpu in exporter.gpus]
        gpus = choose.named(names, [device.info for device in self.present], remote)
        self.local = self._devices_of(gpus)
        if any(gpu in remote for gpu in gpus):
            for exporter in self.exporters:
                exporter.gpus = [gpu for gpu in exporter.gpus if gpu in gpus]
        if pin and self.local and len(self.local) < len(self.present):
            # Left alone, the engine would take the first GPU, which may be unmetered or another server's.
            self.engine_env, self.reach = choose.visible_env([device.info for device in self.local]), self.local

    def _devices_of(self, gpus: Sequence[Gpu]) -> list[Device]:
        return [device for gpu in gpus for device in self.present if device.info.uuid == gpu.uuid]


def gpus_behind(
    urls: Sequence[str | None], gpus: Sequence[str], dcgm: Sequence[str]
) -> tuple[list[GpuReader], list[str]]:
    """The sources that meter the servers' GPUs, each GPU once, and notes on the choice. A URL of None is this host."""
    sources: dict[tuple[str, ...], GpuReader] = {}
    notes: list[str] = []
    for url in urls:
        metered = MeteredGpus(gpus, dcgm, os.environ, url=url)
        sources |= {tuple(gpu.uuid for gpu in source.gpus): source for source in metered.sources}
        notes += metered.notes
        if metered.guessed:
            notes.append("A server was not seen on any GPU, so all of this machine's are metered: see --gpus.")
    return list(sources.values()), list(dict.fromkeys(notes))


def _exporters(urls: Sequence[str], present: Sequence[Device]) -> list[Exporter]:
    """No GPU counts twice, and this host's own are chosen and read through NVML."""
    exporters, seen = [Exporter(url) for url in urls], {device.info.uuid for device in present}
    for exporter in exporters:
        exporter.gpus = [gpu for gpu in exporter.gpus if gpu.uuid not in seen]
        seen.update(gpu.uuid for gpu in exporter.gpus)
    return exporters
