"""When an engine may rest, and for how long. It has no clock, and needs only Python: vLLM runs a copy of this file.

A decode step costs nearly the same energy for 3 requests as for 40. So a step starts only when some stream needs it
to keep its pace, and then serves them all.
"""

import math
from collections.abc import Iterable

REQUEST_FIELD = "perwatt_pace_ms"  # in a request's `vllm_xargs`
SLOWEST_S = 1.0

# A stream that got tokens early may wait this many periods for its next. The promise is two; the rest of that is for
# a step that takes longer than the last ones did.
MOST_PERIODS_SILENT = 1.75
# Pacing multiplies the requests in flight. From this share of the batch's slots or of the KV cache on, the engine runs
# at full speed, which leaves the other half for a burst.
CROWDED_SHARE = 0.5
# Long replies go on filling the cache after pacing has let go, so it also keeps room for one usual reply a request.
# That length starts as a guess, and follows the replies that made the last so many tokens.
FIRST_REPLY_TOKENS = 1000
REPLY_MEMORY_TOKENS = 10_000
# Pacing saves no work on prompts. When steps that hold a prompt take this share of the time, rests save little, and the
# fuller batches delay first tokens.
BUSY_PROMPT_SHARE = 0.6
PROMPT_MEMORY_S = 3.0  # long enough that one long prompt is not taken for a busy server


def period_of(asked_ms: object, otherwise_s: float) -> float:
    """Seconds a token for a request that asked for this pace. 0 is full speed. A bad value is ignored."""
    if isinstance(asked_ms, bool) or not isinstance(asked_ms, int | float) or not 0 <= asked_ms < math.inf:
        return otherwise_s
    return min(asked_ms, SLOWEST_S * 1000) / 1000


class Stream:
    """The schedule of one request, from its first token on: a token each period."""

    __slots__ = ("due_s", "made", "period_s")

    def __init__(self, period_s: float, first_token_s: float) -> None:
        self.period_s = period_s
        self.made = 1
        self.due_s = first_token_s + period_s  # of its next token

    def advance(self, made: int, now_s: float) -> None:
        """It has made so many tokens in all, the last of them at `now_s`. One call may stand for many steps."""
        if made > self.made:
            self.due_s = self.due_after(made - self.made, now_s)
            self.made = made

    def due_after(self, tokens: float, at_s: float) -> float:
        """When its next token would be due, had it made so many more by `at_s`."""
        return min(self.due_s + tokens * self.period_s, at_s + MOST_PERIODS_SILENT * self.period_s)


class Pacer:
    """One engine's pacing. `slots` is the most requests that a step can hold, and `kv_tokens` its cache's size."""

    def __init__(self, slots: int, kv_tokens: int) -> None:
        self._slots, self._kv_tokens = slots, kv_tokens
        self._reply_tokens: float = FIRST_REPLY_TOKENS
        self._prompt_share = 0.0
        self._prompt_ended_s = -math.inf

    def ran_prompts(self, seconds: float, now_s: float) -> None:
        """Steps that held a prompt took so long, up to `now_s`."""
        before = self._prompt_share_at(now_s - seconds)
        self._prompt_share = 1 - (1 - before) * math.exp(-seconds / PROMPT_MEMORY_S)
        self._prompt_ended_s = now_s

    def finished(self, tokens: int) -> None:
        """A reply of this length ended. It weighs by its length, as it did among the requests in flight."""
        self._reply_tokens = tokens + (self._reply_tokens - tokens) * math.exp(-tokens / REPLY_MEMORY_TOKENS)

    def may_rest(self, now_s: float, *, unserved: int, running: int, kv_usage: float) -> bool:
        """`unserved` counts the requests that are queued or part-way through their prompt."""
        return (
            not unserved
            and 0 < running < CROWDED_SHARE * self._slots
            and kv_usage < CROWDED_SHARE
            and running * self._reply_tokens < (1 - kv_usage) * self._kv_tokens
            and self._prompt_share_at(now_s) < BUSY_PROMPT_SHARE
        )

    def _prompt_share_at(self, at_s: float) -> float:
        return self._prompt_share * math.exp(-max(0.0, at_s - self._prompt_ended_s) / PROMPT_MEMORY_S)


def rest_s(now_s: float, dues_s: Iterable[float], step_s: float) -> float:
    """How long to rest, where `may_rest`, so that a step of `step_s` ends when the first token is due.

    A request that arrives ends the rest.
    """
    return max(0.0, min(dues_s, default=now_s) - step_s - now_s)
