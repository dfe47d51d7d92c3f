"""What perwatt must know of an engine."""

from collections.abc import Mapping
from math import prod
from typing import Any

from msgspec import Struct

from perwatt.records.study import EngineKind

# Each multiplies the GPUs of one replica, as tensor parallelism does. These are vLLM's names and SGLang's.
SPREADING_FLAGS = ("data-parallel-size", "dp-size", "pipeline-parallel-size", "pp-size")


class EngineSpec(Struct, frozen=True, kw_only=True):
    """Flags are written by their long names, without dashes."""

    kind: EngineKind
    program: str  # a pattern for the words that start it, without their folder
    image: str  # a pattern that is found in the names of its container images
    owned_by: str  # in /v1/models
    port: int  # where it listens when no flag says
    spellings: dict[str, str]  # other spellings of a flag, dashes included
    on_off: tuple[str, ...] = ()  # switches that take `on` or `off`, and have no `--no-` form
    often_tuned: tuple[str, ...]  # a knob that nearly matches one of these is taken for a typing error
    removed: dict[str, str] = {}  # flag: the version that removed it
    model_flag: str
    key_variable: str | None = None  # holds the API key when no flag does
    slots_flag: str  # the most requests that run at once
    tensor_parallel_flag: str | None = None
    memory_share_flag: str | None = None
    share_of_free_memory: bool = False  # That share is of what is free at its start, not of the whole GPU.
    health_path: str = "/health"
    metrics_flag: str | None = None  # without it there is no /metrics
    priorities: dict[str, int] = {}
    metrics: dict[str, str]  # series: field of EngineSample


def gpus_each(flags: Mapping[str, Any]) -> int:
    """The GPUs of one replica."""
    sizes = {flag: str(flags.get(flag)) for flag in ("tensor-parallel-size", "tp-size", *SPREADING_FLAGS)}
    if flags.get("enable-dp-attention"):  # SGLang's ranks then lie inside the tensor-parallel group.
        del sizes["dp-size"]
    return prod(int(size) for size in sizes.values() if size.isdecimal())
