"""The flags of `vllm serve` that the simulator models, read from a command's text or from a knob's value."""

import json
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from perwatt.records.errors import InputError
from perwatt.records.settings import format_value
from perwatt.sim.flag_values import length, one_of, share, switch, whole

MAX_DRAFT_TOKENS = 32  # the limits are far above real use, and keep a typo from stalling a run
MAX_PROCESSES = 512
# vLLM's methods of speculation, and the kind of drafter that each is simulated as.
_DRAFTERS = dict.fromkeys(("ngram", "ngram_gpu", "suffix"), "ngram") | {"mtp": "mtp", "draft_model": "draft_model"}
_DRAFTERS |= dict.fromkeys(("eagle", "eagle3", "dflash", "dspark"), "eagle")
# Those of the first line quantize 16-bit weights as they load. For the rest, the checkpoint gives the precision.
QUANTIZATIONS = """fp8 fp8_per_tensor fp8_per_block fp8_per_channel mxfp8 int8_per_channel_weight_only nvfp4_per_token
    awq awq_marlin auto_awq gptq gptq_marlin auto_gptq auto_round auto-round inc moe_wna16 mxfp4 gpt_oss_mxfp4
    modelopt modelopt_fp4 modelopt_fp8 modelopt_mxfp8 modelopt_mixed compressed-tensors quark torchao bitsandbytes
    deepseek_v4_fp8 fbgemm_fp8""".split()  # noqa: SIM905
KV_VALUE_BYTES = dict.fromkeys(("auto", "bfloat16", "float16"), 2.0)
KV_VALUE_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head"), 1.0)


class Speculation(Struct, frozen=True):
    method: str  # ngram, mtp, eagle or draft_model
    tokens: int
    on_cpu: bool = False  # Such drafts need the last step's tokens, which rules out async scheduling.
    model: str | None = None  # a whole small model that drafts
    by_batch: tuple[tuple[int, int], ...] = ()  # from each batch size on, the draft length


class EngineArgs(Struct, frozen=True, kw_only=True):
    """None is a default that depends on the GPU or the model."""

    api_server_count: int | None = None
    async_scheduling: bool | None = None
    data_parallel_size: int = 1
    enable_chunked_prefill: bool = True
    enable_expert_parallel: bool = False
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    gpu_memory_utilization: float = 0.92
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    long_prefill_token_threshold: int = 0
    max_cudagraph_capture_size: int | None = None
    max_model_len: int | None = None  # -1: as much as fits
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    num_gpu_blocks_override: int | None = None
    performance_mode: str = "balanced"
    quantization: str | None = None
    scheduling_policy: str = "fcfs"
    speculative_config: Speculation | None = None
    stream_interval: int = 1
    tensor_parallel_size: int = 1
    # The rest are no flags of vLLM's. They say where SGLang differs.
    ranks_share_experts: bool = True
    fits_itself: bool = False  # It lowers the context and the batch to what the cache holds, where vLLM would refuse.
    high_priority_first: bool = False


PREFILL_GRAPH = "compilation-config.max_prefill_cudagraph_capture_tokens"  # the newer name of the largest graph


def read_args(flags: Mapping[str, Any]) -> EngineArgs:
    """`flags` are by long name. Those that are not modelled are passed over."""
    joined: dict[str, Any] = {}
    for flag, value in flags.items():
        name, _, key = ("max-cudagraph-capture-size" if flag == PREFILL_GRAPH else flag).partition(".")
        if name in FLAGS:  # `--speculative-config.method mtp` is one key of that flag's JSON.
            joined[name] = _object(joined.get(name)) | {key.replace("-", "_"): value} if key else value
    return EngineArgs(**{flag.replace("-", "_"): read_flag(flag, value, FLAGS) for flag, value in joined.items()})


def read_flag(flag: str, value: Any, readers: Mapping[str, Callable[[Any], Any]]) -> Any:
    try:
        return readers[flag](value)
    except ValueError as error:
        raise InputError(f"engine.{flag}={format_value(value):.200}: {error}") from None


def _speculation(value: Any) -> Speculation:
    config = _object(value)
    if "num_speculative_tokens" not in config or not {"method", "model"} & config.keys():
        raise ValueError("write it like {method: ngram, num_speculative_tokens: 2}.")
    model = str(config.get("model") or "")
    # Without a method, vLLM goes by the draft's name.
    named = next((word for word in ("ngram", "eagle", "dflash", "dspark") if word in model.lower()), "draft_model")
    method = str(config.get("method") or named)
    method = one_of(*_DRAFTERS)("mtp" if method.endswith("_mtp") else method)
    if method == "draft_model" and not model:
        raise ValueError("the method draft_model needs a model.")
    tokens = whole(1, MAX_DRAFT_TOKENS)(config["num_speculative_tokens"])
    return Speculation(
        method=_DRAFTERS[method],
        tokens=tokens,
        on_cpu=method in ("ngram", "suffix"),
        model=model if method == "draft_model" else None,
        by_batch=_drafts_by_batch(config.get("num_speculative_tokens_per_batch_size"), tokens),
    )


def _drafts_by_batch(value: Any, most: int) -> tuple[tuple[int, int], ...]:
    if value is None:
        return ()
    try:
        ranges = sorted(msgspec.convert(_parsed(value), list[tuple[int, int, int]]))
    except msgspec.ValidationError:
        ranges = []
    apart = all(before[1] < after[0] for before, after in pairwise(ranges))
    if not ranges or ranges[0][0] != 1 or not apart or any(last < first or n < 0 for first, last, n in ranges):
        raise ValueError(
            "num_speculative_tokens_per_batch_size takes ranges from 1 on, like [[1, 32, 3], [33, 64, 0]]."
        )
    return tuple((first, min(most, tokens)) for first, _, tokens in ranges)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _object(value: Any) -> dict[str, Any]:
    return parsed if isinstance(parsed := _parsed(value), dict) else {}


FLAGS: dict[str, Callable[[Any], Any]] = {
    "api-server-count": whole(1, MAX_PROCESSES),
    "async-scheduling": switch,
    PREFILL_GRAPH: whole(1),
    "data-parallel-size": whole(1, MAX_PROCESSES),
    "enable-chunked-prefill": switch,
    "enable-expert-parallel": switch,
    "enable-prefix-caching": switch,
    "enforce-eager": switch,
    "gpu-memory-utilization": share,
    "kv-cache-dtype": one_of(*KV_VALUE_BYTES),
    "kv-cache-memory-bytes": whole(1),
    "long-prefill-token-threshold": whole(0),
    "max-cudagraph-capture-size": whole(1),
    "max-model-len": length,
    "max-num-batched-tokens": whole(1),
    "max-num-seqs": whole(1),
    "num-gpu-blocks-override": whole(1),
    "performance-mode": one_of("balanced", "interactivity", "throughput"),
    "quantization": one_of(*QUANTIZATIONS),
    "scheduling-policy": one_of("fcfs", "priority"),
    "speculative-config": _speculation,
    "stream-interval": whole(1),
    "tensor-parallel-size": whole(1, MAX_PROCESSES),
}
