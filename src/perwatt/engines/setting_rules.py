"""What is known of settings without trying them: which can't start, which do nothing, which can change the text."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from perwatt.engines.defaults import changed_flags, flags_under, given, in_force, knows_flags, long_name, since
from perwatt.engines.known import ENGINES
from perwatt.engines.spec import gpus_each
from perwatt.knobs.families import (
    ENGINE,
    ENV,
    PACE_TPOT,
    PACE_UNSTREAMED,
    REPLICAS,
    TENSOR_PARALLEL,
    family_of,
    is_client_priority,
    needs_restart,
)
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, settings_key, without_defaults

SPECULATION_FLAGS = ("spec-", "speculative-")  # prefixes
PRIORITY_SWITCHES = ("engine.scheduling-policy", "engine.enable-priority-scheduling")
# These flags only decide what is computed when and where. Any other flag or variable is taken to change the text.
_KEEPS_TEXT = {
    "vllm": """api-server-count async-scheduling block-size data-parallel-size disable-log-stats enable-chunked-prefill
        enable-log-requests enable-prefix-caching enforce-eager gpu-memory-utilization kv-cache-memory-bytes
        long-prefill-token-threshold max-cudagraph-capture-size max-model-len max-num-batched-tokens max-num-seqs
        performance-mode pipeline-parallel-size scheduling-policy stream-interval tensor-parallel-size
        compilation-config.max_prefill_cudagraph_capture_tokens""",
    "sglang": """attn-dp-size chunked-prefill-size cuda-graph-max-bs cuda-graph-max-bs-decode
        disable-overlap-schedule disable-radix-cache dp-size
        enable-mixed-chunk enable-priority-scheduling max-prefill-tokens max-running-requests mem-fraction-static
        schedule-conservativeness schedule-policy sleep-on-idle stream-interval tp-size""",
    "llama.cpp": """batch-size cache-prompt cache-ram cont-batching ctx-size gpu-layers kv-unified mlock mmap parallel
        poll threads threads-batch threads-http ubatch-size""",
}
_OTHER_KERNELS = """attn-dp-size block-size data-parallel-size disable-radix-cache dp-size enable-prefix-caching
    enforce-eager gpu-layers max-cudagraph-capture-size pipeline-parallel-size tensor-parallel-size tp-size
    compilation-config.max_prefill_cudagraph_capture_tokens"""
# These flags are in no `compute_hash` of vLLM 0.30's config, so changing them reuses the compiled graphs.
_KEEPS_GRAPHS = """api-server-count async-scheduling disable-log-stats enable-chunked-prefill enable-log-requests
    enable-prefix-caching gpu-memory-utilization kv-cache-memory-bytes long-prefill-token-threshold scheduling-policy
    stream-interval"""
_HARMLESS_VARIABLES = ("CUDA_DISABLE_PERF_BOOST", "OMP_NUM_THREADS", "VLLM_CPU_KVCACHE_SPACE", "VLLM_LOGGING_LEVEL")


def changes_text(settings: Settings, facts: RigFacts) -> list[str]:
    harmless = [*map(ENGINE.knob, _KEEPS_TEXT.get(facts.engine or "", "").split()), *map(ENV.knob, _HARMLESS_VARIABLES)]
    changed = [knob for knob in without_defaults(settings) if family_of(knob).may_change_text]
    return [knob for knob in changed if long_name(knob, facts) not in harmless]


def needs_gate(settings: Settings, facts: RigFacts) -> list[str]:
    """The knobs that change the text, and those that should not but run other kernels, which may be faulty."""
    other_kernels = [TENSOR_PARALLEL, *map(ENGINE.knob, _OTHER_KERNELS.split())]
    changing = changes_text(settings, facts)
    return [knob for knob in without_defaults(settings) if knob in changing or long_name(knob, facts) in other_kernels]


def recompiles(knob: str, facts: RigFacts) -> bool:
    """vLLM keeps its compiled graphs under a hash of nearly all its flags and variables."""
    spared = [REPLICAS, *map(ENGINE.knob, _KEEPS_GRAPHS.split())]
    return facts.engine == "vllm" and needs_restart(knob) and long_name(knob, facts) not in spared


def compile_key(settings: Settings, facts: RigFacts) -> str:
    return settings_key({knob: value for knob, value in settings.items() if recompiles(knob, facts)})


def speculates(settings: Settings, facts: RigFacts) -> bool:
    return any(flag.startswith(SPECULATION_FLAGS) for flag in changed_flags(settings, facts))


def runs_speculation(settings: Settings, facts: RigFacts) -> bool:
    """By these settings, or by the command's own flags."""
    return any(flag.startswith(SPECULATION_FLAGS) for flag in flags_under(settings, facts))


def heeds_priority(flags: Mapping[str, Any]) -> bool:
    return flags.get("scheduling-policy") == "priority" or bool(flags.get("enable-priority-scheduling"))


def ignores_priority(settings: Settings, facts: RigFacts) -> bool:
    """Whether the engine is known to ignore the priorities of requests."""
    return not facts.priorities or (knows_flags(facts) and not heeds_priority(flags_under(settings, facts)))


def sends_priority(knob: str) -> bool:
    return knob == "router.priority-below" or is_client_priority(knob)


def inert(settings: Settings, facts: RigFacts, classes: Mapping[str, RequestClass] | None = None) -> set[str]:
    """The knobs that do nothing here. Only `classes` can show that no request carries a priority of its own."""
    chosen = without_defaults(settings)
    senders = set(filter(sends_priority, chosen))
    idle = set(senders) if ignores_priority(settings, facts) else set()
    if classes is not None and not senders and not any(map(_has_own_priority, classes.values())):
        idle.update(PRIORITY_SWITCHES)
    if chosen.get("router.policy", "length") != "length":
        idle.add("router.window")
    if chosen.get("router.policy") in ("affinity", "gather") and chosen.get(REPLICAS, facts.replicas) == 1:
        idle.add("router.policy")
    if PACE_TPOT not in chosen and not any("PERWATT_PACE" in word for word in facts.command):
        idle.add(PACE_UNSTREAMED)
    if facts.engine == "sglang" and not given("speculative-algorithm", settings, facts):
        idle.update(ENGINE.knob(flag) for flag in changed_flags(chosen, facts) if flag.startswith("speculative-"))
    threshold, step = (in_force(f, settings, facts) for f in ("long-prefill-token-threshold", "max-num-batched-tokens"))
    if not facts.flags.get("long-prefill-token-threshold") and (_below(step, threshold) or step == threshold):
        idle.add("engine.long-prefill-token-threshold")
    return {knob for knob in chosen if long_name(knob, facts) in idle}


def invalid(settings: Settings, facts: RigFacts) -> str | None:
    """Why the engine is known to refuse these settings. The user's own command is not judged here."""
    already = set(_refusals({}, facts))
    return next((refusal for refusal in _refusals(settings, facts) if refusal not in already), None)


def gpus_needed(settings: Settings, facts: RigFacts) -> int:
    """The GPUs that one replica needs."""
    return gpus_each(flags_under(settings, facts))


def _has_own_priority(request_class: RequestClass) -> bool:
    # A file of whole requests may hold priorities of its own.
    return bool(request_class.prompts) or any(
        "priority" in name.lower() for name in (*request_class.fields, *request_class.headers)
    )


def _below(small: Any, large: Any) -> bool:
    return isinstance(small, int | float) and isinstance(large, int | float) and small < large


def _refusals(settings: Settings, facts: RigFacts) -> Iterator[str]:
    removed = ENGINES[facts.engine].removed if facts.engine else {}
    for flag in changed_flags(settings, facts):
        gone = flag in removed and facts.version and since(facts, *map(int, removed[flag].split(".")))
        if gone and given(flag, settings, facts) is not None:
            yield f"--{flag} was removed in version {removed[flag]}."
    # A command that needs more GPUs than we see has the rest on other hosts.
    if gpus_needed({}, facts) <= len(facts.gpus) < (needed := gpus_needed(settings, facts)):
        yield f"One replica would need {needed} GPUs, and there are {len(facts.gpus)}."
    if facts.engine == "vllm":
        yield from _vllm_refusals(settings, facts)
    if facts.engine == "sglang" and given("enable-priority-scheduling", settings, facts):
        policy, recent = given("schedule-policy", settings, facts), facts.version and since(facts, 1, 0)
        if policy not in (None, "fcfs", "lof") and not (recent and policy in ("lpm", "shortest-prefill-first")):
            yield f"SGLang refuses priority scheduling with the schedule policy {policy}."
    if facts.engine == "sglang":
        yield from _sglang_speculation_refusals(settings, facts)
    if facts.engine == "llama.cpp":
        values = in_force("cache-type-v", settings, facts)
        if str(values).startswith(("q", "iq")) and in_force("flash-attn", settings, facts) == "off":
            yield "llama.cpp can't quantize the V cache with flash attention off."


def _sglang_speculation_refusals(settings: Settings, facts: RigFacts) -> Iterator[str]:
    algorithm, head, steps, branches, tokens = (
        given(f"speculative-{name}", settings, facts)
        for name in ("algorithm", "draft-model-path", "num-steps", "eagle-topk", "num-draft-tokens")
    )
    if algorithm in ("EAGLE3", "STANDALONE") and not head:
        yield f"SGLang needs speculative-draft-model-path for {algorithm}."
    if algorithm in ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE") and steps is None and (branches or tokens):
        yield "SGLang takes speculative-eagle-topk and speculative-num-draft-tokens only with speculative-num-steps."
    if algorithm in ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE") and steps and not (branches and tokens):
        yield "With speculative-num-steps, SGLang also needs speculative-eagle-topk and speculative-num-draft-tokens."
    varied = {"speculative-num-steps", "speculative-num-draft-tokens"} <= changed_flags(settings, facts).keys()
    if varied and branches == 1 and isinstance(steps, int) and tokens != steps + 1:
        yield "With speculative-eagle-topk 1, SGLang replaces speculative-num-draft-tokens by the steps plus one."


def _vllm_refusals(settings: Settings, facts: RigFacts) -> Iterator[str]:
    step, context = in_force("max-num-batched-tokens", settings, facts), given("max-model-len", settings, facts)
    # Recent versions cut their own default for the sequences down to the step, but never a number that was given.
    sequences = (given if since(facts, 0, 11) else in_force)("max-num-seqs", settings, facts)
    unchunked = given("enable-chunked-prefill", settings, facts) is False and since(facts, 0, 11)
    if _below(step, sequences) and not unchunked:
        yield f"vLLM needs max-num-batched-tokens ({step}) to be at least max-num-seqs ({sequences})."
    if unchunked and _below(given("max-num-batched-tokens", settings, facts), context):
        yield f"Without chunked prefill, vLLM needs max-num-batched-tokens ({step}) to reach max-model-len ({context})."
    threshold = in_force("long-prefill-token-threshold", settings, facts)
    if _below(0, context) and _below(context, threshold):
        yield f"vLLM refuses a long-prefill-token-threshold ({threshold}) above max-model-len ({context})."
    if given("async-scheduling", settings, facts) is True:
        method = _speculation_method(given("speculative-config", settings, facts))
        # From 0.33 on, only the older model runner refuses any, and the command does not say which will run.
        refused = method in ("ngram", "suffix", "medusa") and not since(facts, 0, 33)
        if refused or (method and not since(facts, 0, 11)):
            yield f"vLLM refuses async scheduling together with {method} speculation."
        if _below(1, given("pipeline-parallel-size", settings, facts)) and not since(facts, 0, 11):
            yield "This vLLM refuses async scheduling together with pipeline parallelism."


def _speculation_method(config: Any) -> str | None:
    try:
        parsed = msgspec.json.decode(config) if isinstance(config, str) else config
    except msgspec.DecodeError:
        return None
    return parsed.get("method") if isinstance(parsed, dict) else None
