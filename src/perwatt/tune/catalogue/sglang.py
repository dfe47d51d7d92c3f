"""SGLang's tips."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from perwatt.engines.defaults import since
from perwatt.tune.catalogue import scheduling, speedups
from perwatt.tune.catalogue.situation import LONG_PROMPT, Advice, Situation, Tip

STEP = "engine.chunked-prefill-size"
ALGORITHM = "engine.speculative-algorithm"
ALGORITHMS = {
    "mtp": "NEXTN",
    "eagle3": "EAGLE3",
    "eagle": "EAGLE",
    "dflash": "DFLASH",
    "draft_model": "STANDALONE",
    "ngram": "NGRAM",
}


def tips(situation: Situation) -> Iterator[Advice]:
    step = situation.flag_number("chunked-prefill-size", 4096)  # SGLang picks its own by the GPU's memory
    yield from scheduling.step_size(situation, STEP, step)
    if slots := situation.flag_number("max-running-requests", 0):
        yield from scheduling.batch_size(situation, "engine.max-running-requests", slots, most=4096)
    if since(situation.facts, 0, 5, 3):
        small = scheduling.small_step(situation, step)
        yield from scheduling.priority(situation, {"engine.enable-priority-scheduling": True}, {STEP: small})
    if situation.long_prompt >= LONG_PROMPT and not situation.one_at_a_time:
        premise = "Only with long prompts: without it, decoding stops while a prompt is read."
        yield Tip(
            "engine.enable-mixed-chunk", [True], premise, situation.payoff(energy=35, throughput=40, ttft=20, tpot=80)
        )
    if any(request_class.shares_prefix for request_class in situation.classes) and not situation.one_at_a_time:
        yield Tip("engine.schedule-policy", ["lpm"], "These prompts share beginnings: it runs cached ones first.", 35)
    if situation.streams >= scheduling.BUSY_FRONTEND:
        payoff = situation.payoff(energy=40, throughput=70, ttft=30, tpot=30)
        yield Tip("engine.stream-interval", [8, 32], scheduling.BURSTS, payoff)
    yield from speedups.speculation(situation, ALGORITHM, partial(_speculation, situation))
    yield from speedups.eight_bit_weights(situation, "engine.quantization", "fp8")
    yield from speedups.eight_bit_cache(situation, {"engine.kv-cache-dtype": "fp8_e4m3"})


def _speculation(situation: Situation, method: str, length: int) -> dict[str, Any]:
    if method not in ALGORITHMS or (method == "ngram" and not since(situation.facts, 0, 5, 3)):
        return {}
    settings: dict[str, Any] = {ALGORITHM: ALGORITHMS[method]}
    if method not in ("mtp", "ngram"):
        settings["engine.speculative-draft-model-path"] = situation.draft
    if method in ("ngram", "dflash"):  # SGLang picks the size of their drafts.
        return settings
    # One chain of drafts, as in vLLM. SGLang counts the token that the model itself adds.
    return settings | {
        "engine.speculative-num-steps": length,
        "engine.speculative-eagle-topk": 1,
        "engine.speculative-num-draft-tokens": length + 1,
    }
