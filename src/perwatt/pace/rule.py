"""When an engine may rest, and for how long. This code has no clock and no I/O, and the simulator runs it too.

A decode step costs nearly the same energy for 3 requests as for 40. So a step starts only when some stream needs it
to keep its pace, and then serves them all.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

REQUEST_FIELD = "perwatt_pace_ms"  # in the part of a request that the engine passes on, such as vLLM's `vllm_xargs`
SLOWEST_S = 1.0

# A stream that is ahead of its pace keeps that credit, but spends it slowly: a rest ends once the stream has been
# silent for this many times the reading time of its chunks. The promise is twice; the rest allows for a slow step.
LONGEST_GAP_CHUNKS = 1.75
UNNOTICED_GAP_S = 0.04  # A gap this short is always allowed, since no reader can see it.
# Pacing multiplies the requests in flight. From this share of the batch's slots, the KV cache or the LoRA slots on, the
# engine runs at full speed, which leaves the other half for a burst.
CROWDED_SHARE = 0.5
# Past an admission limit a request is refused, not queued. The requests in flight hover around the point where pacing
# lets go, so that point must be well under half of the limit for a burst of the other half to fit.
ADMISSION_SHARE = 0.25
# Long replies go on filling the cache after pacing has let go, so it also keeps room for one usual reply a request.
# That length starts as a guess, and then follows the replies that made the last so many tokens.
FIRST_REPLY_TOKENS = 1000
REPLY_MEMORY_TOKENS = 10_000
# Pacing saves no work on prompts. When steps that hold a prompt take this share of the time, rests save little, and the
# fuller batches delay first tokens.
BUSY_PROMPT_SHARE = 0.6
PROMPT_MEMORY_S = 3.0  # long enough that one long prompt is not taken for a busy server

Guard = Literal["batch-slots", "admission-limit", "kv-cache", "lora-slots", "prefill"]


def period_of(asked_ms: object, otherwise_s: float) -> float:
    """Seconds a token for a request that asked for this pace. 0 is full speed. A bad value is ignored."""
    if isinstance(asked_ms, bool) or not isinstance(asked_ms, int | float) or not 0 <= asked_ms < math.inf:
        return otherwise_s
    return min(asked_ms, SLOWEST_S * 1000) / 1000


class Stream:
    """The schedule of one request: its first token starts it, and each further token adds one period.

    Under speculation a step delivers several tokens at once. The step is then due when the last token that it is
    expected to deliver is due, so the mean time a token lands on the pace whatever the acceptance.
    """

    __slots__ = ("delivered_s", "last_chunk", "made", "max_tokens", "period_s", "scheduled_s", "steps")

    def __init__(self, period_s: float, first_token_s: float, max_tokens: float = math.inf) -> None:
        self.period_s, self.max_tokens = period_s, max_tokens
        self.made, self.steps, self.last_chunk = 1.0, 0.0, 1.0
        self.delivered_s = first_token_s  # when its latest token came
        self.scheduled_s = first_token_s  # when that token was due; the difference is the stream's credit

    @property
    def tokens_per_step(self) -> float:
        return (self.made - 1) / self.steps if self.steps else 1.0

    @property
    def longest_gap_s(self) -> float:
        """The longest that a rest may leave it silent, however much credit it has."""
        return max(UNNOTICED_GAP_S, LONGEST_GAP_CHUNKS * max(self.tokens_per_step, self.last_chunk) * self.period_s)

    @property
    def due_s(self) -> float:
        """When its next step must end."""
        return self.due_after(0, self.delivered_s)

    def advance(self, made: float, now_s: float, steps: float = 1) -> None:
        """It has now made so many tokens in all. `steps` is how many steps have run since the last call."""
        if (tokens := made - self.made) > 0:
            steps = max(1, min(steps, tokens))
            self.made, self.steps, self.last_chunk = made, self.steps + steps, tokens / steps
            self.delivered_s, self.scheduled_s = now_s, self.scheduled_s + tokens * self.period_s

    def due_after(self, steps: int, at_s: float) -> float:
        """When its next step would be due, if so many usual steps had been delivered by `at_s`."""
        return min(self.on_pace_s(steps + 1), at_s + self.longest_gap_s)

    def on_pace_s(self, steps: int) -> float:
        """When the last token of so many more usual steps is due."""
        tokens = min(steps * self.tokens_per_step, max(steps, self.max_tokens - self.made))
        return self.scheduled_s + tokens * self.period_s

    def change_pace(self, period_s: float, now_s: float) -> None:
        """A new pace starts a new schedule, with no credit and no debt from the old one."""
        if period_s != self.period_s:
            self.period_s, self.scheduled_s = period_s, max(self.delivered_s, now_s - period_s)


class Capacity(NamedTuple):
    """What one engine can hold before a request has to wait or is refused."""

    slots: int  # the requests in one step
    kv_tokens: int
    admission_limit: float = math.inf  # this engine's share of the requests that the server accepts at once
    lora_slots: float = math.inf  # the adapters in one step


class Pacer:
    """Decides whether one engine has room to rest."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._reply_tokens: float = FIRST_REPLY_TOKENS
        self._prompt_share = 0.0
        self._prompt_ended_s = -math.inf

    def ran_prompts(self, seconds: float, now_s: float) -> None:
        """Steps that held a prompt took so long, up to `now_s`."""
        before = self._prompt_share_at(now_s - seconds)
        self._prompt_share = 1 - (1 - before) * math.exp(-seconds / PROMPT_MEMORY_S)
        self._prompt_ended_s = now_s

    def finished(self, tokens: int) -> None:
        """A reply of this length ended. It is weighted by its length, as it was among the requests in flight."""
        self._reply_tokens = tokens + (self._reply_tokens - tokens) * math.exp(-tokens / REPLY_MEMORY_TOKENS)

    def guard(self, now_s: float, *, running: int, kv_usage: float, adapters: int = 0) -> Guard | None:
        """What keeps the engine at full speed now, or None if it has room to rest."""
        capacity = self._capacity
        if running >= CROWDED_SHARE * capacity.slots:
            return "batch-slots"
        if running >= ADMISSION_SHARE * capacity.admission_limit:
            return "admission-limit"
        if kv_usage >= CROWDED_SHARE or running * self._reply_tokens >= (1 - kv_usage) * capacity.kv_tokens:
            return "kv-cache"
        if adapters > CROWDED_SHARE * capacity.lora_slots:
            return "lora-slots"
        if self._prompt_share_at(now_s) >= BUSY_PROMPT_SHARE:
            return "prefill"
        return None

    def _prompt_share_at(self, at_s: float) -> float:
        return self._prompt_share * math.exp(-max(0.0, at_s - self._prompt_ended_s) / PROMPT_MEMORY_S)


def rest_s(now_s: float, dues_s: Iterable[float], step_s: float) -> float:
    """How long to rest so that a step of `step_s` ends when the first stream is due.

    An engine rests only while no guard holds and no request is queued or in its prompt. An arrival ends the rest.
    """
    return max(0.0, min(dues_s, default=now_s) - step_s - now_s)
