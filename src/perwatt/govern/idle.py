"""Whether an idle GPU may drop to its lowest clock, given that the next request pays for waking it."""

from perwatt.govern.limits import FLAT_SHARE, Limits, Slo
from perwatt.govern.traffic import Reading, Traffic

# The most that a wake adds to a request: utilisation shows it within 0.3 s, and a clock change takes about 0.2 s.
NOTICE_S, CLOCK_CHANGE_S = 0.3, 0.2
WAKE_S = NOTICE_S + CLOCK_CHANGE_S
IDLE_AFTER_S = 10.0
# Where a wake does not fit the limits, it is still allowed for this share of the requests that they let be late, and
# only after a silence so long that it is likely to last.
RARE_SHARE, RARE_AFTER_S = 0.2, 120.0
MOST_SAVED_WAKES = 5.0
USUAL_REPLY_TOKENS = 100  # until replies have been seen


class Idling:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        shares = [slo.share for slo in limits.slos] + [FLAT_SHARE for _ in limits.flat]
        self._earned_by_request = RARE_SHARE * (1 - max(shares, default=0.0))
        self._quiet_s = self._wakes = 0.0
        self._fits: bool | None = None  # worked out once in each silence
        self._asleep = False

    def wake(self) -> None:
        self._wakes -= self._asleep and not self._fits
        self._quiet_s, self._fits, self._asleep = 0.0, None, False

    def sleeps(self, reading: Reading, recent: Traffic) -> bool:
        traffic = reading.traffic
        if reading.running or reading.waiting or reading.gpu_busy or traffic.requests or traffic.output_tokens:
            self.wake()
            self._wakes = min(MOST_SAVED_WAKES, self._wakes + self._earned_by_request * traffic.requests)
            return False
        self._quiet_s += traffic.seconds
        if self._quiet_s >= IDLE_AFTER_S:
            if self._fits is None:
                self._fits = not self._limits.flat and all(_has_room(slo, recent) for slo in self._limits.slos)
            self._asleep = self._fits or (self._wakes >= 1 and self._quiet_s >= RARE_AFTER_S)
        return self._asleep


def _has_room(slo: Slo, recent: Traffic) -> bool:
    if slo.figure == "tpot":  # The wake is spread over a reply's tokens, and may use half of their time.
        return (recent.of("tokens").quantile(0.5) or USUAL_REPLY_TOKENS) * slo.seconds / 2 >= WAKE_S
    return (recent.of(slo.figure).quantile(slo.share) or 0.0) + WAKE_S <= slo.seconds
