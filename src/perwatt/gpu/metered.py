"""Which cards a study is charged: `--gpus`, else the engine's processes', else CUDA_VISIBLE_DEVICES, else all."""

import os
from collections.abc import Collection, Mapping, Sequence

import psutil

from perwatt.gpu import choose
from perwatt.gpu.dcgm import Exporter
from perwatt.gpu.nvml import Device, devices, driver_fault
from perwatt.gpu.sampler import CardReader
from perwatt.gpu.server import local_server
from perwatt.gpu.tenants import other_engines, with_descendants
from perwatt.records.errors import InputError
from perwatt.records.gpu import Card
from perwatt.records.study import Study, Target


class MeteredCards:
    """The cards that are metered. For an engine that is yet to start, `local` holds those that it may use."""

    def __init__(self, study: Study, env: Mapping[str, str], container: Sequence[str] | None) -> None:
        self.notes: list[str] = []
        self.engine_env: dict[str, str] = {}
        self.pids: set[int] = set()  # the engine's, where they are seen on a card
        self.present = devices()
        self.exporters = _exporters(study.dcgm, self.present)
        names = [] if [name.lower() for name in study.gpus] == ["none"] else list(study.gpus)
        self.named = bool(names)
        if study.gpus and not names:
            self.present = []
        elif not self.present and (fault := driver_fault()):
            self.notes.append(f"No card of this machine is metered, because NVML does not start: {fault}.")
        if self.present and study.engine.url:
            env = self._find_server(study.engine.url, env)
        self.reach = self.local = self._within_reach(env, container)  # `reach`: where a new engine may land
        self._narrowed = choose.VISIBLE in env or (container is not None and "all" not in container)
        if self.named:
            self._take_named(names, pin=bool(study.engine.command) and container is None and not self._narrowed)
        elif self.pids:
            self.local = self.holding(self.pids)

    @property
    def sources(self) -> list[CardReader]:
        return [*self.local, *(exporter for exporter in self.exporters if exporter.cards)]

    @property
    def guessed(self) -> bool:
        """Nothing says that the engine uses these cards."""
        return bool(self.local) and not (self.named or self.pids or self._narrowed)

    def holding(self, pids: Collection[int]) -> list[Device]:
        return [device for device in self.present if any(process.pid in pids for process in device.processes())]

    def sharing(self) -> str | None:
        """In words, another engine on a card of ours. It can be told only where ours has been seen."""
        shared = ((device, other) for device in self.local if self.pids for other in other_engines(device, self.pids))
        return next((f"{device.card.label} also carries {other}" for device, other in shared), None)

    def pids_on_cards(self) -> set[int]:
        return {process.pid for device in self.present for process in device.processes()}

    def find_engine(self, roots: Collection[int], before: Collection[int] | None = None) -> list[Device]:
        """The cards that hold these processes or their workers. `before`: who was on the cards before the start."""
        now = self.pids_on_cards()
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
                    f"--gpus: {url} is on another machine, so this one's cards are not its own. Run perwatt there, or"
                    " give that host's dcgm-exporter with --dcgm."
                )
            if not self.exporters:
                self.notes.append("The server is on another machine, so no card here is metered: see --dcgm.")
            return env
        self.find_engine(server.pids)
        return env if server.visible is None else {**env, choose.VISIBLE: server.visible}

    def _within_reach(self, env: Mapping[str, str], container: Sequence[str] | None) -> list[Device]:
        cards = [device.card for device in self.present]
        if cards and "MIG-" in ",".join([env.get(choose.VISIBLE, ""), *(container or ())]):
            self.notes.append("The engine has a MIG slice, which has no power sensor. --gpus meters the whole card.")
            if not self.named:
                self.present, self.pids = [], set()
            return []
        if container is not None:
            cards = choose.in_container(container, cards)
        if choose.order_is_unsure(env, cards):
            self.notes.append(
                f"The cards differ, so CUDA may number them otherwise than nvidia-smi, and {choose.VISIBLE} was not"
                " relied on. Put UUIDs in it, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
            )
        elif choose.VISIBLE in env:
            cards = choose.visible(env[choose.VISIBLE], cards)
        return self._devices_of(cards)

    def _take_named(self, names: list[str], *, pin: bool) -> None:
        remote = [card for exporter in self.exporters for card in exporter.cards]
        cards = choose.named(names, [device.card for device in self.present], remote)
        self.local = self._devices_of(cards)
        if any(card in remote for card in cards):
            for exporter in self.exporters:
                exporter.cards = [card for card in exporter.cards if card in cards]
        if pin and self.local and len(self.local) < len(self.present):
            # Left alone, the engine would take the first card, which may be unmetered or another server's.
            self.engine_env, self.reach = choose.visible_env([device.card for device in self.local]), self.local

    def _devices_of(self, cards: Sequence[Card]) -> list[Device]:
        return [device for card in cards for device in self.present if device.card.uuid == card.uuid]


def cards_behind(urls: Sequence[str], gpus: Sequence[str], dcgm: Sequence[str]) -> tuple[list[CardReader], list[str]]:
    """The sources that meter the servers' cards, each card once, and notes on the choice."""
    sources: dict[tuple[str, ...], CardReader] = {}
    notes: list[str] = []
    for url in urls:
        study = Study(engine=Target(url=url), workload={}, gpus=tuple(gpus), dcgm=tuple(dcgm))
        metered = MeteredCards(study, os.environ, None)
        sources |= {tuple(card.uuid for card in source.cards): source for source in metered.sources}
        notes += metered.notes
        if metered.guessed:
            notes.append("A server was not seen on any card, so all of this machine's are metered: see --gpus.")
    return list(sources.values()), list(dict.fromkeys(notes))


def _exporters(urls: Sequence[str], present: Sequence[Device]) -> list[Exporter]:
    """No card counts twice, and this host's own are chosen and read through NVML."""
    exporters, seen = [Exporter(url) for url in urls], {device.card.uuid for device in present}
    for exporter in exporters:
        exporter.cards = [card for card in exporter.cards if card.uuid not in seen]
        seen.update(card.uuid for card in exporter.cards)
    return exporters
