"""The pacing rule of `pace/`, applied to a simulated engine's sequences."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from perwatt.pace.rule import Capacity, Pacer, Stream, rest_s
from perwatt.pace.stretch import cadence
from perwatt.sim.scheduler import Scheduler
from perwatt.sim.sequence import BLOCK_TOKENS, Sequence


class Cadence(NamedTuple):
    """A stretch of paced steps."""

    every_s: float  # from one step's start to the next one's, on average
    steps: int
    starts: list[float] | None = None  # where they are uneven: each start, and then the stretch's end, in `every_s`


class Pacing(ABC):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pacer = Pacer(Capacity(scheduler.slots, scheduler.pool.total * BLOCK_TOKENS, scheduler.admission_limit))

    def stepped(self, started: list[Sequence], ended: list[Sequence], steps: int, seconds: float, now_s: float) -> None:
        """The scheduler has carried out so many steps, which took so long."""
        if self._scheduler.chunks:
            self._pacer.ran_prompts(seconds, now_s)
        for sequence in ended:
            self._pacer.finished(sequence.output_tokens)
        self._track(started, steps, now_s)

    def may_rest(self, now_s: float) -> bool:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len(scheduler.running)
        unserved = len(scheduler.waiting) + running - scheduler.decodes
        if unserved or not running:
            return False
        return self._pacer.guard(now_s, running=running, kv_usage=1 - pool.free / pool.total) is None

    @abstractmethod
    def rest_s(self, now_s: float, step_s: float) -> float:
        """How long to rest before the next step."""

    @abstractmethod
    def cadence(self, now_s: float, step_s: float, most: int) -> Cadence:
        """Of the step that starts now and those after it, `most` in all. Call `rest_s` first."""

    @abstractmethod
    def start_over(self, stepped_s: float) -> None:
        """The sequences' paces have changed. The last step ended at `stepped_s`."""

    @abstractmethod
    def _track(self, started: list[Sequence], steps: int, now_s: float) -> None: ...


class EvenPacing(Pacing):
    """For a token a step. It tracks only the sequences that could be due next, so a large batch costs little more."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._followed: list[tuple[Sequence, Stream]] = []
        self._preemptions = -1  # when `_followed` was last made afresh
        self._preempted = False

    def rest_s(self, now_s: float, step_s: float) -> float:
        return rest_s(now_s, [stream.due_s for _, stream in self._followed], step_s)

    def cadence(self, now_s: float, step_s: float, most: int) -> Cadence:
        every_s, steps = cadence(now_s, [stream for _, stream in self._followed], step_s)
        return Cadence(every_s, int(min(most, steps)))

    def start_over(self, stepped_s: float) -> None:
        self._preemptions = -1
        self._track([], 0, stepped_s)

    def _track(self, started: list[Sequence], steps: int, now_s: float) -> None:
        scheduler = self._scheduler
        if self._preemptions != scheduler.preemptions or self._preempted:
            # A preempted sequence may have represented others, and restarts without a first token.
            self._preemptions, self._followed = scheduler.preemptions, []
            started = [sequence for sequence in scheduler.running if sequence.group_entry]
            self._preempted = bool(scheduler.waiting) or len(started) < len(scheduler.running)
        self._followed = [pair for pair in self._followed if pair[0].group_entry]
        for sequence, stream in self._followed:
            stream.advance(scheduler.produced(sequence), now_s, steps)
        for sequence in started:
            if sequence.group_entry:
                sequence.stream = sequence.stream or Stream(sequence.period_s, now_s)
                made = scheduler.produced(sequence)
                sequence.stream.advance(made, now_s, made - sequence.stream.made)
                self._follow((sequence, sequence.stream))

    def _follow(self, new: tuple[Sequence, Stream]) -> None:
        if not any(self._stands_for(old, new) for old in self._followed):
            self._followed = [*(old for old in self._followed if not self._stands_for(new, old)), new]

    def _stands_for(self, one: tuple[Sequence, Stream], other: tuple[Sequence, Stream]) -> bool:
        """Sequences that advance equally keep their order, so track only one that is due first and ends last."""
        (a, a_stream), (b, b_stream) = one, other
        return (
            a_stream.scheduled_s <= b_stream.scheduled_s
            and a.output_tokens - a_stream.made >= b.output_tokens - b_stream.made
            and a.period_s == b.period_s
        )
