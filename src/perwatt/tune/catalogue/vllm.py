"""vLLM's tips."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from perwatt.engines.defaults import since
from perwatt.records.plan import LeftOut, Lever
from perwatt.tune.catalogue import scheduling, speedups
from perwatt.tune.catalogue.situation import (
    LONG_PROMPT,
    Advice,
    Combination,
    Situation,
    Tip,
    lever_advice,
    power_of_two,
    within,
)

STEP = "engine.max-num-batched-tokens"
SLOTS = "engine.max-num-seqs"
THRESHOLD = "engine.long-prefill-token-threshold"
GRAPH = "engine.max-cudagraph-capture-size"
PREFILL_GRAPH = "engine.compilation-config.max_prefill_cudagraph_capture_tokens"
_BLACKWELL = re.compile(r"\bG?B[123]00\b")  # compute capability 10.x
SPECULATION = "engine.speculative-config"
# In a larger batch, checking drafts takes compute that other requests need, so speculation would cost capacity.
SPARE_COMPUTE_BATCH = 128
USUAL_GRAPH = 512  # tokens
GRAPH_SIZES = (1024, 2048)  # A larger step keeps the GPU busy for longer than its launches take.


def tips(situation: Situation) -> Iterator[Advice]:
    step, slots = (
        situation.flag_number("max-num-batched-tokens", 2048),
        situation.flag_number("max-num-seqs", 256 if situation.facts.on_gpu else 128),
    )
    # A step may not be smaller than a number of sequences that the command gives.
    small = max(scheduling.small_step(situation, step), slots if "max-num-seqs" in situation.facts.flags else 0)
    yield from scheduling.step_size(situation, STEP, step)
    yield from scheduling.batch_size(
        situation, SLOTS, slots, most=step, engines=situation.flag_number("data-parallel-size", 1)
    )
    yield from scheduling.priority(
        situation, {"engine.scheduling-policy": "priority"}, {STEP: small} if small < step else {}
    )
    yield from _threshold(situation, step)
    yield from _graph_size(situation, step)
    yield from _frontend(situation)
    yield from _switched_off(situation)
    yield from _memory_share(situation)
    yield from speedups.speculation(situation, SPECULATION, partial(_speculation, situation, slots))
    yield from speedups.eight_bit_weights(
        situation, "engine.quantization", "fp8_per_tensor" if since(situation.facts, 0, 20) else "fp8"
    )
    yield from speedups.eight_bit_cache(situation, {"engine.kv-cache-dtype": "fp8"})
    yield LeftOut("engine.swap-space", "vLLM recomputes and never swaps; the flag was removed in 0.18.")


def _speculation(situation: Situation, slots: int, method: str, length: int) -> dict[str, Any]:
    facts = situation.facts
    config: dict[str, Any] = {"method": method, "num_speculative_tokens": length}
    if method == "ngram":
        # The lookup on the GPU keeps asynchronous scheduling, which the one on the CPU turns off.
        on_gpu = situation.facts.on_gpu and since(facts, 0, 18)
        return {SPECULATION: config | {"method": "ngram_gpu" if on_gpu else "ngram", "prompt_lookup_max": 4}}
    if method == "eagle3" and not since(facts, 0, 11):
        return {}  # Support for the published heads' format was still arriving during 0.10.
    if method != "mtp":
        config["model"] = situation.draft
    elif not since(facts, 0, 11):
        config["method"] = "deepseek_mtp"
    # vLLM ignores this key under data parallelism.
    if slots > SPARE_COMPUTE_BATCH and since(facts, 0, 24) and situation.flag_number("data-parallel-size", 1) == 1:
        config["num_speculative_tokens_per_batch_size"] = [
            [1, SPARE_COMPUTE_BATCH, length],
            [SPARE_COMPUTE_BATCH + 1, slots, 0],
        ]
    return {SPECULATION: config}


def _threshold(situation: Situation, step: int) -> Iterator[Advice]:
    if situation.long_prompt < LONG_PROMPT or situation.one_at_a_time:
        yield LeftOut(THRESHOLD, "It helps only where other requests wait behind long prompts.")
        return
    # A new request gets in only if the long prompts that run together leave part of the step free.
    long_in_flight = sum(
        request_class.peak_concurrency for request_class in situation.classes if request_class.long >= LONG_PROMPT
    )
    first = max(
        128 if situation.facts.on_gpu else 32,
        min(power_of_two(situation.long_prompt / 16), power_of_two(step / (3 * long_in_flight)), 512),
    )
    values = within([first, first * 2, first // 2, first * 4], 32, min(step, situation.long_prompt) - 1)
    payoff = situation.payoff(energy=20, throughput=15, ttft=95 if situation.has_mixed_lengths else 20, tpot=75)
    premise = "Only with long prompts: it caps each one's share of a step, so others get in."
    yield from Tip(THRESHOLD, values, premise, payoff).with_first_trial()


def _graph_size(situation: Situation, step: int) -> Iterator[Advice]:
    if not situation.facts.on_gpu or situation.flag("enforce-eager") or "compilation-config" in situation.facts.flags:
        return
    largest = situation.flag_number(
        "max-cudagraph-capture-size", min(USUAL_GRAPH, 2 * situation.flag_number("max-num-seqs", USUAL_GRAPH))
    )
    facts = situation.facts
    if any(_BLACKWELL.search(gpu.name) for gpu in facts.gpus) and since(facts, 0, 28):
        yield LeftOut(
            GRAPH, "On this GPU vLLM captures larger graphs by itself, and setting the size would shrink them."
        )
        return
    if any(flag.startswith("compilation-config.") for flag in facts.flags):
        return
    # From 0.34 the older flag is deprecated, and discards vLLM's other defaults. Every version still takes it.
    recent = facts.version and since(facts, 0, 34) and "max-cudagraph-capture-size" not in facts.flags
    knob = PREFILL_GRAPH if recent else GRAPH
    # A step holds a prompt beside the streams that are decoding.
    values = within(GRAPH_SIZES, largest + 1, min(step, 2 * (situation.long_prompt + situation.streams) - 1))
    if (
        not values
        or min(request_class.short for request_class in situation.classes) > GRAPH_SIZES[-1]
        or not since(situation.facts, 0, 11, 1)
    ):
        yield LeftOut(GRAPH, f"Few steps lie just above the largest CUDA graph, of {largest} tokens.")
        return
    premise = (
        f"A step of over {largest} tokens has no CUDA graph, and waits for the host to launch each kernel. Larger "
        "graphs take memory and slow the start."
    )
    payoff = situation.payoff(energy=40, throughput=50, ttft=65, tpot=60)
    yield from Tip(knob, values[::-1], premise, payoff).with_first_trial()
    yield Lever([{knob: values[-1]}], speeds_up=True)


def _frontend(situation: Situation) -> Iterator[Advice]:
    ranks, servers = situation.flag_number("data-parallel-size", 1), situation.flag_number("api-server-count", 1)
    if situation.streams < scheduling.BUSY_FRONTEND and ranks == 1:
        yield LeftOut("engine.api-server-count", "One API server keeps up with this few streams.")
        return
    payoff = situation.payoff(energy=50, throughput=80, ttft=40, tpot=40)
    first = {"engine.api-server-count": max(4, ranks, 2 * servers)}
    values = within([*first.values(), 2 * servers, 4 * servers, 8], servers + 1, 32)
    premise = "With a small model and many streams, the API server's CPU can starve the GPUs."
    yield Tip("engine.api-server-count", values, premise, payoff)
    if since(situation.facts, 0, 13):
        yield Tip("engine.stream-interval", [8, 32], scheduling.BURSTS, payoff - 10)
        first["engine.stream-interval"] = 8
    yield Combination(first, payoff)


def _switched_off(situation: Situation) -> Iterator[Advice]:
    """Features that recent versions turn on by default, and that the command has turned off."""
    flags = situation.facts.flags
    if flags.get("async-scheduling") is False or (since(situation.facts, 0, 10) and not since(situation.facts, 0, 14)):
        payoff = situation.payoff(energy=50, throughput=60, ttft=20, tpot=60)
        yield Tip("engine.async-scheduling", [True], "It schedules the next step while the GPU runs this one.", payoff)
        yield Lever([{"engine.async-scheduling": True}])
    else:
        yield LeftOut("engine.async-scheduling", "It is on by default since 0.14, and absent before 0.10.")
    if flags.get("enforce-eager") is True and situation.facts.on_gpu:
        premise = "CUDA graphs shorten every decode step, and cost some memory and a slower start."
        yield from lever_advice(Lever([{"engine.enforce-eager": "unset"}], speeds_up=True), premise, 88)
    if flags.get("enable-prefix-caching") is False and any(
        request_class.shares_prefix for request_class in situation.classes
    ):
        premise = "These prompts share their beginnings."
        yield from lever_advice(Lever([{"engine.enable-prefix-caching": True}], speeds_up=True), premise, 92)


def _memory_share(situation: Situation) -> Iterator[Advice]:
    share, gpus = situation.flag("gpu-memory-utilization"), situation.facts.gpus
    # The GB10's memory is the host's too, and a share that leaves it none hangs the machine.
    if not isinstance(share, float) or not situation.model or not gpus or "GB10" in gpus[0].name:
        return
    room = (
        share * (gpus[0].memory_bytes or 0) * situation.flag_number("tensor-parallel-size", 1)
        - situation.model.weight_bytes
    )
    need = situation.model.kv_bytes_per_token * sum(
        request_class.peak_concurrency * (request_class.typical + request_class.output)
        for request_class in situation.classes
    )
    if share < 0.9 and 0 < room < 2 * need:
        premise = "The KV cache may be too small for these requests. Only if nothing else shares the GPU."
        yield Tip("engine.gpu-memory-utilization", [0.9], premise, 65)
