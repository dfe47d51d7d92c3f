"""The rig on this machine: an engine that we start, or one that is running, and the GPUs under it."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.client.driver import run_load
from perwatt.client.logprobs import continuations
from perwatt.client.once import generate, try_request
from perwatt.deploy.deployment import Deployment, deployment_of
from perwatt.engines.command import Command, command_of
from perwatt.engines.known import ENGINES
from perwatt.engines.pacing import pace_field_of, why_not_paceable
from perwatt.engines.version import engine_version
from perwatt.host.files import write_file
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import GPU, PACE_TPOT, restart_part
from perwatt.knobs.requests import with_client_settings
from perwatt.knobs.values import pace_value
from perwatt.records.errors import Crashed, InputError, OutOfTime, PerwattError
from perwatt.records.failure import Failure
from perwatt.records.fidelity import Continuation, TokenPrompt
from perwatt.records.load import Load
from perwatt.records.note import Note
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import Study
from perwatt.rigs import pacing
from perwatt.rigs.fleet import Fleet
from perwatt.rigs.gpus import Gpus
from perwatt.rigs.guards import baseline_warning, check_port_free, check_startable, other_traffic
from perwatt.rigs.knob_checks import check_knob, router_refusal
from perwatt.rigs.outages import Outages
from perwatt.rigs.protocol import Say
from perwatt.rigs.ray.span import SpanGpus
from perwatt.workload.check import too_long

GENERATE_TIMEOUT_S = 900.0  # long replies on a CPU take minutes
ASK_S = 30.0  # for two tokens, from a server that may still be working off our load


class LocalRig:
    def __init__(self, study: Study, folder: Path, *, tuning: bool, say: Say, gpus: SpanGpus | None = None) -> None:
        """`gpus` are those of an engine that spans nodes. Without them, the engine's are found on this machine."""
        self._study, self._tuning, self._say = study, tuning, say
        self._fleet = Fleet(study, folder / "logs")
        self._files = folder.absolute() / "logs"  # what an engine loaded is kept beside what it wrote
        self._command = command_of(study.engine)
        self._notes: list[Note] = []
        self._settings: Settings = {}
        self._engine_key: tuple[str, float | None] | None = None  # of the settings that the running engines have
        self._router_key: str | None = None
        self._claimed = False
        if self._command:
            check_startable(self._command)
            if warning := baseline_warning(self._command):
                self._note(Note("baseline-differs", "warning", warning))
            env, devices = _environment_and_devices(self._command)
            self._gpus = gpus or Gpus(study, folder, env=env, devices=devices, say=say)
            for name, value in self._gpus.engine_env.items():
                self._command = self._command.with_env(name, value)
        else:
            self._fleet.attach(study.engine.url or "")
            self._gpus = gpus or Gpus(study, folder, say=say)
        self._server = next(iter(self._fleet.replicas), None)
        self._outages = Outages(self._ask_server, say) if tuning and not self._command else None

    @cached_property
    def _installed_version(self) -> str | None:
        return engine_version(self._command) if self._command else None

    @cached_property
    def _has_experts(self) -> bool:
        return pacing.has_experts(self._command)

    @property
    def facts(self) -> RigFacts:
        command, server = self._command, self._server
        kind = command.spec.kind if command else server.kind if server else None
        priorities = command.priorities if command else ENGINES[kind].priorities if kind else {}
        own = ("engine.*", "env.*", "layout.*") if command else ()
        client = ("client.*",) if priorities else ("client.*.concurrency",)
        router = () if router_refusal(self._study.engine.url) else ("router.*",)
        version = (server.version if server else None) or self._installed_version
        no_pace = why_not_paceable(command, version=version, has_experts=self._has_experts)
        pace = ("pace.*",) if command and not no_pace else ()
        return RigFacts(
            secrets=self._fleet.secrets,
            engine=kind,
            version=version,
            model=(command and command.model) or (server.model if server else None),
            context_tokens=server.context_tokens if server else None,
            command=command.line if command else (),
            flags=command.flags if command else {},
            priorities=priorities,
            pace_field=pace_field_of(kind),
            pace_obstacle=no_pace,
            gpus=self._gpus.gpus,
            measures_energy=self._gpus.measures_energy,
            permitted=(*own, *router, *client, *pace, *self._gpus.permitted),
            restart_s=command.spec.start_s if command else 0.0,
            notes=[*self._notes, *(Note("gpus", "advice", text) for text in self._gpus.notes)],
        )

    def check(self, knob: str, values: Sequence[Any]) -> None:
        check_knob(knob, values, self._study, self.facts, self._gpus, self._fleet)

    def _claim(self) -> None:
        """Refuse a server or GPUs that others are using, before we send a request or change anything."""
        if self._claimed:
            return
        if self._command:
            check_port_free(self._command)
        else:
            busy = other_traffic(self._fleet.front)
            disturbs = self._tuning or any(map(GPU.owns, self._study.knobs))
            if busy and disturbs and not self._study.allow_live:
                raise InputError(
                    f"{busy}. Going on would disturb them, and skew the figures. Wait, or add --allow-live."
                )
            if busy:
                self._note(Note("server-busy", "warning", f"{busy}, so the figures include their effect."))
            elif busy is None and disturbs:
                self._note(
                    Note(
                        "other-traffic-unknown",
                        "advice",
                        "The server shows no engine metrics, so perwatt can't tell whether others are using it.",
                    )
                )
        self._gpus.claim(tuning=self._tuning)
        self._claimed = True

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> None:
        self._claim()
        settings = pacing.in_force(
            settings, self._command, self._study.workload, live=live_pace and not self.facts.pace_obstacle
        )
        with self._stopping_on_failure():
            # A trial is laid out on the GPUs that this rig may use, not on all that it meters.
            facts = replace(self.facts, gpus=self._gpus.local)
            deployment = deployment_of(
                self._study.engine, facts, settings, str(self._files), self._study.workload.values()
            )
            engine_key = (settings_key(deployment.changes), deployment.pace_s)
            if self._command and (fresh_start or engine_key != self._engine_key or self._fleet.any_exited()):
                self._restart(deployment)
                self._engine_key = engine_key
            router_key = None if deployment.router is None else settings_key(deployment.router)
            if router_key != self._router_key:
                self._fleet.stop_router()
                if deployment.router is not None:
                    with self._blaming_an_outage():
                        self._fleet.start_router(deployment.router)
                self._router_key = router_key
            self._gpus.apply(settings)
            self._settings = settings

    def _restart(self, deployment: Deployment) -> None:
        self._stop()
        for name, text in deployment.files.items():
            write_file(self._files / name, text)
        pace = {} if deployment.pace_s is None else {PACE_TPOT: pace_value(deployment.pace_s)}
        self._fleet.start_engines(deployment.replicas, deployment.port, {**deployment.changes, **pace})
        self._gpus.engine_started(self._fleet.pids())
        if self._server is None or not deployment.changes:
            self._server = self._fleet.replicas[0]

    def run(self, load: Load, watch: Callable[[Progress], bool] | None = None) -> Run:
        load = with_client_settings(load, self._settings, self.facts)
        self._check_fits(load)

        def warm_up(seconds: float, done: Callable[[], bool]) -> None:
            endless = {name: replace(each, requests=None) for name, each in load.classes.items()}
            warming = replace(load, classes=endless, duration_s=seconds, requests=None, warmup_s=0)
            run_load(self._fleet.front, warming, watch=lambda _: self._must_end() or done())

        def watching(progress: Progress) -> bool:
            asked = watch and watch(replace(progress, joules=meter.joules(progress.elapsed_s)))
            return bool(asked) or self._must_end()

        with self._stopping_on_failure(), self._blaming_an_outage():
            self._gpus.prepare(warm_up)
            origin, urls = time.monotonic(), [replica.url for replica in self._fleet.replicas]
            with self._gpus.sampling(origin) as meter, self._blaming_a_dead_engine():
                run = run_load(self._fleet.front, load, origin=origin, metrics_urls=urls, watch=watching)
            self._fleet.check_alive()
            if _may_have_hung(run):
                self._fleet.check_serving()
        notes = [*run.notes, *pacing.notes_on_pace(run, self._settings)]
        if self._outages:
            self._outages.check(run, troubled=_may_have_hung(run), deadline_s=self._fleet.deadline_s)
        return replace(run, gpus=meter.histories(), notes=notes, price_per_kwh=self._study.price_per_kwh)

    def _check_fits(self, load: Load) -> None:
        try:
            for text in too_long(load, self._fleet.front.context_tokens):
                self._note(Note("requests-too-long", "warning", text), keep=not restart_part(self._settings))
        except InputError as error:
            if self._tuning and restart_part(self._settings):  # The setting is at fault, not the workload.
                raise Crashed(str(error)) from None
            raise

    def _must_end(self) -> bool:
        return time.monotonic() > self._fleet.deadline_s or self._fleet.any_exited()

    def generate(self, conversations: Sequence[list[dict[str, Any]]], fields: dict[str, Any]) -> list[str]:
        timeout_s = min(GENERATE_TIMEOUT_S, self._fleet.left_s)
        with self._stopping_on_failure(), self._blaming_a_dead_engine():
            return generate(self._fleet.front, conversations, fields, timeout_s, self._fleet.api)

    def continuations(self, prompts: Sequence[TokenPrompt], tokens: Sequence[int]) -> list[Continuation] | None:
        timeout_s = min(GENERATE_TIMEOUT_S, self._fleet.left_s)
        with self._stopping_on_failure(), self._blaming_a_dead_engine():
            return continuations(self._fleet.replicas[0], prompts, tokens, timeout_s)

    @contextmanager
    def _blaming_a_dead_engine(self) -> Iterator[None]:
        try:
            yield
        except PerwattError:
            if time.monotonic() > self._fleet.deadline_s:
                raise OutOfTime("The budget ended.") from None
            self._fleet.check_serving()
            raise

    @contextmanager
    def _blaming_an_outage(self) -> Iterator[None]:
        try:
            yield
        except PerwattError as error:
            if self._outages and not isinstance(error, OutOfTime):
                self._outages.check_now(self._fleet.deadline_s)
            raise

    def _ask_server(self) -> Failure | None:
        return try_request(self._fleet.replicas[0], self._fleet.api, min(self._study.stall_s or ASK_S, ASK_S))

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (Crashed, OutOfTime):
            self._stop()
            raise

    def _stop(self) -> None:
        self._engine_key = self._router_key = None
        self._fleet.stop()

    def _note(self, note: Note, *, keep: bool = True) -> None:
        if note not in self._notes:
            self._say(note.text)
            if keep:
                self._notes.append(note)

    def rest(self) -> None:
        self._stop()
        self._gpus.apply({})

    def now_s(self) -> float:
        return time.monotonic()

    def set_deadline(self, at_s: float | None) -> None:
        self._fleet.deadline_s = math.inf if at_s is None else at_s

    def close(self) -> None:
        with uninterrupted():
            try:
                self._gpus.close()
            finally:
                self._stop()


def _may_have_hung(run: Run) -> bool:
    """Whether requests failed, or requests were in flight and no token came near the end of the window."""
    if any(request.status == "failed" for request in run.requests):
        return True
    last_token_s = max((request.last_token_s or 0 for request in run.requests), default=0)
    waiting = any(request.status == "unfinished" for request in run.requests)
    return waiting and run.window_end_s - last_token_s > min(10, (run.window_end_s - run.window_start_s) / 4)


def _environment_and_devices(command: Command) -> tuple[dict[str, str], list[str] | None]:
    """The engine's environment and, for a container, the GPUs that Docker gives it."""
    names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
    env = {name: value for name in (*os.environ, *names) if (value := command.variable(name)) is not None}
    return env, command.docker.devices(env.get("NVIDIA_VISIBLE_DEVICES")) if command.docker else None
