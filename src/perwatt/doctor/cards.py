"""The cards to watch: this machine's and dcgm-exporters', unless a Ray cluster offers its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from perwatt.gpu.metered import MeteredCards
from perwatt.gpu.sampler import sampling
from perwatt.gpu.server import local_server
from perwatt.records.gpu import Card, GpuHistory
from perwatt.records.study import Study, Target


class Meter(Protocol):
    def histories(self) -> list[GpuHistory]: ...


class Cards(Protocol):
    @property
    def cards(self) -> list[Card]: ...

    @property
    def notes(self) -> list[str]: ...

    def sampling(self, origin: float) -> AbstractContextManager[Meter]: ...


class NearCards:
    """One server's cards are found as for `bench`. Several servers, or none, get all that this machine has."""

    def __init__(self, urls: Sequence[str], gpus: Sequence[str], dcgm: Sequence[str]) -> None:
        several_here = len(urls) > 1 and any(map(local_server, urls))
        target = Target(url=urls[0]) if urls and not several_here else Target()
        metered = MeteredCards(Study(engine=target, workload={}, gpus=tuple(gpus), dcgm=tuple(dcgm)), {}, None)
        self._sources, self.notes = metered.sources, metered.notes
        self.cards = [card for source in self._sources for card in source.cards]

    def sampling(self, origin: float) -> AbstractContextManager[Meter]:
        return sampling(self._sources, origin)
