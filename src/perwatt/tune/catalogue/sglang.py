"""SGLang's tips."""

from collections.abc import Iterator

from perwatt.engines.defaults import since
from perwatt.tune.catalogue import output_risks, scheduling
from perwatt.tune.catalogue.situation import LONG_PROMPT, Advice, Situation, Tip

STEP = "engine.chunked-prefill-size"


def tips(s: Situation) -> Iterator[Advice]:
    step = s.count("chunked-prefill-size", 4096)  # SGLang picks its own by the GPU's memory
    yield from scheduling.step_size(s, STEP, step)
    if slots := s.count("max-running-requests", 0):
        yield from scheduling.batch_size(s, "engine.max-running-requests", slots, most=4096)
    if since(s.facts, 0, 5, 3):
        small = scheduling.small_step(s, step)
        yield from scheduling.priority(s, {"engine.enable-priority-scheduling": True}, {STEP: small})
    if s.long >= LONG_PROMPT and not s.one_at_a_time:
        premise = "Only with long prompts: without it, decoding stops while a prompt is read."
        yield Tip("engine.enable-mixed-chunk", [True], premise, s.promise(energy=35, throughput=40, ttft=20, tpot=80))
    if any(kind.shares_prefix for kind in s.classes) and not s.one_at_a_time:
        yield Tip("engine.schedule-policy", ["lpm"], "These prompts share beginnings: it runs cached ones first.", 35)
    if s.streams >= scheduling.BUSY_FRONTEND:
        promise = s.promise(energy=40, throughput=70, ttft=30, tpot=30)
        yield Tip("engine.stream-interval", [8, 32], scheduling.BURSTS, promise)
    yield from output_risks.small_kv_cache(s, {"engine.kv-cache-dtype": "fp8_e4m3"})
    ngram = ["NGRAM"] if since(s.facts, 0, 5, 3) else []
    yield from output_risks.speculation(s, "engine.speculative-algorithm", ngram=ngram, mtp=["NEXTN"])
