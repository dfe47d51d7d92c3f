"""The policy `gather`: use the fewest replicas that keep latency inside the limits.

A GPU with one stream draws most of what it draws with forty, so the saving is in the replicas that get none. The
requests that one replica can hold, and the speed at which it reads prompts, are learnt from the replies.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from perwatt.records.load import LatencyFigure
from perwatt.records.metric import Metric
from perwatt.router.fair_queue import Ticket
from perwatt.router.replica import Replica

DEFAULT_SLO: dict[LatencyFigure, float] = {"ttft_p95": 1.0, "tpot_p95": 0.05}
INITIAL_CAPACITY = 64.0  # the initial estimate of how many requests one replica can hold
FIRST_S_PER_TOKEN, FIRST_TOKENS = 5e-5, 256  # the initial estimate of prefill speed, and its weight in tokens
PREFILL_DECAY = 0.98  # the decay of the moving average of prefill speed
TTFT_SHARE = 0.6  # the share of the TTFT limit that a prompt's estimated wait may use
TARGET_SLO_SHARE = 0.85  # target latency, as a share of the SLO
ABOVE_FLOOR = 1.05  # latency this close to the best seen is not caused by load, as under a pace
CONCURRENCY_PERCENTILE = 0.9  # the slowest replies are attributed to this percentile of concurrency
LEAST_GROWTH, MOST_GROWTH = 1.25, 4.0  # bounds on how far estimated capacity may grow past the concurrency seen
VERDICT_REPLIES, VERDICT_S, FEWEST_REPLIES = 60, 5.0, 8  # re-estimate after 60 replies, or after 5 s and at least 8
BURST_S = 2.0  # a second overflow within this time doubles the replicas in use, to spread a burst
DRAIN_S = 15.0  # a replica is let go after so long without need, one at a time
DRAIN_SHARE = 0.8  # release a replica only if the load fits in this share of the others' capacity
MOST_TIMES_NEEDED = 2  # caps the requested replicas at this multiple, in case the SLO cannot be met


class Gather:
    def __init__(self, replicas: Sequence[Replica], slo: Mapping[LatencyFigure, float | None]) -> None:
        self.slo = {name: limit_s for name, limit_s in slo.items() if limit_s} or DEFAULT_SLO
        self.width = 1  # how many replicas are in use, counted from the first
        self.room = INITIAL_CAPACITY
        self._replicas = replicas
        waits_s = [limit_s for name, limit_s in self.slo.items() if Metric.parse(name).quantity != "tpot"]
        self._ttft_limit_s = min(waits_s, default=DEFAULT_SLO["ttft_p95"])
        self._read_s, self._read_tokens = FIRST_S_PER_TOKEN * FIRST_TOKENS, float(FIRST_TOKENS)
        self._latencies_s: dict[str, list[float]] = {"ttft": [], "tpot": [], "e2e": []}
        self._concurrencies: list[float] = []
        self._judged_s = self._calm_since_s = self._widened_s = -math.inf
        self._floor = math.inf
        self._peak = self._last_peak = 0  # in flight, since the calm began and in the period before

    def open_to(self, ticket: Ticket[Any], usable: list[int], free: list[int], now_s: float) -> list[int]:
        """The replicas that may take it. Where none of those in use has room, more are taken into use at once."""
        self.drain(now_s)
        self._peak = max(self._peak, self._in_flight() + 1)
        fitting = {i for i in free if self._has_room(self._replicas[i], ticket, now_s)}
        needed = next((place for place, i in enumerate(usable, 1) if i in fitting), len(usable))
        if needed > self.width or not fitting:
            if now_s - self._widened_s < BURST_S:
                needed = min(max(needed, 2 * self.width), len(usable))
            self.width, self._calm_since_s, self._widened_s = needed, now_s, now_s
        return [i for i in usable[: self.width] if i in fitting] or free

    def drain(self, now_s: float) -> None:
        while now_s - self._calm_since_s >= DRAIN_S:
            spare = self.width > 1 and self._peak <= DRAIN_SHARE * self.room * (self.width - 1)
            self.width -= spare
            self._last_peak, self._peak = self._peak, self._in_flight()
            self._calm_since_s = self._calm_since_s + DRAIN_S if spare else now_s

    def needed(self, now_s: float, replicas: int, waiting: int) -> int:
        """It is above the number of replicas when they can't hold the load."""
        self.drain(now_s)
        by_load = math.ceil((max(self._peak, self._last_peak) + waiting) / self.room)
        return min(max(min(self.width, replicas), by_load), MOST_TIMES_NEEDED * replicas)

    def first_token(self, ticket: Ticket[Any]) -> None:
        if ticket.streams and ticket.first_s is not None:
            self._read_s = PREFILL_DECAY * self._read_s + ticket.first_s - ticket.sent_s
            self._read_tokens = PREFILL_DECAY * self._read_tokens + ticket.backlog_tokens + ticket.new_tokens + 1

    def finished(self, ticket: Ticket[Any], crowd: int, now_s: float, output_tokens: int) -> None:
        """`crowd` is the requests on its replica, itself included."""
        latencies_s, first_s = self._latencies_s, ticket.first_s if ticket.streams else None
        if first_s is not None:
            latencies_s["ttft"].append(first_s - ticket.sent_s)
        if not ticket.pace_s:  # a paced reply is slow by choice
            latencies_s["e2e"].append(now_s - ticket.sent_s)
        if output_tokens > 1:
            # Of a reply that comes whole, only this upper bound is known.
            tpot_s = (now_s - (ticket.sent_s if first_s is None else first_s)) / (output_tokens - 1)
            latencies_s["tpot"].append(tpot_s if tpot_s > ABOVE_FLOOR * ticket.pace_s else 0.0)
        self._concurrencies.append((ticket.crowd + crowd) / 2)
        count = len(self._concurrencies)
        if count >= VERDICT_REPLIES or (count >= FEWEST_REPLIES and now_s - self._judged_s >= VERDICT_S):
            self._judge(now_s)

    def _in_flight(self) -> int:
        return sum(replica.in_flight for replica in self._replicas)

    def _has_room(self, replica: Replica, ticket: Ticket[Any], now_s: float) -> bool:
        if replica.in_flight + 1 > self.room:
            return False
        if not replica.unread:
            return True  # however long its own prompt takes, no other replica would be quicker
        expected_s = (replica.unread_tokens + ticket.prompt_tokens) * self._read_s / self._read_tokens
        return max(expected_s, now_s - next(iter(replica.unread)).sent_s) <= TTFT_SHARE * self._ttft_limit_s

    def _judge(self, now_s: float) -> None:
        """Latency grows at most in proportion to a replica's requests, so scaling the room by it is safe."""
        slo_share, typical, crowd = (
            self._slo_share(),
            self._slo_share(0.5),
            _percentile(self._concurrencies, CONCURRENCY_PERCENTILE),
        )
        self._floor = min(self._floor, typical)
        aim = min(max(TARGET_SLO_SHARE, ABOVE_FLOOR * self._floor), 1.0)
        if slo_share > aim:
            self.room = max(min(self.room, crowd * aim / slo_share), 1.0)
        elif slo_share:
            self.room = max(self.room, crowd * min(max(aim / slo_share, LEAST_GROWTH), MOST_GROWTH))
        self._judged_s, self._concurrencies = now_s, []
        self._latencies_s = {metric: [] for metric in self._latencies_s}

    def _slo_share(self, share: float | None = None) -> float:
        """The worst latency as a share of its limit: at its own percentile, or at the one given."""
        slo_shares = [0.0]
        for name, limit_s in self.slo.items():
            metric = Metric.parse(name)
            at = share or (1.0 if metric.statistic == "max" else int(metric.statistic[1:]) / 100)
            if values := self._latencies_s[metric.quantity]:
                slo_shares.append(_percentile(values, at) / limit_s)
        return max(slo_shares)


def _percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]
