"""llama.cpp's tips."""

from collections.abc import Iterator

from msgspec.structs import replace

from perwatt.engines.defaults import since
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue import output_risks, scheduling
from perwatt.tune.catalogue.situation import Advice, Move, Situation, Tip, within

AUTO_SLOTS = 4
MOST_SLOTS = 64
SPEC_TYPE_BUILD = 9222  # the earliest build in which these values were seen


def tips(s: Situation) -> Iterator[Advice]:
    yield from _slots(s)
    yield from scheduling.step_size(s, "engine.batch-size", s.count("batch-size", 2048))
    physical = s.count("ubatch-size", 512)
    if s.long >= physical // 2:
        values = within([physical * 2, physical // 2, physical // 4], 64, s.count("batch-size", 2048))
        premise = "The tokens that are computed in one pass: a GPU tends to like more, a CPU fewer."
        promise = s.promise(energy=45, throughput=45, ttft=50, tpot=30)
        yield Tip("engine.ubatch-size", values if s.facts.gpus else sorted(values), premise, promise)
    if s.flag("cont-batching") is False:
        yield Tip("engine.cont-batching", [True], "New requests join the running batch.", 90)
    if s.flag("flash-attn") == "off":
        yield Tip("engine.flash-attn", ["auto"], "It saves memory traffic with long contexts.", 50)
    if s.facts.gpus and isinstance(s.flag("gpu-layers"), int) and s.flag("gpu-layers") < 30:
        yield Tip("engine.gpu-layers", [999], "Layers on the CPU slow every step. Only if all fit on the GPU.", 80)
    yield from output_risks.small_kv_cache(s, {"engine.cache-type-k": "q8_0", "engine.cache-type-v": "q8_0"})
    if since(s.facts, SPEC_TYPE_BUILD):
        yield from output_risks.speculation(s, "engine.spec-type", ngram=["ngram-mod"], mtp=["draft-mtp"])
    if len(s.classes) > 1:
        yield LeftOut("client priority", "llama.cpp has no request priority.")


def _slots(s: Situation) -> Iterator[Advice]:
    """The slots divide the context among them, so more of them must still leave room for the longest request."""
    context = s.count("ctx-size", s.facts.context_tokens or 0)
    shared = s.flag("kv-unified") is True or not context
    most = MOST_SLOTS if shared else min(MOST_SLOTS, context // max(kind.longest for kind in s.classes))
    slots = s.count("parallel", AUTO_SLOTS)
    for advice in scheduling.batch_size(s, "engine.parallel", slots, most=most):
        if isinstance(advice, Tip) and not advice.values:
            why = f"More slots would each get too little of the context of {context}. Raise --ctx-size first."
            yield LeftOut(advice.knob, why)
        elif isinstance(advice, Tip):
            yield replace(advice, premise=f"{advice.premise} Each slot then gets less of the context.")
        elif isinstance(advice, Move):
            yield advice
