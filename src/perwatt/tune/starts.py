"""How long a start of the engine takes, from those that have been timed."""

from collections.abc import Sequence
from statistics import fmean

from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.results.journal import Measured
from perwatt.tune.catalogue.rules import compile_key

RECENT_STARTS = 4  # The first start may also download the model.


class StartTimes:
    """A start that finds its graphs compiled takes less than half as long, unless a container keeps no cache."""

    def __init__(self, facts: RigFacts, runs: Sequence[Measured]) -> None:
        self._facts = facts
        self._compiled: set[str] = set()
        self._cold: list[float] = []
        self._warm: list[float] = []
        for run in runs:
            self.add(run)

    def add(self, run: Measured) -> None:
        if run.start_s is not None:
            key = compile_key(run.settings, self._facts)
            (self._warm if key in self._compiled else self._cold).append(run.start_s)
            self._compiled.add(key)

    @property
    def cold_s(self) -> float:
        return fmean(self._cold[-RECENT_STARTS:] or [self._facts.restart_s])

    def of(self, settings: Settings) -> float:
        warm = self._warm and compile_key(settings, self._facts) in self._compiled
        return fmean(self._warm[-RECENT_STARTS:]) if warm else self.cold_s
