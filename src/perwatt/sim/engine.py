"""An engine core in time, and the GPUs that it runs on."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from perwatt.pace.rule import Stream
from perwatt.records.engine import EngineSample
from perwatt.records.gpu import GpuSample
from perwatt.sim.draft_group import DraftGroup
from perwatt.sim.draft_pacing import DraftPacing
from perwatt.sim.frontend import Frontend
from perwatt.sim.pacing import EvenPacing, Pacing
from perwatt.sim.scheduler import Scheduler
from perwatt.sim.sequence import Sequence
from perwatt.sim.step import Cost, StepModel

ROUNDING_S = 1e-9  # times that differ by less are the same instant
GAP_SIZES = 200  # histogram buckets per factor of e, so each is half a percent wide
PARKS_AFTER_S = 2.0
SHORTEST_MEAN_S = 1e-6  # a mean over less would be all rounding error


class Parking(NamedTuple):
    """The state that a GPU drops to after PARKS_AFTER_S with no work, under CUDA_DISABLE_PERF_BOOST."""

    watts: float
    clock_mhz: float
    wake_s: float


class Engine:
    """It runs a stretch of like steps as one event, and cuts the stretch short when a request arrives.

    In a paced stretch a rest follows each step. `cost` and `_step_s` are then of a step and its rest together. Under
    speculation the rests differ, and those two hold the mean.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        model: StepModel,
        frontend: Frontend,
        device: "Device",
        *,
        overlap: bool,
        can_pace: bool = True,
    ) -> None:
        self.scheduler, self.frontend = scheduler, frontend
        self._model, self._device, self._overlap, self._can_pace = model, device, overlap, can_pace
        self._pacing: Pacing | None = None  # until a request has a pace
        self._inbox: list[tuple[float, int, Sequence]] = []
        self.wake_s = math.inf
        self.load = 0  # requests that it has and has not finished
        self.cost: Cost | None = None  # None while idle or at rest
        self.late_s = 0.0  # how long the last step's tokens wait while the host launches the next step
        self.gaps: defaultdict[tuple[str, int], int] = defaultdict(int)  # between tokens, by class and size
        self._steps = 0  # left in this stretch
        self._began_s = 0.0  # when the stretch would have begun at the current speed
        self._step_s = math.inf
        self._rest_share = 0.0  # of `_step_s`
        self._starts: list[float] | None = None  # where rests differ: each step's start, in `_step_s` from `_began_s`
        # Async scheduling forms a step while the one before it runs, so an arrival in this last share of one misses it.
        self._lead_share = 0.0
        self._rest_until_s = math.inf
        self._stepped_s = -math.inf  # when the last step ended
        self._tokens_per_s = 0.0
        device.engines.append(self)

    @property
    def stepping_share(self) -> float:
        return 1 - self._rest_share

    def receive(self, sequence: Sequence, at_s: float) -> None:
        """`at_s` may lie ahead."""
        self.load += 1
        if sequence.period_s:
            self._start_pacing()
        heapq.heappush(self._inbox, (self._device.ready_s(at_s), sequence.number, sequence))
        if self._inbox[0][2] is sequence:
            self._set_wake()

    def steer(self, now_s: float, model: StepModel, period_of: Callable[[Sequence], float]) -> None:
        """From the next step on, run at this model's clock, and give each request the pace that it should have now."""
        self.catch_up(now_s)
        self._model, scheduler, is_paced = model, self.scheduler, False
        for sequence in (*scheduler.running, *(entry[2] for entry in (*scheduler.waiting, *self._inbox))):
            is_paced |= bool(period_s := period_of(sequence))
            if sequence.period_s != period_s:
                sequence.period_s = period_s
                if made := scheduler.produced(sequence):
                    stream = sequence.stream = sequence.stream or Stream(0.0, self._stepped_s)
                    in_group = scheduler.group.steps - sequence.group_start if sequence.group_entry else 0
                    steps = sequence.decode_steps + in_group if isinstance(scheduler.group, DraftGroup) else made - 1
                    stream.advance(made, self._stepped_s, steps - stream.steps)
                    stream.change_pace(period_s, now_s)
        if not is_paced:
            self._pacing = None
        elif pacing := self._start_pacing():
            pacing.start_over(self._stepped_s)
        if self.cost:
            self._steps = 1
        elif self._rest_until_s < math.inf:
            self._rest_until_s = now_s
        self._device.set_idle(now_s, model.idle_w, model.idle_clock_mhz)
        self._set_wake()

    def _start_pacing(self) -> Pacing | None:
        if self._can_pace and not self._pacing:
            scheduler, group = self.scheduler, self.scheduler.group
            self._pacing = DraftPacing(scheduler, group) if isinstance(group, DraftGroup) else EvenPacing(scheduler)
        return self._pacing

    def wake(self, now_s: float) -> tuple[list[Sequence], list[Sequence]]:
        """End the stretch and begin the next. Returns the sequences that made their first and their last token."""
        scheduler, lead_s = self.scheduler, 0.0
        started: list[Sequence] = []
        ended: list[Sequence] = []
        if self.cost:
            started, ended = self._carry_out(self._steps)
            self.load -= len(ended)
            if self._rest_share:  # the meter spread the last step over a rest that is not over
                self._device.add_work(self.cost, (self._began_s - now_s) * self.cost.seconds / self._step_s)
            elif scheduler.running or scheduler.waiting:
                lead_s = self._lead_share * self._step_s
        while self._inbox and self._inbox[0][0] <= now_s - lead_s + ROUNDING_S:
            scheduler.add(heapq.heappop(self._inbox)[2])
        self._steps, self._began_s, self._rest_until_s = scheduler.plan(), now_s, math.inf
        self.cost = self._time_stretch(now_s, lead_s) if self._steps else None
        self.late_s = max(0.0, self.cost.host_s - lead_s) if self.cost and self._overlap else 0.0
        self._device.update(now_s)
        return started, ended

    def _carry_out(self, steps: int) -> tuple[list[Sequence], list[Sequence]]:
        starts, seconds, stepping_s = self._starts, steps * self._step_s, (1 - self._rest_share) * self._step_s
        if self.scheduler.decodes:
            # The first gap would come out too short where a neighbour changed the speed.
            self._count_gaps(max(0.0, self._began_s - self._stepped_s) + stepping_s, 1)
            if starts:
                for step in range(1, steps):
                    self._count_gaps((starts[step] - starts[step - 1]) * self._step_s, 1)
            elif steps > 1:
                self._count_gaps(self._step_s, steps - 1)
        self._stepped_s = self._began_s + (starts[steps - 1] if starts else steps - 1) * self._step_s + stepping_s
        self._steps -= steps
        if starts and self.cost:  # The meter took these steps to be evenly spread.
            self._device.add_work(self.cost, (steps - starts[steps]) * self.cost.seconds)
            seconds, self._starts = starts[steps] * self._step_s, [start - starts[steps] for start in starts[steps:]]
        self._began_s += seconds
        started, ended = self.scheduler.advance(steps)
        if self._pacing:
            self._pacing.stepped(started, ended, steps, seconds, self._stepped_s)
        return started, ended

    def _count_gaps(self, gap_s: float, steps: int) -> None:
        size = round(math.log(gap_s) * GAP_SIZES)
        for name, streams in self.scheduler.decodes_by_class.items():
            self.gaps[name, size] += steps * streams

    def _time_stretch(self, now_s: float, lead_s: float) -> Cost | None:
        """None where the engine rests first."""
        if self._inbox and self._steps > 1 and not self._pacing:
            self._steps = min(self._steps, self._steps_until(self._inbox[0][0]))
        work, self._rest_share, self._starts = self.scheduler.work(self._steps), 0.0, None
        model = self._model.with_drafts(self.scheduler.drafts)
        # What came before a stretch changes its first step only, which is lost among many.
        rest_s, lead_s = (now_s - self._stepped_s, lead_s) if self._steps == 1 else (0.0, 0.0)
        cost = model.cost(*work, rest_s, lead_s)
        if self._pacing and self._pacing.may_rest(now_s):
            if (rest_s := self._pacing.rest_s(now_s, cost.seconds)) > ROUNDING_S:
                self._rest_until_s = now_s + rest_s
                return None
            every_s, self._steps, starts = self._pacing.cadence(now_s, cost.seconds, self._steps)
            if every_s > cost.seconds + ROUNDING_S:
                self._starts = starts
                return self._with_rests(model.cost(*work, every_s - cost.seconds) if cost.capped else cost, every_s)
        if self._overlap:
            self._lead_share = min(1.0, max(0.0, lead_s + self._steps * (cost.seconds - cost.host_s)) / cost.seconds)
        return cost

    def _with_rests(self, cost: Cost, every_s: float) -> Cost:
        duty, idle_w = cost.seconds / every_s, self._model.idle_w
        self._rest_share, self._lead_share = 1 - duty, 0.0
        watts = idle_w + duty * (cost.watts - idle_w)
        clock_mhz = self._model.idle_clock_mhz + duty * (cost.clock_mhz - self._model.idle_clock_mhz)
        return Cost(every_s, watts, clock_mhz, duty * cost.busy, cost.capped, cost.host_s)

    def set_speed(self, now_s: float, speed: float) -> None:
        """`speed` is below 1 where engines take turns on a GPU."""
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
        if self.cost:
            elapsed = (now_s - self._began_s) / self._step_s
            done = min(self._steps - 1, bisect_right(self._starts, elapsed) - 1 if self._starts else int(elapsed))
            if done > 0:
                self._carry_out(done)

    def sample(self, now_s: float, pace_s: float | None) -> EngineSample:
        scheduler, pool = self.scheduler, self.scheduler.pool
        speculates = isinstance(scheduler.group, DraftGroup)
        return EngineSample(
            t_s=now_s,
            pace_s=pace_s,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - pool.free / pool.total,
            prompt_tokens=scheduler.prompt_tokens,
            output_tokens=scheduler.output_tokens,
            finished=scheduler.finished,
            preemptions=scheduler.preemptions,
            cache_queries=pool.queries,
            cache_hits=pool.hits,
            draft_tokens=scheduler.draft_tokens if speculates else None,
            accepted_tokens=scheduler.accepted_tokens if speculates else None,
            frontend_cpu_s=self.frontend.cpu_s(now_s),
        )

    def _steps_until(self, arrival_s: float) -> int:
        ahead = (arrival_s - self._began_s) / self._step_s
        return max(1, bisect_left(self._starts, ahead) if self._starts else math.ceil(ahead + self._lead_share))

    def _set_wake(self) -> None:
        arrival_s = self._inbox[0][0] if self._inbox else math.inf
        if not self.cost:
            self.wake_s = min(arrival_s, self._rest_until_s)
            return
        if self._inbox and self._steps > 1:
            self._steps = min(self._steps, self._steps_until(arrival_s))
        steps = self._starts[self._steps - 1] + 1 if self._starts else self._steps
        self.wake_s = self._began_s + (steps - self._rest_share) * self._step_s


class Device:
    """The GPUs of one tensor-parallel group, which all do alike. Engines that share them take turns."""

    def __init__(self, idle_w: float, idle_clock_mhz: float, parking: Parking | None = None) -> None:
        self._parking, self._parks_s, self._awake_s = parking, PARKS_AFTER_S, 0.0
        self.engines: list[Engine] = []
        self.joules = 0.0  # of one GPU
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
        if self._parking and (demand or self._parks_s == math.inf):
            self._parks_s = math.inf if demand else now_s + PARKS_AFTER_S
        speed = 1 / demand if demand > 1 else 1.0
        self._watts, self._mhz, self._busy, self._capped = self._idle_w, self._idle_mhz, demand * speed, 0.0
        for engine in self.engines:
            if cost := engine.cost:
                self._watts += speed * (cost.watts - self._idle_w)
                self._mhz += (cost.clock_mhz - self._idle_mhz) * cost.busy / demand
                self._capped += engine.stepping_share * cost.busy / demand if cost.capped else 0.0
            engine.set_speed(now_s, speed)

    def ready_s(self, at_s: float) -> float:
        """When work that arrives then can begin."""
        if self._parking and at_s > self._parks_s:
            self._meter(at_s)
            self._parks_s, self._awake_s = math.inf, at_s + self._parking.wake_s
        return max(at_s, self._awake_s)

    def set_idle(self, now_s: float, idle_w: float, idle_clock_mhz: float) -> None:
        """The clock has changed."""
        self._idle_w, self._idle_mhz = idle_w, idle_clock_mhz
        self.update(now_s)

    def joules_at(self, now_s: float) -> float:
        self._meter(now_s)
        return self.joules

    def add_work(self, cost: Cost, seconds: float) -> None:
        """Add the energy above idle that this much time at this cost takes."""
        self.joules += (cost.watts - self._idle_w) * seconds
        self._cycles += (cost.clock_mhz - self._idle_mhz) * seconds
        self._busy_s += cost.busy * seconds

    def sample(self, now_s: float, memory_used_bytes: int | None) -> GpuSample:
        """Power, clock and utilisation are means since the last sample."""
        self._meter(now_s)
        # The meter can run ahead of uneven steps and be set back, which a real counter never is.
        joules = max(self.joules, self._sampled[1])
        totals = (now_s, joules, self._cycles, self._busy_s, self._capped_s)
        span_s, *growth = (total - before for total, before in zip(totals, self._sampled, strict=True))
        now = [self._watts, self._mhz, self._busy, self._capped]
        watts, mhz, busy, capped = [grown / span_s for grown in growth] if span_s > SHORTEST_MEAN_S else now
        self._sampled = totals
        return GpuSample(
            t_s=now_s,
            power_w=watts,
            energy_j=joules,
            sm_clock_mhz=round(mhz),
            utilization_pct=round(100 * min(busy, 1.0), 1),
            memory_used_bytes=memory_used_bytes,
            events=("sw_power_cap",) if capped > 0.5 else () if busy else ("idle",),
            event_totals_s={"sw_power_cap": self._capped_s},
        )

    def _meter(self, now_s: float) -> None:
        elapsed_s, self._at_s = now_s - self._at_s, now_s
        if self._parking and (parked_s := min(elapsed_s, now_s - self._parks_s)) > 0:
            self.joules -= max(0.0, self._idle_w - self._parking.watts) * parked_s
            self._cycles -= (self._idle_mhz - self._parking.clock_mhz) * parked_s
        self.joules += self._watts * elapsed_s
        self._cycles += self._mhz * elapsed_s
        self._busy_s += self._busy * elapsed_s
        self._capped_s += self._capped * elapsed_s
