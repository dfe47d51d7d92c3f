"""Holding latency flat: how far the recent windows were above the reference, and the level that would just fit."""

import math

from perwatt.govern.limits import Limits
from perwatt.govern.reference import Latency, latency_of
from perwatt.govern.traffic import Traffic

# A mean may use this share of the tolerance, less so many of its standard errors, and always half of it.
AIM, MEAN_ERRORS = 0.9, 1.25
NEWEST_WEIGHT = 0.12  # of a window, in the running means
# How much the logarithm of a latency grows with a whole level. It is not known, so a step towards more saving assumes
# much, and a step back assumes little.
STEEPEST, FLATTEST = 0.3, 0.2
TAIL_ERRORS = 2.0  # A window's p95 is noisy, so it counts only by what is left after so many standard errors.


class _RunningMean:
    def __init__(self) -> None:
        self.mean = self._square = 0.0
        self._count = 0

    def add(self, value: float) -> None:
        self._count += 1
        weight = max(NEWEST_WEIGHT, 1 / self._count)
        self.mean += weight * (value - self.mean)
        self._square += weight * (value**2 - self._square)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        if self._count < 4:
            return math.inf
        return math.sqrt(max(0.0, self._square - self.mean**2) / min(self._count - 1, 2 / NEWEST_WEIGHT))


class FlatLatency:
    def __init__(self, limits: Limits) -> None:
        self._figures = limits.flat
        self._limit = math.log1p(limits.tolerance)
        self._level = _RunningMean()
        self._excess: dict[str, _RunningMean] = {}

    def fitting_level(self, window: Traffic, expected: Latency, level: float) -> float:
        """`level` was in force in this window. Its running mean lags as those of the latencies do."""
        seen, tokens = latency_of(window), window.output_tokens / max(1.0, window.requests)
        seen, expected = (_with_e2e(each, tokens) for each in (seen, expected))
        self._level.add(level)
        room = math.inf
        for name in seen.keys() & expected.keys():
            figure, _, is_tail = name.partition("_")
            if figure in self._figures:
                excess = self._excess.setdefault(name, _RunningMean())
                excess.add(math.log(seen[name] / expected[name]))
                aim = max(self._limit / 2, AIM * self._limit - MEAN_ERRORS * excess.error)
                room = min(room, (self._limit + TAIL_ERRORS * excess.error if is_tail else aim) - excess.mean)
        return self._level.mean + room / (STEEPEST if room > 0 else FLATTEST) if room < math.inf else level


def _with_e2e(latency: Latency, tokens: float) -> Latency:
    """For a reply of the window's mean length. Measured end-to-end times would mostly show which replies were long."""
    if "ttft" not in latency or "tpot" not in latency:
        return latency
    return latency | {"e2e": latency["ttft"] + max(0.0, tokens - 1) * latency["tpot"]}
