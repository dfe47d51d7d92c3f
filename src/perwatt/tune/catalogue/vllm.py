"""vLLM's tips."""

from collections.abc import Iterator

from perwatt.engines.defaults import since
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue import output_risks, scheduling
from perwatt.tune.catalogue.situation import LONG_PROMPT, Advice, Move, Situation, Tip, power_of_two, within

STEP = "engine.max-num-batched-tokens"
SLOTS = "engine.max-num-seqs"
THRESHOLD = "engine.long-prefill-token-threshold"
GRAPH = "engine.max-cudagraph-capture-size"
USUAL_GRAPH = 512  # tokens
GRAPH_SIZES = (1024, 2048)  # A larger step keeps the GPU busy for longer than its launches take.


def tips(s: Situation) -> Iterator[Advice]:
    step, slots = s.count("max-num-batched-tokens", 2048), s.count("max-num-seqs", 256 if s.facts.gpus else 128)
    # A step may not be smaller than a number of sequences that the command gives.
    small = max(scheduling.small_step(s, step), slots if "max-num-seqs" in s.facts.flags else 0)
    yield from scheduling.step_size(s, STEP, step)
    yield from scheduling.batch_size(s, SLOTS, slots, most=step, engines=s.count("data-parallel-size", 1))
    yield from scheduling.priority(s, {"engine.scheduling-policy": "priority"}, {STEP: small} if small < step else {})
    yield from _threshold(s, step)
    yield from _graph_size(s, step)
    yield from _frontend(s)
    yield from _switched_off(s)
    yield from _memory_share(s)
    yield from output_risks.small_kv_cache(s, {"engine.kv-cache-dtype": "fp8"})
    ngram = [{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}]
    mtp = [{"method": "mtp" if since(s.facts, 0, 11) else "deepseek_mtp", "num_speculative_tokens": n} for n in (2, 1)]
    yield from output_risks.speculation(s, "engine.speculative-config", ngram=ngram, mtp=mtp)
    yield LeftOut("engine.swap-space", "vLLM recomputes and never swaps; the flag was removed in 0.18.")
    if s.facts.gpus and "quantization" not in s.facts.flags:
        why = "The gate catches broken text, not a slightly worse model. Name it as a knob to try it."
        yield LeftOut("engine.quantization", why)


def _threshold(s: Situation, step: int) -> Iterator[Advice]:
    if s.long < LONG_PROMPT or s.one_at_a_time:
        yield LeftOut(THRESHOLD, "It helps only where other requests wait behind long prompts.")
        return
    # A newcomer gets in only if the long prompts that run together leave part of the step free.
    crowd = sum(kind.at_once for kind in s.classes if kind.long >= LONG_PROMPT)
    first = max(128 if s.facts.gpus else 32, min(power_of_two(s.long / 16), power_of_two(step / (3 * crowd)), 512))
    values = within([first, first * 2, first // 2, first * 4], 32, min(step, s.long) - 1)
    promise = s.promise(energy=20, throughput=15, ttft=95 if s.mixed else 20, tpot=75)
    premise = "Only with long prompts: it caps each one's share of a step, so others get in."
    yield from Tip(THRESHOLD, values, premise, promise).as_first_guess()


def _graph_size(s: Situation, step: int) -> Iterator[Advice]:
    if not s.facts.gpus or s.flag("enforce-eager") or "compilation-config" in s.facts.flags:
        return
    largest = s.count("max-cudagraph-capture-size", min(USUAL_GRAPH, 2 * s.count("max-num-seqs", USUAL_GRAPH)))
    # A step holds a prompt beside the streams that are decoding.
    values = within(GRAPH_SIZES, largest + 1, min(step, 2 * (s.long + s.streams) - 1))
    if not values or min(kind.short for kind in s.classes) > GRAPH_SIZES[-1] or not since(s.facts, 0, 11, 1):
        yield LeftOut(GRAPH, f"Few steps lie just above the largest CUDA graph, of {largest} tokens.")
        return
    premise = (
        f"A step of over {largest} tokens has no CUDA graph, and waits for the host to launch each kernel. Larger "
        "graphs take memory and slow the start."
    )
    yield from Tip(GRAPH, values[::-1], premise, s.promise(energy=40, throughput=50, ttft=65, tpot=60)).as_first_guess()


def _frontend(s: Situation) -> Iterator[Advice]:
    ranks, servers = s.count("data-parallel-size", 1), s.count("api-server-count", 1)
    if s.streams < scheduling.BUSY_FRONTEND and ranks == 1:
        yield LeftOut("engine.api-server-count", "One API server keeps up with this few streams.")
        return
    promise = s.promise(energy=50, throughput=80, ttft=40, tpot=40)
    first = {"engine.api-server-count": max(4, ranks, 2 * servers)}
    values = within([*first.values(), 2 * servers, 4 * servers, 8], servers + 1, 32)
    premise = "With a small model and many streams, the API server's CPU can starve the GPUs."
    yield Tip("engine.api-server-count", values, premise, promise)
    if since(s.facts, 0, 13):
        yield Tip("engine.stream-interval", [8, 32], scheduling.BURSTS, promise - 10)
        first["engine.stream-interval"] = 8
    yield Move(first, promise)


def _switched_off(s: Situation) -> Iterator[Advice]:
    """What recent versions do by themselves, unless the command says no."""
    flags = s.facts.flags
    if flags.get("async-scheduling") is False or (since(s.facts, 0, 10) and not since(s.facts, 0, 14)):
        promise = s.promise(energy=50, throughput=60, ttft=20, tpot=60)
        yield Tip("engine.async-scheduling", [True], "It schedules the next step while the GPU runs this one.", promise)
    else:
        yield LeftOut("engine.async-scheduling", "It is on by default since 0.14, and absent before 0.10.")
    if flags.get("enforce-eager") is True and s.facts.gpus:
        premise = "CUDA graphs shorten every decode step, and cost some memory and a slower start."
        yield from Tip("engine.enforce-eager", ["unset"], premise, 88).as_first_guess()
    if flags.get("enable-prefix-caching") is False and any(kind.shares_prefix for kind in s.classes):
        premise = "These prompts share their beginnings."
        yield from Tip("engine.enable-prefix-caching", [True], premise, 92).as_first_guess()


def _memory_share(s: Situation) -> Iterator[Advice]:
    share, gpus = s.flag("gpu-memory-utilization"), s.facts.gpus
    # The GB10's memory is the host's too, and a share that leaves it none hangs the machine.
    if not isinstance(share, float) or not s.model or not gpus or "GB10" in gpus[0].name:
        return
    room = share * (gpus[0].memory_bytes or 0) * s.count("tensor-parallel-size", 1) - s.model.weight_bytes
    need = s.model.kv_bytes_per_token * sum(kind.at_once * (kind.typical + kind.output) for kind in s.classes)
    if share < 0.9 and 0 < room < 2 * need:
        premise = "The KV cache may be too small for these requests. Only if nothing else shares the GPU."
        yield Tip("engine.gpu-memory-utilization", [0.9], premise, 65)
