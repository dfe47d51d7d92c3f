"""Whether an idle GPU may drop to its lowest clock, given that the next request pays for waking it."""

from perwatt.govern.limits import Limits, Slo
from perwatt.govern.traffic import Reading, Traffic

# The most that a wake adds to a request: utilisation shows it within 0.3 s, and a clock change takes about 0.2 s.
NOTICE_S, CLOCK_CHANGE_S = 0.3, 0.2
WAKE_S = NOTICE_S + CLOCK_CHANGE_S
IDLE_AFTER_S = 10.0
# Every SLO must have room for a wake. A flat p95 has none, but does not show one that only this share of the requests
# pays for. Such a wake is spent only on a silence so long that it is likely to last.
RARE_SHARE, RARE_AFTER_S = 0.01, 120.0
MOST_SAVED_WAKES = 5.0
USUAL_REPLY_TOKENS = 100  # until replies have been seen


class Idling:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._quiet_s, self._wakes = 0.0, 1.0
        self._fits: bool | None = None  # worked out once in each silence
        self._asleep = False

    def wake(self) -> None:
        self._wakes -= self._asleep and bool(self._limits.flat)
        self._quiet_s, self._fits, self._asleep = 0.0, None, False

    def sleeps(self, reading: Reading, recent: Traffic, *, governed: bool) -> bool:
        traffic = reading.traffic
        self._asleep &= governed  # No request pays for the wake at the start of a holdout block.
        if reading.running or reading.waiting or reading.gpu_busy or traffic.requests or traffic.output_tokens:
            self.wake()
            self._wakes = min(MOST_SAVED_WAKES, self._wakes + RARE_SHARE * traffic.requests)
            return False
        self._quiet_s += traffic.seconds
        if governed and self._quiet_s >= IDLE_AFTER_S:
            if self._fits is None:
                self._fits = all(_has_room(slo, recent) for slo in self._limits.slos)
            is_rare = self._wakes >= 1 and self._quiet_s >= RARE_AFTER_S
            self._asleep = self._fits and (is_rare or not self._limits.flat)
        return self._asleep


def _has_room(slo: Slo, recent: Traffic) -> bool:
    if slo.figure == "tpot":  # The wake is spread over a reply's tokens, and may use half of their time.
        return (recent.of("tokens").quantile(0.5) or USUAL_REPLY_TOKENS) * slo.seconds / 2 >= WAKE_S
    return (recent.of(slo.figure).quantile(slo.share) or 0.0) + WAKE_S <= slo.seconds
