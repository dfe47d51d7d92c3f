"""The signs at which the governor gives way at once: a burst, a queue, an SLO at risk, and metrics that stand still."""

import math
from collections import deque

from perwatt.govern.limits import Slo
from perwatt.govern.traffic import Reading, Traffic
from perwatt.pace.latency import bucket_of

BURST_S, USUAL_S = 6.0, 120.0  # The arrivals of the first span are compared with the mean over the second.
BURST_FACTOR, BURST_DEVIATIONS = 2.0, 5.0
QUEUE_REQUESTS, QUEUE_SHARE = 4, 0.25  # A queue is at least so many requests, and this share of the running ones.
STALE_S = 15.0
UNREPORTED_REQUESTS = 20
# The share of each SLO that is used. A pace holds TPOT closely, while TTFT climbs steeply as the GPU fills.
SLO_AIM = {"ttft": 0.7, "tpot": 1.0, "e2e": 0.97}
LATE_SHARE = 0.6  # of the requests that an SLO allows to be late
SLO_MEMORY_REQUESTS = 300


class Bursts:
    def __init__(self) -> None:
        self._latest: deque[Traffic] = deque()
        self._requests = self._seconds = 0.0  # before those, and fading

    def sees_one(self, reading: Reading) -> bool:
        latest = self._latest
        latest.append(reading.traffic)
        while sum(each.seconds for each in latest) - latest[0].seconds >= BURST_S:
            old = latest.popleft()
            kept = math.exp(-old.seconds / USUAL_S)
            self._requests, self._seconds = self._requests * kept + old.requests, self._seconds * kept + old.seconds
        if reading.waiting >= max(QUEUE_REQUESTS, QUEUE_SHARE * reading.running):
            return True
        if self._seconds < BURST_S:
            return False
        requests = seconds = 0.0
        for each in reversed(latest):
            requests, seconds = requests + each.requests, seconds + each.seconds
            usual = self._requests / self._seconds * seconds
            if requests > max(BURST_FACTOR * usual, usual + BURST_DEVIATIONS * math.sqrt(usual + 1)):
                return True
        return False


class Staleness:
    """An engine that hangs, a cache in front of /metrics and another program on the GPU all look like this."""

    def __init__(self) -> None:
        self._still_s = self._unreported = 0.0

    def is_stale(self, reading: Reading) -> bool:
        traffic = reading.traffic
        busy = reading.running or reading.waiting or reading.gpu_busy
        self._still_s = self._still_s + traffic.seconds if busy and not traffic.output_tokens else 0.0
        self._unreported = 0.0 if traffic.latency else self._unreported + traffic.requests
        return self._still_s >= STALE_S or self._unreported > UNREPORTED_REQUESTS + reading.running


class LateRequests:
    """How many of the latest requests came near one SLO or passed it."""

    def __init__(self, slo: Slo) -> None:
        self._figure, self._allowed = slo.figure, LATE_SHARE * (1 - slo.share)
        self._near = bucket_of(slo.figure, SLO_AIM[slo.figure] * slo.seconds) - 1  # the last that lies wholly below
        self._far = bucket_of(slo.figure, 1.25 * slo.seconds)
        self._requests = self._late = self._far_late = 0.0

    @property
    def has_room(self) -> bool:
        return self._late <= max(self._allowed * self._requests / 2, 0.5)

    def step_back(self, traffic: Traffic) -> float:
        """0 while few are late, a fraction where too many are, and 1 where too many are far past the SLO."""
        if not (new := traffic.latency.get(self._figure)):
            return 0.0
        kept = math.exp(-new.count / SLO_MEMORY_REQUESTS)
        self._requests = self._requests * kept + new.count
        self._late = self._late * kept + new.count_above(self._near)
        self._far_late = self._far_late * kept + new.count_above(self._far)
        allowed = self._allowed * self._requests + (1 if self._allowed else 0)
        if self._late <= allowed:
            return 0.0
        step = 1.0 if self._far_late > allowed else 0.1
        self._requests = self._late = self._far_late = 0.0
        return step
