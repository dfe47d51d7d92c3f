"""All that was seen of one machine. It holds no prompts, so it can be shared."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from perwatt.analysis.engine_state import EngineState, engine_state
from perwatt.analysis.gpu_state import GpuState, gpu_states
from perwatt.engines.defaults import typed
from perwatt.engines.known import ENGINES
from perwatt.knobs.families import is_pace
from perwatt.records.diagnosis import Benchmark
from perwatt.records.engine import EngineHistory
from perwatt.records.finding import Finding
from perwatt.records.gpu import GpuHistory
from perwatt.records.run import Run
from perwatt.records.study import EngineKind
from perwatt.records.summary import Summary
from perwatt.records.units import parse_seconds

# What one line of a log gave away.
Sign = Literal["forced-kernel", "no-native-fp8", "mamba-cache", "cut-prompt", "stalled-workers"]
# The only variables that are kept. None of them can hold a secret.
_TELLING_VARIABLES = re.compile(
    r"CUDA_LAUNCH_BLOCKING|VLLM_(?:TRACE_FUNCTION|USE_RUST_FRONTEND|SLEEP_WHEN_IDLE)|OLLAMA_(?:NUM_PARALLEL|CONTEXT_LENGTH)"
)


class Launch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How an engine is started."""

    engine: EngineKind | None = None
    version: str | None = None
    model: str | None = None
    flags: dict[str, Any] | None = None  # None where the command is unknown
    repeated: list[str] = []  # flags given twice, with different values
    refused: list[str] = []  # flags that its log says it does not know
    started: bool = False  # the engine is known to have accepted these flags
    paced: bool | None = None  # by its command or its log
    pace_obstacle: str | None = None  # why its command can't be paced, as a sentence
    variables: dict[str, str] = {}
    unversioned_image: bool = False  # Its tag pins a version of the engine, but does not say which.
    repeats_entry_point: str | None = None  # the start of its arguments, if the image's entry point already says that
    is_ollama: bool = False

    @staticmethod
    def telling(variables: Mapping[str, str]) -> dict[str, str]:
        """Those of an engine's variables that a rule reads."""
        plain = {name: value for name, value in variables.items() if re.fullmatch(r"\w{1,9}", value)}
        return {name: value for name, value in plain.items() if _TELLING_VARIABLES.fullmatch(name)}

    def updated(self, other: "Launch") -> "Launch":
        """What `other` knows comes first, but the version of an engine that ran outranks a guess."""
        flagged = self if other.flags is None and self.engine else other
        version = (self.version if self.started else None) or other.version or self.version
        paced = self.paced if other.paced is None or (self.started and self.paced is not None) else other.paced
        return replace(
            flagged,
            engine=other.engine or self.engine,
            version=version,
            model=other.model or self.model,
            paced=paced,
            variables=self.variables | other.variables,
            is_ollama=self.is_ollama or other.is_ollama,
        )

    def number(self, flag: str | None) -> float | None:
        value = typed((self.flags or {}).get(flag or ""))
        return value if type(value) in (int, float) and 0 < value < 1e12 else None

    def has(self, flag: str) -> bool:
        return (self.flags or {}).get(flag, False) is not False

    def is_on(self, variable: str) -> bool:
        return self.variables.get(variable, "").lower() in ("1", "true")

    @property
    def slots_flag(self) -> str:
        """The flag that limits how many requests run at once. From vLLM 0.31, a second one may admit fewer."""
        usual, active = ENGINES[self.engine or "vllm"].slots_flag, "max-num-active-seqs"
        return active if 0 < (self.number(active) or 0) < (self.number(usual) or 1e12) else usual

    @property
    def slots(self) -> float | None:
        return self.number(self.slots_flag)

    @property
    def tensor_parallel(self) -> float | None:
        return self.number(ENGINES[self.engine or "vllm"].tensor_parallel_flag)

    @property
    def data_parallel(self) -> float:
        return self.number("data-parallel-size") or self.number("dp-size") or 1


class Crash(Struct, frozen=True, kw_only=True):
    cause: str  # from the log
    died: bool = True  # an engine may outlive a lack of memory
    out_of_memory: bool = False
    restarted: bool = False


class Offload(Struct, frozen=True, kw_only=True):
    """How much of one model was loaded onto the GPU."""

    gpu_share: float
    text: str


class ProcessUse(Struct, frozen=True, kw_only=True):
    name: str
    role: Literal["frontend", "engine"]
    cpu_share: float  # of one core


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The timing of a request that we sent."""

    sent_s: float
    first_token_s: float
    prompt_tokens: int = 0  # that had to be computed
    urgency: float = 0  # its priority, turned so that higher goes first on any engine
    ttft_slo_s: float | None = None
    warm_up: bool = False  # it may block others, but its own wait is no part of the result


class Evidence(Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    machine: str = ""
    gpus: list[GpuHistory] = []
    engines: list[EngineHistory] = []
    processes: list[ProcessUse] = []
    launch: Launch = Launch()
    other_launches: dict[str, Launch] = {}  # by name, where a deployment file starts several engines
    crashes: list[Crash] = []
    gpu_faults: list[str] = []  # what nvidia-smi says is broken, in our words
    offloads: list[Offload] = []
    signs: dict[Sign, str] = {}  # each with the name or the number that its line gave
    responses: dict[int, int] = {}  # how many of each HTTP status the server gave
    error_lines: int = 0  # in its log, and of no kind that we know
    metrics_hidden: bool = False  # the server answered, without the engine's own series
    ttft_counts: list[tuple[float, float]] = []  # the engine's histogram: requests up to each time
    benchmark: Benchmark | None = None
    requests: list[Request] = []
    probed: bool = False  # the requests are our probe's, not the user's traffic
    in_flight: float | None = None  # the requests that the client says it kept open
    chosen: dict[str, Any] | None = None  # where perwatt sent the load, the settings in force; else None
    # Of our own load's prompt tokens on several replicas, the shares that were cached and that could have been.
    cache_use: tuple[float, float] | None = None
    open_loop: bool = False  # perwatt sent all of the load at a rate or from a trace
    # The run that perwatt has just measured. It holds request headers and errors, so it is never saved as evidence.
    run: Run | None = None
    summary: Summary | None = None
    carried: list[Finding] = []  # Findings from when a stored result was measured.
    simulated: bool = False
    same_time: bool = False  # GPUs and engine were watched together, on one clock
    # What the user told us.
    model: str | None = None
    tokens_per_s: float | None = None
    link_gbps: float | None = None
    profile: str | None = field(default=None, name="card")  # a profile, as GPU[:COUNT]

    @cached_property
    def gpu_states(self) -> list[GpuState]:
        return gpu_states(self.gpus)

    @cached_property
    def engine(self) -> EngineState | None:
        """All replicas added up."""
        return engine_state(self.engines)

    @property
    def own_load(self) -> bool:
        """The load and the settings were chosen on purpose, so what follows from them is no fault."""
        return self.chosen is not None

    @cached_property
    def pace_s(self) -> float | None:
        """The slowest pace in force, where that is known."""
        if self.chosen is not None and (asked := [v for knob, v in self.chosen.items() if is_pace(knob)]):
            return max(parse_seconds(value, "pace") for value in asked)
        return max((e.samples[-1].pace_s for e in self.engines if e.samples and e.samples[-1].pace_s), default=None)

    @property
    def is_paced(self) -> bool:
        gauged = any(e.samples and e.samples[-1].pace_s is not None for e in self.engines)
        return bool(self.pace_s or (self.launch.paced and not gauged))

    @cached_property
    def working_utilization_pct(self) -> float | None:
        """Over the GPUs that had work, while they had it."""
        values = [gpu.working_utilization_pct for gpu in self.gpu_states if gpu.working_utilization_pct is not None]
        return sum(values) / len(values) if values else None


def joined(machines: Sequence[Evidence]) -> Evidence:
    """Several machines as one deployment. What is known once is taken from the first that has it."""
    if len(machines) == 1:
        return machines[0]
    served = next((machine for machine in machines if machine.engines), machines[0])
    return replace(
        served,
        machine="",
        gpus=[gpu for machine in machines for gpu in machine.gpus],
        processes=[process for machine in machines for process in machine.processes],
        engines=[replace(e, name=f"{machine.machine} {e.name}") for machine in machines for e in machine.engines],
        launch=next((machine.launch for machine in machines if machine.launch.engine), served.launch),
        benchmark=next((machine.benchmark for machine in machines if machine.benchmark), None),
        same_time=all(machine.same_time for machine in machines),
    )
