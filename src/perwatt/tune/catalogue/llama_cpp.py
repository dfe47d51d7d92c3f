"""llama.cpp's tips."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from perwatt.engines.defaults import since
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue import scheduling, speedups
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip, within

AUTO_SLOTS = 4
MAX_SLOTS = 64
SPEC_TYPE, SPEC_TYPES = "engine.spec-type", {"ngram": "ngram-mod", "mtp": "draft-mtp"}
SPEC_TYPE_BUILD = 9222  # the earliest build in which these values were seen


def tips(situation: Situation) -> Iterator[Advice]:
    yield from _slots(situation)
    yield from scheduling.step_size(situation, "engine.batch-size", situation.flag_number("batch-size", 2048))
    physical = situation.flag_number("ubatch-size", 512)
    if situation.long_prompt >= physical // 2:
        values = within([physical * 2, physical // 2, physical // 4], 64, situation.flag_number("batch-size", 2048))
        premise = "The tokens that are computed in one pass: a GPU tends to like more, a CPU fewer."
        payoff = situation.payoff(energy=45, throughput=45, ttft=50, tpot=30)
        yield Tip("engine.ubatch-size", values if situation.facts.gpus else sorted(values), premise, payoff)
    if situation.flag("cont-batching") is False:
        yield Tip("engine.cont-batching", [True], "New requests join the running batch.", 90)
    if situation.flag("flash-attn") == "off":
        yield Tip("engine.flash-attn", ["auto"], "It saves memory traffic with long contexts.", 50)
    if situation.facts.gpus and isinstance(situation.flag("gpu-layers"), int) and situation.flag("gpu-layers") < 30:
        yield Tip("engine.gpu-layers", [999], "Layers on the CPU slow every step. Only if all fit on the GPU.", 80)
    yield from speedups.eight_bit_cache(situation, {"engine.cache-type-k": "q8_0", "engine.cache-type-v": "q8_0"})
    if since(situation.facts, SPEC_TYPE_BUILD):
        yield from speedups.speculation(situation, SPEC_TYPE, _speculation)
    if len(situation.classes) > 1:
        yield LeftOut("client priority", "llama.cpp has no request priority.")


def _speculation(method: str, _length: int) -> dict[str, Any]:
    """llama.cpp picks the length of its drafts."""
    return {SPEC_TYPE: SPEC_TYPES[method]} if method in SPEC_TYPES else {}


def _slots(situation: Situation) -> Iterator[Advice]:
    """The slots divide the context among them, so more of them must still leave room for the longest request."""
    context = situation.flag_number("ctx-size", situation.facts.context_tokens or 0)
    shared = situation.flag("kv-unified") is True or not context
    most = (
        MAX_SLOTS
        if shared
        else min(MAX_SLOTS, context // max(request_class.longest for request_class in situation.classes))
    )
    slots = situation.flag_number("parallel", AUTO_SLOTS)
    for advice in scheduling.batch_size(situation, "engine.parallel", slots, most=most):
        if isinstance(advice, Tip) and not advice.values:
            why = f"More slots would each get too little of the context of {context}. Raise --ctx-size first."
            yield LeftOut(advice.knob, why)
        elif isinstance(advice, Tip):
            yield replace(advice, premise=f"{advice.premise} Each slot then gets less of the context.")
        elif isinstance(advice, Combination):
            yield advice
