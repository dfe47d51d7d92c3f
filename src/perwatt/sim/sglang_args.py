"""SGLang's main flags, as the arguments of the simulated engine. Its scheduler is vLLM's all the same."""

from collections.abc import Callable, Mapping
from typing import Any

from perwatt.hardware.gpus import Profile
from perwatt.records.errors import Crashed
from perwatt.sim import engine_args
from perwatt.sim.engine_args import MAX_DRAFT_TOKENS, MAX_PROCESSES, EngineArgs, Speculation, read_flag
from perwatt.sim.flag_values import length, one_of, share, switch, whole

USUAL_REQUESTS, SPECULATING_REQUESTS = 2048, 48  # that may run at once
USUAL_DRAFTS = 3
WORKING_SHARE = 0.03  # of the memory. mem-fraction-static is for weights and cache alone, and vLLM's share holds more.
_DRAFTERS = {"NEXTN": "mtp", "NGRAM": "ngram", "STANDALONE": "draft_model"}
_DRAFTERS |= dict.fromkeys(("EAGLE", "EAGLE3", "DFLASH"), "eagle")

FLAGS: dict[str, Callable[[Any], Any]] = {
    "attn-dp-size": whole(1, MAX_PROCESSES),
    "chunked-prefill-size": length,
    "context-length": whole(1),
    "cuda-graph-max-bs": whole(1),
    "cuda-graph-max-bs-decode": whole(1),
    "disable-cuda-graph": switch,
    "disable-overlap-schedule": switch,
    "disable-radix-cache": switch,
    "dp-size": whole(1, MAX_PROCESSES),
    "enable-dp-attention": switch,
    "enable-priority-scheduling": switch,
    "ep-size": whole(1, MAX_PROCESSES),
    "kv-cache-dtype": one_of("bf16", *engine_args.KV_VALUE_BYTES),
    "max-running-requests": whole(1),
    "mem-fraction-static": share,
    "quantization": one_of("w8a8_fp8", "w8a8_int8", *engine_args.QUANTIZATIONS),
    "schedule-low-priority-values-first": switch,
    "speculative-algorithm": lambda value: one_of(*_DRAFTERS)(str(value).upper()),
    "speculative-draft-model-path": str,
    "speculative-eagle-topk": whole(1),
    "speculative-num-draft-tokens": whole(1),
    "speculative-num-steps": whole(1, MAX_DRAFT_TOKENS),
    "stream-interval": whole(1),
    "tp-size": whole(1, MAX_PROCESSES),
}


def read_args(flags: Mapping[str, Any], gpu: Profile) -> EngineArgs:
    """`flags` are by long name. Those that are not modelled are passed over."""
    given = {flag: read_flag(flag, value, FLAGS) for flag, value in flags.items() if flag in FLAGS}
    gpus, copies = given.get("tp-size", 1), given.get("dp-size", 1)
    # Data-parallel attention divides the tensor-parallel GPUs into ranks, which share the experts.
    ranks = given.get("attn-dp-size", copies if given.get("enable-dp-attention") else 1)
    if gpus % ranks:
        raise Crashed(f"tp-size ({gpus}) must be a multiple of the {ranks} ranks of data-parallel attention.")
    drafts, chunk = _speculation(given), given.get("chunked-prefill-size") or _usual_chunk(gpu)
    requests = given.get("max-running-requests") or (SPECULATING_REQUESTS if drafts else USUAL_REQUESTS)
    graph_requests = given.get("cuda-graph-max-bs-decode") or given.get("cuda-graph-max-bs")
    static_share = given.get("mem-fraction-static")
    return EngineArgs(
        tensor_parallel_size=gpus // ranks,
        data_parallel_size=ranks if ranks > 1 else copies,
        ranks_share_experts=ranks > 1,
        enable_expert_parallel=given.get("ep-size", 1) > 1,
        async_scheduling=False if given.get("disable-overlap-schedule") else None,
        enable_chunked_prefill=chunk > 0,
        max_num_batched_tokens=chunk if chunk > 0 else None,
        max_num_seqs=min(requests, chunk) if chunk > 0 else requests,
        max_model_len=given.get("context-length", -1),
        fits_itself=True,
        enable_prefix_caching=not given.get("disable-radix-cache"),
        enforce_eager=given.get("disable-cuda-graph", False),
        max_cudagraph_capture_size=graph_requests and graph_requests * (1 + (drafts.tokens if drafts else 0)),
        gpu_memory_utilization=min(1.0, static_share + WORKING_SHARE) if static_share else 0.9,
        kv_cache_dtype=given.get("kv-cache-dtype", "auto").replace("bf16", "auto"),
        quantization=given.get("quantization"),
        scheduling_policy="priority" if given.get("enable-priority-scheduling") else "fcfs",
        high_priority_first=not given.get("schedule-low-priority-values-first"),
        speculative_config=drafts,
        stream_interval=given.get("stream-interval", 1),
    )


def _usual_chunk(gpu: Profile) -> int:
    return next((tokens for below, tokens in ((20, 2048), (60, 4096), (160, 8192)) if gpu.memory_gib < below), 16384)


def _speculation(given: Mapping[str, Any]) -> Speculation | None:
    """A tree of drafts is taken as one chain of its depth."""
    if not (algorithm := given.get("speculative-algorithm")):
        return None
    method, draft = _DRAFTERS[algorithm], given.get("speculative-draft-model-path")
    if algorithm == "EAGLE" and not draft:  # That is how SGLang's recipes ask for a model's own MTP head.
        method = "mtp"
    if method in ("eagle", "draft_model") and not draft:
        raise Crashed(f"SGLang needs speculative-draft-model-path for {algorithm}.")
    tokens = given.get("speculative-num-steps", USUAL_DRAFTS)
    return Speculation(method, tokens, on_cpu=method == "ngram", model=draft if method == "draft_model" else None)
