"""A study: an engine, a workload, a goal and knobs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perwatt.records.load import (
    DEFAULT_DURATION_S,
    DEFAULT_STALL_S,
    DEFAULT_WARMUP_S,
    Count,
    Load,
    Positive,
    Rate,
    RequestClass,
)
from perwatt.records.secret import Secret
from perwatt.records.units import Share

EngineKind = Literal["vllm", "llama.cpp", "sglang"]
DEFAULT_BUDGET_S = 7200.0


class Target(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What serves the requests: exactly one of `command`, `url` and `simulate`."""

    command: tuple[str, ...] = ()  # with `simulate`, the command whose flags are the simulated baseline
    file: str | None = None  # FILE[:NAME], the deployment file that `command` was read from
    files: dict[str, str] = {}  # what that file holds for the command to mount, by name
    secrets: tuple[Secret, ...] = ()  # what that file gives the command that is never stored
    url: str | None = None
    simulate: str | None = None  # GPU[:COUNT], where GPU is a profile's name or file
    nodes: Annotated[int, Meta(ge=1, le=64)] = 1  # the hosts that one engine's GPUs are spread over
    # Those that share the load in a simulation. None stands for all that `file` has, if the GPUs hold them, or else 1.
    replicas: Annotated[int, Meta(ge=1, le=512)] | None = None
    model: str | None = None
    kind: EngineKind | None = None
    tokenizer: str | None = None
    start_timeout_s: float = 1200.0


class Study(Struct, frozen=True, kw_only=True, omit_defaults=True):
    engine: Target
    workload: dict[str, RequestClass]
    goal: str | None = None  # None: energy where it can be measured, else throughput
    tolerance: Share = 0.10
    min_gain: Share = 0.02
    duration_s: float | None = None
    requests: Count | None = None
    warmup_s: float | None = None  # None, here and for the duration: as long as the workload needs
    settle_s: float = 0.0  # warm up for at most this much longer, until the GPUs' temperature levels off
    stall_s: float = DEFAULT_STALL_S
    budget_s: float | None = None  # None: DEFAULT_BUDGET_S, which a simulated study extends until it is settled
    seed: Annotated[int, Meta(ge=0)] = 0
    processes: Annotated[int, Meta(ge=1, le=256)] | None = None
    knobs: dict[str, list[Any]] = {}  # `default` is always among a knob's values, listed or not
    draft: str | None = None  # a draft head that tune may use, by its Hugging Face id or its folder
    quantize: bool = False  # whether tune may lower the precision of the weights and the cache
    settings: dict[str, Any] = {}  # for `bench`: one value for each knob that it sets
    gpus: tuple[str, ...] = ()  # indexes or UUIDs, or just `none`; empty finds the engine's own
    dcgm: tuple[str, ...] = ()  # dcgm-exporter URLs of other hosts
    price_per_kwh: Positive | None = None
    price_per_gpu_hour: Positive | None = None
    peak_rate: Rate | None = None  # requests a second, of all classes together
    headroom: Share = 0.25  # A recipe must hold this far above the peak: about a busy day's excess over a usual one.
    ray: str | None = None  # the head's HOST:PORT, or auto
    trials_per_node: Annotated[int, Meta(ge=1, le=64)] = 1
    gpu_control: bool | None = None  # None: real GPUs are left alone, and simulated ones are set
    allow_live: bool = False

    @property
    def load(self) -> Load:
        counted = self.requests or any(
            request_class.trace or request_class.requests for request_class in self.workload.values()
        )
        return Load(
            classes=self.workload,
            duration_s=self.duration_s or (None if counted else DEFAULT_DURATION_S),
            requests=self.requests,
            warmup_s=DEFAULT_WARMUP_S if self.warmup_s is None else self.warmup_s,
            seed=self.seed,
            stall_s=self.stall_s,
            processes=self.processes,
        )
