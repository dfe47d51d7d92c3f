"""The requests of one run and the rules of its window, with no clock and no I/O of their own.

    source = RequestSource(load, start_s=now)
    while not source.done(now):
        send each of source.due(now), and call source.ended(request, now) when one ends
        sleep until source.wake_s, or until a request ends
    what is still in flight is `unfinished`; the window is source.window(now)

Steady traffic runs straight from warm-up into the window. Where a class is counted (`requests`, or a trace that plays
once), warm-up is a few short requests that all end before the window opens, so that the window holds exactly the count.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from perwatt.records.load import DEFAULT_STREAMS, MAX_REQUESTS, Load, RequestClass
from perwatt.workload.arrivals import arrivals, rows_of
from perwatt.workload.lengths import conversations
from perwatt.workload.request import Request
from perwatt.workload.trace import read_trace

OPEN_LOOP_WARMUP_STREAMS = 2
WARMUP_OUTPUT_TOKENS = 32
PAUSE_AFTER_FAILURE_S = 0.05  # Without it, a closed loop would flood a server that refuses at once.


def streams_of(request_class: RequestClass) -> int | None:
    """The number of concurrent streams of a closed loop, or None for an open loop."""
    return request_class.concurrency or (None if request_class.rate or request_class.trace else DEFAULT_STREAMS)


def count_of(load: Load, name: str) -> int | None:
    """How many requests the class sends in the window, or None if it goes on until the window ends."""
    request_class = load.classes[name]
    asked = request_class.requests or load.requests
    if not request_class.trace:
        return asked
    trace, rows = read_trace(request_class.trace), len(rows_of(request_class))
    if request_class.concurrency or request_class.stretch:
        return asked if load.duration_s else min(asked or rows, rows)
    if not asked and load.duration_s and trace.span_s / request_class.speedup >= load.duration_s:
        return None
    return min(asked or rows, rows)


def _open_warmup(load: Load, name: str) -> tuple[Iterator[float], Iterator[list[Request]]]:
    """The times and conversations of an open loop's warm-up."""
    early_s = (load.duration_s or 0) - load.warmup_s
    wraps = load.wraps and early_s >= 0
    drawn = conversations(name, load.classes[name], load.seed, warmup=True, wraps=wraps)
    if not wraps:
        return arrivals(load, name, warmup=True), drawn
    skipped = sum(1 for _ in itertools.takewhile(lambda time: time < early_s, arrivals(load, name)))
    times = (time - early_s for time in itertools.islice(arrivals(load, name), skipped, None))
    return times, itertools.islice(drawn, skipped, None)


@dataclass(slots=True)
class _Phase:
    """One class, in warm-up or in the window."""

    name: str
    measured: bool
    conversations: Iterator[list[Request]]
    times_s: Iterator[float] | None  # None in a closed loop
    left: float


class RequestSource:
    def __init__(self, load: Load, start_s: float = 0.0) -> None:
        self._load = load
        self._counts = {name: count_of(load, name) for name in load.classes}
        self._counted = sum(count or 0 for count in self._counts.values())
        self._counted_ended = 0
        # With a duration, the window stays open after the counted classes end if another class is still sending.
        self._ends_by_count = not load.duration_s or all(self._counts.values())
        self._queue: list[tuple[float, int, _Phase | Request]] = []
        self._order, self._numbers = itertools.count(), itertools.count()
        self._later_turns: dict[int, deque[Request]] = {}
        self._phases: dict[tuple[str, bool], _Phase] = {}
        self._warm_until_s = start_s + load.warmup_s
        self._last_token_s: float | None = None
        self._latest_end_s = start_s
        self._closed_s: float | None = None
        self.in_flight = 0
        self.window_start_s = math.inf  # until it is known
        self.window_end_s = math.inf
        if load.warmup_s:
            self._begin_warmup(start_s)
        if not load.warmup_s or not self._counted:
            self._open_window(self._warm_until_s)

    @property
    def wake_s(self) -> float:
        """When the next request is due or the window ends. Infinite while only an ending request can change things."""
        return min(self._queue[0][0] if self._queue else math.inf, self.window_end_s)

    def due(self, now_s: float, most: float = math.inf) -> list[Request]:
        """Hand out the requests whose time has come."""
        due: list[Request] = []
        while self._queue and self._queue[0][0] <= now_s and self._queue[0][0] < self.window_end_s and len(due) < most:
            at_s, _, item = heapq.heappop(self._queue)
            if request := self._begin_conversation(item) if isinstance(item, _Phase) else item:
                request.scheduled_s, request.measured = at_s, at_s >= self.window_start_s
                due.append(request)
        self.in_flight += len(due)
        return due

    def ended(self, request: Request, now_s: float, *, ok: bool = True, last_token_s: float | None = None) -> None:
        self.in_flight -= 1
        name = request.class_name
        next_s = now_s if ok else now_s + PAUSE_AFTER_FAILURE_S
        if later := self._later_turns.get(request.conversation):
            self._push(next_s + self._load.classes[name].think_time_s, later.popleft())
            if not later:
                del self._later_turns[request.conversation]
        elif request.closed_loop and (next_s < self._warm_until_s or self.window_start_s < math.inf):
            self._push(next_s, self._phases[name, next_s >= self.window_start_s])
        self._latest_end_s = now_s = max(now_s, self._latest_end_s)  # several processes report out of order
        if self.window_start_s == math.inf and not self.in_flight and not self._queue:
            self._open_window(now_s)
        if request.measured and self._counts[name]:
            self._count_ended(now_s, (last_token_s or now_s) if ok else None)

    def done(self, now_s: float) -> bool:
        return self._closed_s is not None or now_s >= self.window_end_s

    def window(self, now_s: float) -> tuple[float, float]:
        """The window's start and end, for a run that stops now."""
        return min(self.window_start_s, now_s), min(self.window_end_s, now_s)

    def elapsed_s(self, now_s: float) -> float:
        """Since the window opened. Negative all through warm-up, however long that takes to drain."""
        known = self.window_start_s < math.inf
        return now_s - self.window_start_s if known else min(now_s - self._warm_until_s, -0.001)

    def share_done(self, now_s: float) -> float:
        by_time = (now_s - self.window_start_s) / self._load.duration_s if self._load.duration_s else 0.0
        by_count = self._counted_ended / self._counted if self._counted and self._ends_by_count else 0.0
        return min(max(by_time, by_count, 0.0), 1.0)

    def _begin_warmup(self, start_s: float) -> None:
        for name, request_class in self._load.classes.items():
            streams, times_s = streams_of(request_class), None
            drawn = conversations(name, request_class, self._load.seed, warmup=True)
            if self._counted:
                streams = min(streams or OPEN_LOOP_WARMUP_STREAMS, self._counts[name] or MAX_REQUESTS)
            elif not streams:
                times, drawn = _open_warmup(self._load, name)
                times_s = itertools.takewhile(lambda time: time < self._warm_until_s, (start_s + at for at in times))
            self._add_phase(_Phase(name, False, drawn, times_s, math.inf), start_s, streams)

    def _open_window(self, start_s: float) -> None:
        load = self._load
        self.window_start_s, self.window_end_s = start_s, start_s + (load.duration_s or math.inf)
        firsts = [
            0.0 if streams_of(request_class) else next(arrivals(load, name), math.inf)
            for name, request_class in load.classes.items()
        ]
        lead_s = min(firsts) if self._counted else 0.0  # a counted window opens with the first send
        for name, request_class in load.classes.items():
            streams = streams_of(request_class)
            times_s = None if streams else (start_s + (time - lead_s) for time in arrivals(load, name))
            phase = _Phase(
                name, True, conversations(name, request_class, load.seed), times_s, self._counts[name] or math.inf
            )
            # Steady streams carry on from warm-up.
            self._add_phase(phase, start_s, streams if self._counted or not load.warmup_s else 0)

    def _add_phase(self, phase: _Phase, start_s: float, streams: int | None) -> None:
        self._phases[phase.name, phase.measured] = phase
        self._push_arrival(phase)
        for _ in range(streams or 0):
            self._push(start_s, phase)

    def _begin_conversation(self, phase: _Phase) -> Request | None:
        if not phase.left:
            return None
        turns = next(phase.conversations)
        if self._counted and not phase.measured:
            del turns[1:]
            turns[0].output_tokens = min(turns[0].output_tokens, WARMUP_OUTPUT_TOKENS)
        del turns[int(min(phase.left, len(turns))) :]
        phase.left -= len(turns)
        number = next(self._numbers)
        for request in turns:
            request.conversation, request.turns, request.closed_loop = number, len(turns), phase.times_s is None
        if len(turns) > 1:
            self._later_turns[number] = deque(turns[1:])
        self._push_arrival(phase)
        return turns[0]

    def _count_ended(self, now_s: float, last_token_s: float | None) -> None:
        self._counted_ended += 1
        if last_token_s is not None:
            self._last_token_s = max(last_token_s, self._last_token_s or last_token_s)
        if self._counted_ended == self._counted and self._ends_by_count:
            # An uncounted class has been making tokens right up to now.
            self._closed_s = (self._last_token_s if all(self._counts.values()) else None) or now_s
            self.window_end_s = min(self.window_end_s, self._closed_s)

    def _push_arrival(self, phase: _Phase) -> None:
        if phase.times_s and phase.left and (at_s := next(phase.times_s, None)) is not None:
            self._push(at_s, phase)

    def _push(self, at_s: float, item: _Phase | Request) -> None:
        heapq.heappush(self._queue, (at_s, next(self._order), item))
