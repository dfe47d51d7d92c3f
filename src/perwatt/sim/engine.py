"""An engine core in time, and the cards that it runs on."""

import heapq
import math

from perwatt.records.engine import EngineSample
from perwatt.records.gpu import GpuSample
from perwatt.sim.frontend import Frontend
from perwatt.sim.scheduler import Scheduler
from perwatt.sim.sequence import Sequence
from perwatt.sim.step import Cost, StepModel

ROUNDING_S = 1e-9  # times that differ by less are the same instant
SHORTEST_MEAN_S = 1e-6  # a mean over less would be all rounding error


class Engine:
    """It runs a stretch of like steps as one event, and cuts the stretch short when a request arrives."""

    def __init__(
        self, scheduler: Scheduler, model: StepModel, frontend: Frontend, device: "Device", *, overlap: bool
    ) -> None:
        self.scheduler, self.frontend = scheduler, frontend
        self._model, self._device = model, device
        # Async scheduling forms a step while the one before it runs, so an arrival misses one more.
        self._steps_missed = 1 if overlap else 0
        self._inbox: list[tuple[float, int, Sequence]] = []
        self.wake_s = math.inf
        self.load = 0  # requests that it has and has not finished
        self.cost: Cost | None = None  # None while idle
        self._steps = 0  # left in this stretch
        self._began_s = 0.0  # when the first of them began, had it always gone at this speed
        self._step_s = math.inf
        self._idle_since_s = -math.inf
        self._tokens_per_s = 0.0
        device.engines.append(self)

    def receive(self, sequence: Sequence, at_s: float) -> None:
        """`at_s` may lie ahead."""
        self.load += 1
        heapq.heappush(self._inbox, (at_s, sequence.number, sequence))
        if self._inbox[0][2] is sequence:
            self._set_wake()

    def wake(self, now_s: float) -> tuple[list[Sequence], list[Sequence]]:
        """End the stretch and begin the next. Returns the sequences that made their first and their last token."""
        scheduler, seen_s = self.scheduler, now_s
        started: list[Sequence] = []
        ended: list[Sequence] = []
        if self.cost:
            started, ended = scheduler.advance(self._steps)
            self.load -= len(ended)
            self._idle_since_s = now_s
            if scheduler.running or scheduler.waiting:
                seen_s -= self._steps_missed * self._step_s
        while self._inbox and self._inbox[0][0] <= seen_s + ROUNDING_S:
            scheduler.add(heapq.heappop(self._inbox)[2])
        self._steps, self._began_s, self.cost = scheduler.plan(), now_s, None
        if self._steps:
            if self._inbox and self._steps > 1:
                self._steps = min(self._steps, self._steps_until(self._inbox[0][0]))
            rest_s = now_s - self._idle_since_s if self._steps == 1 else 0.0
            self.cost = self._model.cost(*scheduler.work(self._steps), rest_s)
        self._device.update(now_s)
        return started, ended

    def set_speed(self, now_s: float, speed: float) -> None:
        """`speed` is below 1 where engines take turns on a card."""
        tokens_per_s = 0.0
        if self.cost:
            step_s = self.cost.seconds / speed
            self._began_s = now_s - (now_s - self._began_s) * step_s / self._step_s
            self._step_s, tokens_per_s = step_s, self.scheduler.decodes / step_s
        self.frontend.stream(now_s, tokens_per_s - self._tokens_per_s)
        self._tokens_per_s = tokens_per_s
        self._set_wake()

    def catch_up(self, now_s: float) -> None:
        """Carry out the stretch's steps that are over, so that its counts can be read. None of them ends a request."""
        if self.cost and (done := min(self._steps - 1, int((now_s - self._began_s) / self._step_s))) > 0:
            self.scheduler.advance(done)
            self._steps -= done
            self._began_s += done * self._step_s

    def sample(self, now_s: float) -> EngineSample:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return EngineSample(
            t_s=now_s,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - pool.free / pool.total,
            prompt_tokens=scheduler.prompt_tokens,
            output_tokens=scheduler.output_tokens,
            finished=scheduler.finished,
            preemptions=scheduler.preemptions,
            cache_queries=pool.queries,
            cache_hits=pool.hits,
            draft_tokens=scheduler.draft_tokens or None,
            accepted_tokens=scheduler.accepted_tokens if scheduler.draft_tokens else None,
            frontend_cpu_s=self.frontend.cpu_s(now_s),
        )

    def _steps_until(self, arrival_s: float) -> int:
        return max(1, math.ceil((arrival_s - self._began_s) / self._step_s) + self._steps_missed)

    def _set_wake(self) -> None:
        arrival_s = self._inbox[0][0] if self._inbox else math.inf
        if not self.cost:
            self.wake_s = arrival_s
            return
        if self._inbox and self._steps > 1:
            self._steps = min(self._steps, self._steps_until(arrival_s))
        self.wake_s = self._began_s + self._steps * self._step_s


class Device:
    """The cards of one tensor-parallel group, which all do alike. Engines that share them take turns."""

    def __init__(self, idle_w: float, idle_clock_mhz: float) -> None:
        self.engines: list[Engine] = []
        self.joules = 0.0  # of one card
        self._idle_w, self._idle_mhz = idle_w, idle_clock_mhz
        self._at_s = 0.0
        self._watts, self._mhz, self._busy, self._capped = idle_w, idle_clock_mhz, 0.0, 0.0
        self._cycles = self._busy_s = self._capped_s = 0.0
        self._sampled = (0.0, 0.0, 0.0, 0.0, 0.0)

    def update(self, now_s: float) -> None:
        """Call it when an engine's cost has changed."""
        self._meter(now_s)
        demand = 0.0
        for engine in self.engines:
            demand += engine.cost.busy if engine.cost else 0.0
        speed = 1 / demand if demand > 1 else 1.0
        self._watts, self._mhz, self._busy, self._capped = self._idle_w, self._idle_mhz, demand * speed, 0.0
        for engine in self.engines:
            if cost := engine.cost:
                self._watts += speed * (cost.watts - self._idle_w)
                self._mhz += (cost.clock_mhz - self._idle_mhz) * cost.busy / demand
                self._capped += cost.busy / demand if cost.capped else 0.0
            engine.set_speed(now_s, speed)

    def sample(self, now_s: float, memory_used_bytes: int | None) -> GpuSample:
        """Power, clock and utilisation are means since the last sample."""
        self._meter(now_s)
        totals = (now_s, self.joules, self._cycles, self._busy_s, self._capped_s)
        span_s, *growth = (total - before for total, before in zip(totals, self._sampled, strict=True))
        now = [self._watts, self._mhz, self._busy, self._capped]
        watts, mhz, busy, capped = [grown / span_s for grown in growth] if span_s > SHORTEST_MEAN_S else now
        self._sampled = totals
        return GpuSample(
            t_s=now_s,
            power_w=watts,
            energy_j=self.joules,
            sm_clock_mhz=round(mhz),
            utilization_pct=round(100 * busy, 1),
            memory_used_bytes=memory_used_bytes,
            events=("sw_power_cap",) if capped > 0.5 else () if busy else ("idle",),
            event_totals_s={"sw_power_cap": self._capped_s},
        )

    def _meter(self, now_s: float) -> None:
        elapsed_s, self._at_s = now_s - self._at_s, now_s
        self.joules += self._watts * elapsed_s
        self._cycles += self._mhz * elapsed_s
        self._busy_s += self._busy * elapsed_s
        self._capped_s += self._capped * elapsed_s
