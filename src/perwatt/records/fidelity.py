"""How far a setting moves the model's output from the baseline's, by the engine's own logprobs."""

from typing import Any

from msgspec import Struct

Logprobs = dict[int, float]  # of the likeliest next tokens, by id. It is empty where the engine gave none.
TokenPrompt = list[int] | list[dict[str, Any]]  # token ids, or chat messages


class Continuation(Struct, frozen=True):
    """A greedy reply, token by token."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[Logprobs]  # one for each of `tokens`


class Fidelity(Struct, frozen=True, kw_only=True):
    kl: float  # the mean KL divergence from the baseline's next-token distribution, in nats
    top1_agreement: float  # the share of tokens where both pick the same one
    tokens: int  # that were compared
    baseline_kl: float  # of the baseline against itself
