"""A run in virtual time whose pace and clock are set while it goes on. It keeps nothing of the requests that ended."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from perwatt.pace.latency import LatencyCounts
from perwatt.records.failure import Failure
from perwatt.records.load import Load
from perwatt.records.run import RequestRecord
from perwatt.router.config import RouterConfig
from perwatt.sim.engine import Engine
from perwatt.sim.run import Simulation
from perwatt.sim.sequence import Sequence
from perwatt.sim.startup import ClusterConfig
from perwatt.sim.step import StepModel
from perwatt.sim.traffic import Call


class Served(NamedTuple):
    """One replica now. The tokens are totals, and `latency` is of the time since the last call."""

    latency: LatencyCounts
    prompt_tokens: int
    output_tokens: int
    running: int
    waiting: int


class SteeredRun(Simulation):
    def __init__(self, config: ClusterConfig, load: Load, router: RouterConfig | None) -> None:
        super().__init__(config, load, router)
        self.replicas, self.can_pace = len(config.places), config.can_pace
        self.now_s, self.failed = 0.0, 0
        self.ended: Callable[[RequestRecord], None] | None = None  # called for each request
        self._models: dict[int | None, StepModel] = {}  # by clock
        self._replica_of = {engine: place for place, ranks in enumerate(self._cluster.replicas) for engine in ranks}
        self._latency = [LatencyCounts() for _ in range(self.replicas)]
        self._paces_s = [self._server_pace_s or 0.0] * self.replicas

    @property
    def done(self) -> bool:
        return self._source.done(self.now_s)

    @property
    def joules(self) -> float:
        return self._cluster.joules_at(self.now_s)

    def has_work(self, replica: int) -> bool:
        return any(engine.load for engine in self._cluster.replicas[replica])

    def run_until(self, end_s: float) -> None:
        source, router, deliveries = self._source, self._router, self._deliveries
        while (now_s := self.now_s) < end_s:
            if source.wake_s <= now_s:
                self._send(now_s)
                self._records.clear()
            if router:
                self._route(router, now_s)
            wake_s = source.wake_s if source.wake_s > now_s else math.inf  # The traffic may be over.
            until_s = min(end_s, wake_s, (router and router.due_s) or math.inf)
            for replica in list(self._unread):
                for call in self._unread[replica]:
                    call.sequence.period_s = self._period_s(replica, call.sequence)
                until_s = min(until_s, self._read_in(replica, now_s))
            self.now_s = now_s = self._run_engines(now_s, until_s)
            while deliveries and deliveries[0][0] <= now_s:
                for call in heapq.heappop(deliveries)[2]:
                    self._end(call, now_s)

    def served(self, replica: int) -> Served:
        latency, self._latency[replica] = self._latency[replica], LatencyCounts()
        prompt_tokens = output_tokens = running = waiting = 0
        for engine in self._cluster.replicas[replica]:
            engine.catch_up(self.now_s)
            engine.gaps.clear()
            scheduler = engine.scheduler
            prompt_tokens += scheduler.prompt_tokens
            output_tokens += scheduler.output_tokens
            running += len(scheduler.running)
            waiting += len(scheduler.waiting)
        return Served(latency, prompt_tokens, output_tokens, running, waiting)

    def steer(self, replica: int, pace_s: float | None, clock_mhz: int | None) -> None:
        """None is the server's own pace, or the clock that the run began with."""
        if clock_mhz not in self._models:
            self._models[clock_mhz] = StepModel(replace(self._step, clock_mhz=clock_mhz or self._step.clock_mhz))
        self._paces_s[replica] = (self._server_pace_s or 0.0) if pace_s is None else pace_s
        for engine in self._cluster.replicas[replica]:
            engine.steer(self.now_s, self._models[clock_mhz], partial(self._period_s, replica))

    def _period_s(self, replica: int, sequence: Sequence) -> float:
        return self._sender.period_under(sequence.owner.request, self._paces_s[replica])

    def _first_token(self, engine: Engine, record: RequestRecord, seen_s: float) -> None:
        self._latency[self._replica_of[engine]].first_token(seen_s - record.scheduled_s)

    def _end(self, call: Call, now_s: float, failure: Failure | None = None) -> None:
        super()._end(call, now_s, failure)
        record = call.record
        if call.engine and record.first_token_s is not None and record.last_token_s is not None:
            self._latency[self._replica_of[call.engine]].last_token(
                record.first_token_s - record.scheduled_s,
                record.last_token_s - record.first_token_s,
                call.sequence.produced,
            )
        self.failed += failure is not None
        if self.ended:
            self.ended(record)
