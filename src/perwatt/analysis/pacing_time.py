"""Where a paced engine's busy time went, from the counters of its engine core."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from perwatt.analysis.series import column, growth
from perwatt.records.engine import EngineHistory


class PacingTime(Struct, frozen=True):
    paused_s: float
    stepping_s: float
    off_s: dict[str, float]  # by reason, the longest first

    def share(self, seconds: float) -> float:
        """Of the time in which the engine had requests."""
        return seconds / (self.paused_s + self.stepping_s + sum(self.off_s.values()))

    @property
    def off_share(self) -> float:
        return self.share(sum(self.off_s.values()))


def pacing_time(engines: Iterable[EngineHistory]) -> PacingTime | None:
    """A single scrape stands for the time since the engine started. None where nothing was counted."""
    paused_s, stepping_s, off_s = 0.0, 0.0, defaultdict[str, float](float)
    for engine in engines:
        if samples := [sample for sample in engine.samples if sample.pace_paused_s is not None]:
            paused_s += _counted(column(samples, "pace_paused_s"))
            stepping_s += _counted(column(samples, "pace_stepping_s"))
            for reason in samples[-1].pace_off_s or ():
                off_s[reason] += _counted([(sample.pace_off_s or {}).get(reason, 0.0) for sample in samples])
    if not (paused_s or stepping_s or any(off_s.values())):
        return None
    longest_first = sorted(off_s.items(), key=lambda item: -item[1])
    return PacingTime(paused_s, stepping_s, {reason: seconds for reason, seconds in longest_first if seconds})


def _counted(counter: list[float]) -> float:
    return sum(counter) if (grown := growth(counter)) is None else grown
