"""Everything that differs between engines. Other code reads these fields, and never tests an engine's name."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, Protocol

from msgspec import Struct

from perwatt.pace.support import Setup
from perwatt.records.study import EngineKind

# Each multiplies the GPUs of one replica, as tensor parallelism does. These are vLLM's names and SGLang's.
SPREADING_FLAGS = (
    "data-parallel-size",
    "dp-size",
    "pipeline-parallel-size",
    "pp-size",
    "prefill-context-parallel-size",
)


class CommandFacts(Protocol):
    """The part of a `Command` that a spec's own functions read."""

    @property
    def program(self) -> tuple[str, ...]: ...

    @property
    def flags(self) -> dict[str, Any]: ...

    @property
    def model(self) -> str | None: ...

    def variable(self, name: str) -> str | None: ...


class Pacing(Struct, frozen=True, kw_only=True):
    """How an engine is paced. `engines/pacing.py` does the part that is the same for all engines."""

    request_field: str  # the object in a request's body that carries the request's own pace
    plugins_variable: str  # If it is set, the engine loads only the plugins that it names.
    # Takes the command, whether the model is a mixture of experts, and whether only streamed requests get the pace.
    setup: Callable[[CommandFacts, bool, bool], Setup]


class EngineSpec(Struct, frozen=True, kw_only=True):
    """Flags are written by their long names, without dashes."""

    kind: EngineKind  # as written in study files, flags and JSON
    name: str  # as written in a sentence

    # How it is started.
    program: str  # a pattern for the words that start it, without their folder
    image: str  # a pattern that matches the names of its container images
    official_image: str  # for a new deployment file; `{tag}` stands for the version
    image_command: tuple[str, ...]  # starts the server in the official image
    drain_flag: str | None = None  # Without these seconds, SIGTERM aborts the replies in flight.
    start_s: float = 120.0  # how long a start is expected to take, until one has been timed
    # Given the version, says why a trial might not run with the same flags as the user's own command.
    baseline_warning: Callable[[CommandFacts, str | None], str | None] | None = None

    # Its flags.
    spellings: dict[str, str]  # other spellings of a flag, dashes included
    joined_spellings: dict[str, str] = {}  # patterns for a flag that is joined to its value, such as -O3
    on_off: tuple[str, ...] = ()  # switches that take `on` or `off`, and have no `--no-` form
    often_tuned: tuple[str, ...]  # a knob that nearly matches one of these is reported as a typo
    defaults: dict[str, Any]  # only those that depend on neither the version nor the GPU
    removed: dict[str, str] = {}  # flag: the version that removed it
    model_flag: str
    needs_model: bool = True  # it can't start unless the command names a model
    model_may_follow_flags: bool = False  # as in `vllm serve --port 8000 MODEL`
    slots_flag: str  # limits the requests that run at once
    usual_slots: int = 256  # assumed when the command does not set `slots_flag`
    tensor_parallel_flag: str | None = None
    memory_share_flag: str | None = None
    share_of_free_memory: bool = False  # The share is of the memory that is free at its start, not of the whole GPU.

    # Its HTTP server.
    host: str = "127.0.0.1"  # the default address
    port: int  # the default port
    port_variable: str | None = None  # holds the port when no flag does
    key_variable: str | None = None  # holds the API key when no flag does
    owned_by: str  # how /v1/models names the engine
    answers_to_any_model: bool = False
    health_path: str = "/health"
    info_path: str  # returns a JSON object that holds the version
    version_key: str = "version"
    context_keys: tuple[str, str] | None = None  # where that object holds the context length of one request
    tokenize_field: str = "prompt"  # holds the text in a request to /tokenize
    template_path: str | None = None  # applies the chat template, where /tokenize does not take messages
    metrics_flag: str | None = None  # without it there is no /metrics
    metrics: dict[str, str]  # series: field of EngineSample

    # Scheduling.
    priorities: dict[str, int] = {}  # the numbers for `high` and `low`; empty if requests have no priority
    priority_switch: str | None = None  # without these words in the command, priorities are ignored
    reverse_priority_flag: str | None = None  # swaps the meaning of high and low numbers
    priority_header: bytes | None = None  # takes a priority on every endpoint
    without_priority: str = ""  # finishes the sentence "A request without a priority ..."
    pacing: Pacing | None = None  # None if the engine can't be paced

    # How it behaves when all is well.
    computes_in_api_process: bool = False  # so a busy core there is not a sign of a slow API server
    leaves_gpus_waiting: bool = False  # so low utilization under load is not a fault


def gpus_each(flags: Mapping[str, Any]) -> int:
    """The number of GPUs that one replica uses."""
    sizes = {flag: str(flags.get(flag)) for flag in ("tensor-parallel-size", "tp-size", *SPREADING_FLAGS)}
    if flags.get("enable-dp-attention"):  # SGLang's data-parallel ranks then share the tensor-parallel group's GPUs.
        del sizes["dp-size"]
    return prod(int(size) for size in sizes.values() if size.isdecimal())
