"""What the pacing of every engine has in common: following requests, timing steps, and counting where the time went."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from perwatt.pace.latency import LatencyCounts
from perwatt.pace.options import NO_CONTROL, Options
from perwatt.pace.rule import REQUEST_FIELD, Capacity, Pacer, Stream, rest_s
from perwatt.pace.support import Obstacle

TOOLS_FIELD = "perwatt_tools"  # The API server sets it beside REQUEST_FIELD, since the core never sees the tools.
LONGEST_WAIT_S = 0.25  # A long rest is taken in parts, so that a new pace is noticed.
STEP_SMOOTHING = 0.25  # the weight of the latest step in the estimate of the next

# vLLM shows only the loggers under its own name. SGLang shows all.
log = logging.getLogger("vllm.perwatt_pace")


class Load(NamedTuple):
    """An engine's requests at one moment. The requests are the engine's own objects."""

    decoding: Sequence[Any]  # those that have had their first token
    prompting: Sequence[Any]  # those whose prompt is in a step in flight, or partly done
    unserved: int  # queued, or with a part of the prompt still to be scheduled
    kv_usage: float
    steps_in_flight: int = 0
    adapters: int = 0
    draining: bool = False


class Wish(NamedTuple):
    """What a request says about its pace."""

    streamed: bool
    fields: dict[str, Any]  # those that the engine passes on from its body
    max_tokens: float = math.inf


class Followed:
    """What the loop keeps on each request that decodes."""

    __slots__ = ("first_token_s", "step", "stream", "ttft_s", "wish")

    def __init__(self, wish: Wish, stream: Stream, step: int) -> None:
        self.wish, self.stream, self.step = wish, stream, step
        self.first_token_s, self.ttft_s = stream.delivered_s, 0.0


class PacedLoop:
    """Says how long an engine should rest before its next step. A subclass reads one engine's objects."""

    def __init__(self, options: Options, capacity: Capacity, clock: Callable[[], float] = time.monotonic) -> None:
        self.options, self.clock = options, clock
        self.obstacle: Obstacle | None = None  # Once there is one, the engine runs at full speed for good.
        # Another thread sets these two, and reads the times.
        self.control, self.told_to_drain = NO_CONTROL, False
        self.paused_s = self.stepping_s = 0.0
        self.off_s: defaultdict[str, float] = defaultdict(float)
        self.latency = LatencyCounts() if options.control_path else None  # Only a governor needs these series.
        self._pacer = Pacer(capacity)
        self._stepped_s = 0.0  # when the last step ended
        self._decoding: Sequence[Any] = ()
        self._period_s = options.period_s  # that the streams' schedules have
        self._steps = 0  # that have been delivered
        self._step_s = 0.0  # what a decode step is expected to take
        self._spent_s = 0.0  # on the step in flight
        self._has_prompt = self._has_tokens = False  # of the step that will be delivered next
        self._off_reason: str | None = None  # of that step

    def wish_of(self, request: Any) -> Wish:
        raise NotImplementedError

    def tokens_made(self, request: Any) -> int:
        raise NotImplementedError

    def age_s(self, request: Any) -> float:
        """How long ago it arrived."""
        raise NotImplementedError

    def is_finished(self, request: Any) -> bool:
        raise NotImplementedError

    def is_in_step(self, request: Any) -> bool:
        """Whether a step in flight will deliver tokens to it."""
        raise NotImplementedError

    @property
    def period_s(self) -> float:
        """The server's pace in force. Expiry is checked here, so a pace ends even if reading its file hangs."""
        control = self.control
        return control.period_s if time.time() < control.expires else self.options.period_s

    def turn_off(self, obstacle: Obstacle) -> None:
        self.obstacle, self._off_reason = obstacle, obstacle.code
        log.warning("perwatt pace: off, serving at full speed. %s", obstacle.text, exc_info=obstacle.code == "fault")

    def fail(self) -> None:
        """Call it while handling an exception of our own."""
        self.turn_off(Obstacle("fault", "There was a fault in pacing."))

    def wait_s(self, load: Load) -> float:
        """The rest that is due now or, where steps are in flight, will be due after them."""
        now_s = self.clock()
        self._follow(load.decoding, now_s)
        self._has_prompt = bool(load.unserved or load.prompting)
        self._has_tokens = not load.steps_in_flight or any(map(self.is_in_step, load.decoding))
        self._off_reason = self._why_off(load, now_s)
        if self._off_reason or load.unserved:
            return 0.0
        free_s = now_s + load.steps_in_flight * self._step_s
        dues_s = [free_s + self._period_for(self.wish_of(request)) for request in load.prompting]
        for request in load.decoding:
            followed = request.perwatt
            stream = followed.stream
            stream.advance(self.tokens_made(request), now_s, self._steps - followed.step)
            followed.step = self._steps
            in_step = load.steps_in_flight and self.is_in_step(request)
            dues_s.append(stream.due_after(load.steps_in_flight, free_s) if in_step else stream.due_s)
        return min(rest_s(free_s, dues_s, self._step_s), LONGEST_WAIT_S)

    def stepped(self, seconds: float, *, delivered: bool) -> None:
        """The engine spent so long on launching or delivering steps."""
        if self._off_reason:
            self.off_s[self._off_reason] += seconds
        else:
            self.stepping_s += seconds
        self._spent_s, self._stepped_s = self._spent_s + seconds, self.clock()
        if self._has_prompt:
            self._pacer.ran_prompts(seconds, self._stepped_s)
        elif delivered and self._decoding and self._has_tokens:
            self._step_s += (self._spent_s - self._step_s) * (STEP_SMOOTHING if self._step_s else 1)
        if delivered:
            self._steps, self._spent_s = self._steps + 1, 0.0

    def _why_off(self, load: Load, now_s: float) -> str | None:
        if load.draining or self.told_to_drain:
            return "draining"
        running = len(load.decoding) + len(load.prompting)
        if guard := self._pacer.guard(now_s, running=running, kv_usage=load.kv_usage, adapters=load.adapters):
            return guard
        # A step serves every request, so one at full speed keeps them all at full speed.
        hurried = next((each.perwatt.wish for each in load.decoding if not each.perwatt.stream.period_s), None)
        if hurried is None:
            return None
        if not self._period_s:
            return "no-pace"
        if not self.options.unstreamed and hurried.fields.get(TOOLS_FIELD):
            return "tool-request"
        return "unpaced-request" if hurried.streamed or self.options.unstreamed else "unstreamed-request"

    def _follow(self, decoding: Sequence[Any], now_s: float) -> None:
        """Note the replies that ended, start a schedule for each new one, and give all the pace in force."""
        period_s = self.period_s
        if decoding == self._decoding and period_s == self._period_s:
            return
        for request in set(self._decoding).difference(decoding):
            if self.is_finished(request):
                self._pacer.finished(self.tokens_made(request))
                if self.latency:
                    decode_s = self._stepped_s - request.perwatt.first_token_s
                    self.latency.last_token(request.perwatt.ttft_s, decode_s, self.tokens_made(request))
        changed, self._decoding, self._period_s = period_s != self._period_s, decoding, period_s
        for request in decoding:
            if not hasattr(request, "perwatt"):
                wish = self.wish_of(request)
                request.perwatt = Followed(wish, Stream(self._period_for(wish), now_s, wish.max_tokens), self._steps)
                if self.latency:
                    request.perwatt.ttft_s = max(0.0, self.age_s(request))
                    self.latency.first_token(request.perwatt.ttft_s)
            elif changed:
                followed = request.perwatt
                followed.stream.advance(self.tokens_made(request), now_s, self._steps - followed.step)
                followed.stream.change_pace(self._period_for(followed.wish), now_s)
                followed.step = self._steps

    def _period_for(self, wish: Wish) -> float:
        read_as_streamed = wish.streamed and not wish.fields.get(TOOLS_FIELD)
        return self.options.period_for(
            self._period_s, wish.fields.get(REQUEST_FIELD), read_as_streamed=read_as_streamed
        )
