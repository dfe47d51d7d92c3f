"""A rig of simulated GPUs under a simulated engine, on a virtual clock."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from perwatt.engines.command import Command, command_of, parse_command
from perwatt.engines.defaults import flags_under, replica_count
from perwatt.engines.flags import flag_name
from perwatt.engines.known import SIMULATED_ENGINE, spec_of
from perwatt.engines.pacing import is_paced, pace_field_of, pacing_obstacle, setup_of
from perwatt.engines.refusals import check_starts
from perwatt.engines.spec import EngineSpec, gpus_each
from perwatt.gpu import knobs as gpu_knobs
from perwatt.hardware.gpus import GainError, find_gpus
from perwatt.hardware.models import find_model
from perwatt.hardware.shape import ModelShape
from perwatt.inputs.yaml_values import read_yaml
from perwatt.knobs.families import (
    CLOCK,
    ENGINE,
    FAMILIES,
    IDLE_SWITCH,
    IDLE_VARIABLE,
    LAYOUT,
    PACE_TPOT,
    POWER_LIMIT,
    ROUTER,
    TENSOR_PARALLEL,
    family_of,
    is_pace,
    restart_key,
    short_name,
)
from perwatt.knobs.pace import paces_unstreamed, server_pace_s
from perwatt.knobs.requests import with_client_settings
from perwatt.pace.options import PACE_VARIABLE, UNSTREAMED_VARIABLE
from perwatt.pace.rule import period_of
from perwatt.pace.support import Setup, obstacle
from perwatt.records.errors import Crashed, InputError, OutOfTime, did_you_mean
from perwatt.records.fidelity import Continuation, TokenPrompt
from perwatt.records.load import Load
from perwatt.records.note import Note
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Progress, Run
from perwatt.records.settings import DEFAULT, UNSET, Settings, without_defaults
from perwatt.records.study import Study, Target
from perwatt.router import config as router_config
from perwatt.sim import engine_args, sglang_args
from perwatt.sim.cache_size import TooManySequences
from perwatt.sim.cluster import gpus_of
from perwatt.sim.engine_args import MAX_PROCESSES, read_flag
from perwatt.sim.run import simulate
from perwatt.sim.startup import START_S, VERSION, ClusterConfig, Machine, start_up
from perwatt.sim.steered import SteeredRun

FAILED_START_S = 20.0  # vLLM refuses its flags once it has imported its libraries
SMALLEST_FITTED = 6.5e9  # parameters
# A command's flags that have no bearing on time or power.
_PLUMBING = """api-key chat-template config disable-log-requests disable-log-stats download-dir enable-auto-tool-choice
    enable-log-requests host model port reasoning-parser revision seed served-model-name swap-space tokenizer
    tool-call-parser trust-remote-code uvicorn-log-level nnodes node-rank master-addr distributed-executor-backend
    middleware enable-metrics log-level model-path tokenizer-path dist-init-addr random-seed"""
_MODELLED = {"vllm": engine_args.FLAGS, "sglang": sglang_args.FLAGS}


class SimulatedRig:
    def __init__(self, study: Study, machine: Machine | None = None) -> None:
        """If given, `machine` is used in place of the GPUs that the study names."""
        target, self._price = study.engine, study.price_per_kwh
        self._gpu_control = study.gpu_control
        self._machine = machine or _machine(target)
        self._command = command = command_of(target)
        self._spec = command.spec if command else spec_of(target.kind)
        if self._spec.kind not in _MODELLED:
            raise InputError(f"The simulator takes vLLM's and SGLang's commands, not those of {self._spec.name}.")
        self._readers = _MODELLED[self._spec.kind]
        config_notes = _check_config(command) + check_starts(command) if command else []
        name = _model_name(target, command)
        self._model = find_model(name)
        self._no_pace = command and pacing_obstacle(command, has_experts=bool(self._model.experts))
        if self._no_pace and self._no_pace.code in ("pooling", "diffusion"):
            raise InputError(f"The simulator models only servers that decode token by token. {self._no_pace.text}")
        self._clock_s, self._deadline_s = 0.0, math.inf
        self._settings: Settings = {}
        self._started: tuple[object, ClusterConfig] | None = None
        flags = command.flags if command else _usual_flags(self._machine, self._model, self._spec)
        self.facts = self._facts(target, name, flags)
        self.facts.notes.extend(config_notes)
        with suppress(Crashed):  # `apply` will say why
            self.facts = replace(self.facts, restart_s=self._start_up({}).start_s)

    def check(self, knob: str, values: Sequence[Any]) -> None:
        family, name = family_of(knob), short_name(knob)
        values = [value for value in values if value != DEFAULT]
        if is_pace(knob) and self._no_pace:
            raise InputError(f"{knob}: {self._no_pace.text}")
        if family.acts_on == "router":
            router_config.check_knob(knob, values)
        elif family.acts_on == "gpus":
            for value in values:
                gpu_knobs.check_value(knob, value, self.facts.gpus)
        elif family is ENGINE and self._models(flag := flag_name(self._spec, name)):
            for value in values:
                if value != UNSET and flag in self._readers:  # One key of a JSON flag is read with the rest.
                    read_flag(flag, value, self._readers)
        elif family is LAYOUT and name in LAYOUT.knobs:
            if not all(type(value) is int and 1 <= value <= MAX_PROCESSES for value in values):
                raise InputError(f"{knob} takes whole numbers from 1 to {MAX_PROCESSES}.")
        elif family.acts_on == "engine" and knob != IDLE_SWITCH:
            modelled = list(map(ENGINE.knob, self._readers))
            near = did_you_mean(knob, modelled) if family is ENGINE else f"Its engine knobs are {', '.join(modelled)}."
            raise InputError(f"The simulator does not model {knob}: measure it on a real engine. {near}")

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> None:
        for knob, value in settings.items():
            self.check(knob, [value])
        self._spend(0)
        # Where requests bring their pace, the server has the file and none of its own.
        key = restart_key(settings), 0.0 if live_pace else server_pace_s(settings)
        if fresh_start or self._started is None or self._started[0] != key:
            self._started = None
            try:
                cluster = self._start_up(settings)
            except Crashed:
                self._spend(FAILED_START_S)
                raise
            self._spend(cluster.start_s)
            self._started = key, cluster
            self.facts = replace(self.facts, context_tokens=cluster.context_tokens)
        self._settings = without_defaults(settings)

    def run(self, load: Load, watch: Callable[[Progress], bool] | None = None) -> Run:
        run = simulate(*self._inputs(load), watch, self._deadline_s - self._clock_s)
        self._clock_s += run.window_end_s
        return replace(run, price_per_kwh=self._price)

    def steered(self, load: Load) -> SteeredRun:
        """A run that its caller advances, and whose pace and clock it sets."""
        return SteeredRun(*self._inputs(load))

    def _inputs(self, load: Load) -> tuple[ClusterConfig, Load, router_config.RouterConfig | None]:
        if self._started is None:
            raise Crashed("The simulated engine is not running.")
        settings, cluster = self._settings, self._started[1]
        step = replace(cluster.step, power_limit_w=settings.get(POWER_LIMIT), clock_mhz=settings.get(CLOCK))
        router = router_config.router_settings(settings, load.classes.values())
        return (
            replace(
                cluster,
                step=step,
                pace_s=self._server_pace_s(settings),
                paces_unstreamed=self._paces_unstreamed(settings),
            ),
            with_client_settings(load, settings, self.facts),
            router_config.config_for(router) if router else None,
        )

    def generate(self, conversations: Sequence[list[dict[str, Any]]], fields: dict[str, Any]) -> list[str]:
        raise InputError("The simulator makes no text.")

    def continuations(self, prompts: Sequence[TokenPrompt], tokens: Sequence[int]) -> list[Continuation] | None:
        return None

    @property
    def speculation(self) -> str | None:
        """The kind of drafter of the engine that is running, as `sim.acceptance` names it."""
        return self._started[1].method if self._started else None

    def rest(self) -> None:
        self._started = None

    def now_s(self) -> float:
        return self._clock_s

    def set_deadline(self, at_s: float | None) -> None:
        self._deadline_s = math.inf if at_s is None else at_s

    def close(self) -> None:
        self._started = None

    def _server_pace_s(self, settings: Settings) -> float | None:
        """A command that loads the pacing file itself keeps its own pace, until the knob sets another."""
        command = self._command
        if PACE_TPOT in settings or not command or not is_paced(command):
            return server_pace_s(settings)
        try:
            return period_of(float(command.variable(PACE_VARIABLE) or 0), 0.0)
        except ValueError:
            return 0.0

    def _paces_unstreamed(self, settings: Settings) -> bool:
        return paces_unstreamed(settings) or bool(
            self._command and self._command.variables.get(UNSTREAMED_VARIABLE) == "1"
        )

    def _spend(self, seconds: float) -> None:
        if self._clock_s + seconds >= self._deadline_s:
            self._clock_s = max(self._clock_s, self._deadline_s)
            raise OutOfTime("The budget ended before the simulated engine was ready.")
        self._clock_s += seconds

    def _start_up(self, settings: Settings) -> ClusterConfig:
        flags, replicas = flags_under(settings, self.facts), replica_count(settings, self.facts)
        is_vllm = self._spec is SIMULATED_ENGINE
        args = engine_args.read_args(flags) if is_vllm else sglang_args.read_args(flags, self._machine.gpu)
        cluster = start_up(self._machine, self._model, args, replicas, (is_vllm and self.facts.version) or VERSION)
        setup = self._pacing_setup(settings)
        scheduler = replace(cluster.scheduler, admission_limit=setup.admission_limit)
        own = self._command and self._command.variables.get(IDLE_VARIABLE)
        idle_switch = str(without_defaults(settings).get(IDLE_SWITCH, own)) == "1"
        return replace(cluster, scheduler=scheduler, can_pace=not obstacle(setup), idle_switch=idle_switch)

    def _pacing_setup(self, settings: Settings) -> Setup:
        """What the engine would find out about itself at its start, since a setting can stand in the way of a pace."""
        command = (self._command or parse_command((*self._spec.image_command, "MODEL"))).with_settings(settings)
        if (width := LAYOUT.part(settings).get(TENSOR_PARALLEL)) and (flag := command.spec.tensor_parallel_flag):
            command = command.with_flag(flag, width)
        return setup_of(command, has_experts=bool(self._model.experts))

    def _models(self, flag: str) -> bool:
        return flag in self._readers or flag.partition(".")[0] in self._readers

    def _facts(self, target: Target, model: str, flags: dict[str, Any]) -> RigFacts:
        profile, gpus, command = self._machine.gpu, gpus_of(self._machine), self._command
        paces = () if self._no_pace else ("pace.*",)
        own_scheduler = self._spec is SIMULATED_ENGINE
        notes = [
            Note(
                "profile-basis",
                "detail",
                f"The simulated {profile.name} is {'fitted' if profile.grade == 'fitted' else 'from a datasheet only'}"
                + (f": {profile.basis}." if profile.basis else "."),
            ),
            Note("output-unchecked", "detail", "Output quality was not checked: the simulator makes no text."),
        ]
        if ignored := [f"--{flag}" for flag in flags if not self._models(flag) and flag not in _PLUMBING.split()]:
            notes.append(
                Note(
                    "flags-not-simulated",
                    "advice",
                    f"The simulator does not model {', '.join(ignored)}, and runs the command without.",
                )
            )
        if not own_scheduler:
            text = f"{self._spec.name}'s main flags are simulated, but the scheduler and the speeds are vLLM's."
            notes.append(Note("scheduler-borrowed", "advice", text))
        gpu = () if self._gpu_control is False else gpu_knobs.supported(gpus)
        modelled = (*map(ENGINE.knob, self._readers), *LAYOUT.checks(), *gpu, *ROUTER.checks(), IDLE_SWITCH)
        # A GPU's own errors were measured almost wholly on large dense models.
        fitted = own_scheduler and not self._model.experts and self._model.parameters >= SMALLEST_FITTED
        errors = profile.gain_error if fitted else GainError()
        return RigFacts(
            engine=self._spec.kind,
            version=(command.docker.engine_version if command and command.docker else None)
            or (VERSION if own_scheduler else None),
            model=model,
            command=target.command,
            secrets=target.secrets,
            flags=flags,
            priorities=self._spec.priorities,
            pace_field=pace_field_of(self._spec.kind),
            pace_obstacle=self._no_pace.text if self._no_pace else None,
            gpus=gpus,
            replicas=target.replicas or 1,
            measures_energy=True,
            permitted=(*modelled, *paces, "client.*"),
            makes_text=False,
            simulated=True,
            profile_grade=profile.grade if own_scheduler else f"{profile.grade}, with vLLM's scheduler",
            gain_errors={name: asdict(errors).get(name, errors.other) for name in FAMILIES},
            restart_s=START_S,
            notes=notes,
        )


def _machine(target: Target) -> Machine:
    gpu, count = find_gpus(target.simulate or "")
    if (replicas := target.replicas or 1) > 1 and ":" not in (target.simulate or ""):
        count = replicas * gpus_each(command.flags if (command := command_of(target)) else {})
    if count % target.nodes:
        raise InputError(f"engine.nodes: {count} GPUs can't be spread evenly over {target.nodes} nodes.")
    # A GB10 is a whole computer.
    return Machine(gpu=gpu, count=count, hosts=count if gpu.unified_memory else target.nodes)


def _check_config(command: Command) -> list[Note]:
    """No engine will read the `--config` file and complain. Returns a note where this host does not have it."""
    if (path := command.config_path) and path.exists():
        if not isinstance(read_yaml(path), dict):
            raise InputError(f"{path}: vLLM's --config file must hold flags, as in `max-num-seqs: 64`.")
    elif "config" in command.flags:
        return [
            Note(
                "config-not-simulated",
                "warning",
                f"The --config file {command.flags['config']} is not on this host, so its flags are not simulated.",
            )
        ]
    return []


def _model_name(target: Target, command: Command | None) -> str:
    for flag in ("pipeline-parallel-size", "pp-size"):
        if command and str(command.flags.get(flag, 1)) != "1":
            raise InputError(f"The simulator does not model --{flag}. Try --tensor-parallel-size.")
    if not (name := target.model or (command and command.model)):
        raise InputError("The simulator needs a model: give --model with a name such as qwen3-8b, or a config.json.")
    if unset := re.fullmatch(r"\$\{(\w+)\}", name):
        raise InputError(f"The model is ${unset[1]}, which is not set. Export {unset[1]}, or give --model.")
    return name


def _usual_flags(machine: Machine, model: ModelShape, spec: EngineSpec) -> dict[str, Any]:
    """Without a command: all the context that fits, and every GPU, in tensor parallel as far as the model divides."""
    width = max(n for n in range(1, machine.count + 1) if machine.count % n == 0 and model.splits_over(n))
    sizes = {"tensor-parallel-size": width, "data-parallel-size": machine.count // width}
    flags = {flag_name(spec, flag): str(size) for flag, size in sizes.items() if size > 1}
    if spec is not SIMULATED_ENGINE:
        return flags
    flags = {"max-model-len": "auto"} | flags
    try:
        start_up(machine, model, engine_args.read_args(flags))
    except TooManySequences as refusal:  # Half of them leaves room for whatever a trial adds.
        return flags | {"max-num-seqs": str(max(1, refusal.most // 2))}
    except Crashed:
        pass  # `apply` will say why.
    return flags
