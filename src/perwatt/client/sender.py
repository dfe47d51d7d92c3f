"""Sends the requests that it is handed, and reports each one's outcome. It decides nothing about when."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic, thread_time

from msgspec import Struct

from perwatt.client.compose import Composer, Plan
from perwatt.client.connections import Connections, Stream
from perwatt.client.outcome import Outcome, outcome_of
from perwatt.client.reply import Reply, Window
from perwatt.pace.rule import SLOWEST_S
from perwatt.records.units import format_seconds
from perwatt.workload.request import Request

TICK_S = 0.1
RUNAWAY_TIMES, RUNAWAY_TOKENS = 16, 50_000  # past the limit: a server that ignores it may never stop


class Glance(Struct, kw_only=True):
    """The streams in flight."""

    first_token_s: dict[int, float] = {}  # by conversation
    window_tokens: int = 0
    window_chunks: int = 0  # of the streams that have no running total of tokens
    last_token_s: float | None = None


class Remains(Struct, kw_only=True):
    unfinished: list[Outcome]
    cpu_share: float | None  # of one core, since the window opened
    lag_s: float | None  # how late the event loop was, at the 95th percentile


class Sender:
    def __init__(self, plan: Plan, report: Callable[[Outcome], None]) -> None:
        self._plan, self._report = plan, report
        self._composer = Composer(plan)
        self._connections = Connections(plan.server.address, plan.origin)
        self._window, self._redactor = Window(), plan.server.redactor
        self._open: dict[int, tuple[Request, Stream, float]] = {}
        self._lags_s: list[float] = []
        self._cpu_from = (monotonic(), thread_time())
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick, monotonic() + TICK_S)

    def set_window(self, start_s: float, end_s: float) -> None:
        self._window.start_s, self._window.end_s = start_s, end_s

    def send(self, request: Request) -> None:
        data = self._composer.compose(request)
        sent_s = monotonic() - self._plan.origin
        if request.closed_loop:  # it has no schedule to fall behind
            request.scheduled_s = max(request.scheduled_s, sent_s)
        stream = Stream(
            self._connections, data, Reply(self._window, self._redactor), partial(self._ended, request.conversation)
        )
        self._open[request.conversation] = request, stream, sent_s

    def glance(self) -> Glance:
        replies = {number: stream.reply for number, (_, stream, _) in self._open.items()}
        inside = [(r.has_running_usage, r.count_at_window_end - r.count_at_window_start) for r in replies.values()]
        return Glance(
            first_token_s={number: reply.first_s for number, reply in replies.items() if reply.first_s is not None},
            window_tokens=sum(count for exact, count in inside if exact),
            window_chunks=sum(count for exact, count in inside if not exact),
            last_token_s=max((reply.last_s for reply in replies.values() if reply.last_s is not None), default=None),
        )

    async def finish(self) -> Remains:
        now, (since, cpu_s), lags_s = monotonic(), self._cpu_from, sorted(self._lags_s)
        self.close()
        return Remains(
            unfinished=[self._outcome(number, now - self._plan.origin) for number in list(self._open)],
            cpu_share=(thread_time() - cpu_s) / (now - since) if now > since else None,
            lag_s=lags_s[int(len(lags_s) * 0.95) - 1] if lags_s else None,
        )

    def close(self) -> None:
        self._timer.cancel()
        self._connections.close()

    def _ended(self, conversation: int, now_s: float) -> None:
        self._report(self._outcome(conversation, now_s))

    def _outcome(self, conversation: int, now_s: float) -> Outcome:
        request, stream, sent_s = self._open.pop(conversation)
        self._composer.replied(request, stream.reply.texts)
        return outcome_of(request, stream.reply, self._plan.scales[request.class_name], sent_s, now_s)

    def _tick(self, due: float) -> None:
        now, stall_s = monotonic(), self._plan.load.stall_s
        now_s = now - self._plan.origin
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick, now + TICK_S)
        if now_s < self._window.start_s:
            self._cpu_from = (now, thread_time())
        else:
            self._lags_s.append(max(now - due, 0))
        self._connections.sweep(now)
        # Only tokens are signs of life: a hung engine's front end goes on sending comments.
        for request, stream, sent_s in list(self._open.values()):
            unseen_s = 0 if self._plan.load.classes[request.class_name].stream else request.output_tokens * SLOWEST_S
            if stall_s and now_s - (stream.reply.last_s or sent_s) > stall_s + unseen_s:
                stream.fail("stalled", f"stalled: no token for {format_seconds(stall_s)}")
            elif stream.reply.count > RUNAWAY_TIMES * request.output_tokens + RUNAWAY_TOKENS:
                stream.fail("runaway", "the reply runs on far past max_tokens")
