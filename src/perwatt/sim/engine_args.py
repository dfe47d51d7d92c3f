"""The flags of `vllm serve` that the simulator models, read from a command's text or from a knob's value."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.settings import format_value

MAX_DRAFT_TOKENS = 32  # the limits are far above real use, and keep a typo from stalling a run
MAX_PROCESSES = 512
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30, "": 1}


class Speculation(Struct, frozen=True):
    method: str  # ngram, mtp or eagle
    tokens: int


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


def read_args(flags: Mapping[str, Any]) -> EngineArgs:
    """`flags` are by long name. Those that are not modelled are passed over."""
    return EngineArgs(**{flag.replace("-", "_"): read_flag(flag, flags[flag]) for flag in flags if flag in FLAGS})


def read_flag(flag: str, value: Any) -> Any:
    try:
        return FLAGS[flag](value)
    except ValueError as error:
        raise InputError(f"engine.{flag}={format_value(value):.200}: {error}") from None


def _whole(least: int, most: float = 1e15) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9}(?=[kmg]))?)([kmgKMG]?)", str(value))
        if not match or not least <= (number := round(float(match[1]) * _SUFFIXES[match[2]])) <= most:
            raise ValueError(f"give a whole number from {least}{f' to {most}' if most < 1e15 else ' up'}.")
        return number

    return read


def _length(value: Any) -> int:
    return -1 if str(value) in ("auto", "-1") else _whole(1)(value)


def _share(value: Any) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", str(value)) or not 0 < float(value) <= 1:
        raise ValueError("give a number above 0 and at most 1.")
    return float(value)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give true or false.")
    return value


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"the simulator does not model this value. {did_you_mean(value, choices)}")
        return str(value)

    return read


def _speculation(value: Any) -> Speculation:
    try:
        config = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or not {"method", "num_speculative_tokens"} <= config.keys():
        raise ValueError("write it like {method: ngram, num_speculative_tokens: 2}.")
    method = str(config["method"])
    method = _one_of("ngram", "mtp", "eagle", "eagle3")("mtp" if method.endswith("_mtp") else method)
    return Speculation(method.removesuffix("3"), _whole(1, MAX_DRAFT_TOKENS)(config["num_speculative_tokens"]))


FLAGS: dict[str, Callable[[Any], Any]] = {
    "api-server-count": _whole(1, MAX_PROCESSES),
    "async-scheduling": _switch,
    "data-parallel-size": _whole(1, MAX_PROCESSES),
    "enable-chunked-prefill": _switch,
    "enable-expert-parallel": _switch,
    "enable-prefix-caching": _switch,
    "enforce-eager": _switch,
    "gpu-memory-utilization": _share,
    "kv-cache-dtype": _one_of("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
    "kv-cache-memory-bytes": _whole(1),
    "long-prefill-token-threshold": _whole(0),
    "max-cudagraph-capture-size": _whole(1),
    "max-model-len": _length,
    "max-num-batched-tokens": _whole(1),
    "max-num-seqs": _whole(1),
    "num-gpu-blocks-override": _whole(1),
    "performance-mode": _one_of("balanced", "throughput"),
    "quantization": _one_of("fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "mxfp4", "modelopt_fp4"),
    "scheduling-policy": _one_of("fcfs", "priority"),
    "speculative-config": _speculation,
    "stream-interval": _whole(1),
    "tensor-parallel-size": _whole(1, MAX_PROCESSES),
}
