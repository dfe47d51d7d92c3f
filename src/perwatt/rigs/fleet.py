"""The servers behind a local rig: the replicas that we start or the one that was running, and the router."""

import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from perwatt.client.once import try_request
from perwatt.client.server import Server, probe
from perwatt.engines.address import LOOPBACK, free_port, on_loopback, port_in_use
from perwatt.engines.command import Command
from perwatt.host.files import write_file
from perwatt.host.secrets import redactor, secrets_of_study
from perwatt.host.signals import uninterrupted
from perwatt.net.http import Unreachable
from perwatt.records.errors import InputError
from perwatt.records.failure import Failure
from perwatt.records.secret import Secret
from perwatt.records.settings import Settings, format_settings
from perwatt.records.study import Study
from perwatt.rigs.service import Service
from perwatt.router.config import backend_url, router_yaml

REQUEST_TIMEOUT_S = 120.0  # the first request may compile kernels
ROUTER_START_S = 60.0
DYING_S = 1.0  # vLLM answers 500 for a moment before it exits with the better explanation
FAILED_REQUESTS = 5  # in a row, from an engine that says that it is up
# A start that writes nothing for this many times the longest good start has hung. Compiling is silent for minutes.
SILENCE_FACTOR, LEAST_SILENCE_S = 5, 45.0


class Fleet:
    def __init__(self, study: Study, logs: Path) -> None:
        self._target, self._logs, self._stall_s = study.engine, logs, study.stall_s
        self.api = next(iter(study.workload.values())).api
        self.secrets = secrets_of_study(study)
        self._engines: list[Service] = []
        self._router: Service | None = None
        self._longest_start_s: float | None = None
        self.replicas: list[Server] = []
        self.deadline_s = math.inf

    @property
    def front(self) -> Server:
        """Where clients send."""
        return replace(self.replicas[0], url=self._router.url) if self._router else self.replicas[0]

    @property
    def left_s(self) -> float:
        return max(0.1, self.deadline_s - time.monotonic())

    def pids(self) -> set[int]:
        return {pid for engine in self._engines for pid in engine.pids()}

    def attach(self, url: str) -> None:
        self.replicas = [self._probe(url, None)]

    def start_engines(self, commands: Sequence[Command], port: int | None, settings: Settings) -> None:
        """One at a time: each sizes its KV cache by the memory that it finds free."""
        for command in commands:
            own = port if port and len(commands) == 1 else free_port()
            if port_in_use(own):
                raise InputError(f"Another server has taken port {own}. Stop it, or take the port out of the command.")
            key = [Secret("OPENAI_API_KEY", command.api_key)] if command.api_key else []  # It may come from a file.
            service = Service(command.spec.kind, own, self._next_log("engine"), redactor([*self.secrets, *key]))
            service.log.write(f"INFO perwatt starts: {format_settings(settings)}")
            with uninterrupted():
                self._engines.append(service)
                service.start_engine(on_loopback(command, own))
            self.replicas.append(self._wait_for_reply(service, command))

    def _wait_for_reply(self, service: Service, command: Command) -> Server:
        began, found, failures = time.monotonic(), [], 0

        def problem() -> str | None:
            nonlocal failures
            try:
                found.append(self._probe(service.url, command))
            except Unreachable:
                return "it did not answer"
            error = self._problem_with(found[-1])
            if error and error.status != 503:
                failures += 1
            if error and failures >= FAILED_REQUESTS:
                time.sleep(DYING_S)
                service.check_alive()
                raise service.failure(f"came up, but fails every request ({error})")
            return error.text if error else None

        longest_s = self._longest_start_s
        silence_s = max(LEAST_SILENCE_S, SILENCE_FACTOR * longest_s) if longest_s else math.inf
        service.wait(problem, self._target.start_timeout_s, silence_s, self.deadline_s)
        self._longest_start_s = max(longest_s or 0, time.monotonic() - began)
        return found[-1]

    def _probe(self, url: str, command: Command | None) -> Server:
        target, key = self._target, (command and command.api_key) or os.environ.get("OPENAI_API_KEY")
        kind = command.spec.kind if command else target.kind
        return probe(url, model=target.model, kind=kind, api_key=key, tokenizer=target.tokenizer, secrets=self.secrets)

    def start_router(self, settings: Settings) -> None:
        """A process of its own, as it will be deployed."""
        port, log = free_port(), self._next_log("router")
        backends = [backend_url(replica.url) for replica in self.replicas]  # It refuses a URL with a password.
        write_file(log.with_suffix(".yaml"), router_yaml(settings, backends, LOOPBACK, port, self.replicas[0].kind))
        with uninterrupted():
            self._router = Service("The router", port, log, redactor(self.secrets))
            self._router.start_program([sys.executable, "-m", "perwatt", "route", str(log.with_suffix(".yaml"))])

        def problem() -> str | None:
            failure = self._problem_with(self.front)
            return failure.text if failure else None

        self._router.wait(problem, ROUTER_START_S, math.inf, self.deadline_s)

    def _problem_with(self, server: Server, longest_s: float = REQUEST_TIMEOUT_S) -> Failure | None:
        return try_request(server, api=self.api, timeout_s=min(REQUEST_TIMEOUT_S, longest_s, self.left_s))

    def any_exited(self) -> bool:
        return any(service.exit_status() is not None for service in [*self._engines, self._router] if service)

    def check_alive(self) -> None:
        for service in filter(None, [*reversed(self._engines), self._router]):
            service.check_alive()

    def check_serving(self) -> None:
        """After requests failed or never ended: raise Crashed if that is because an engine of ours has died or hung."""
        for engine, replica in zip(self._engines, self.replicas, strict=False):
            if error := self._problem_with(replica, self._stall_s):
                time.sleep(DYING_S)
            self.check_alive()
            if error and time.monotonic() < self.deadline_s and error.status not in (429, 503):
                raise engine.failure(f"stopped answering under load ({error})")

    def stop_router(self) -> None:
        if self._router:
            self._router.stop()
            self._router = None

    def stop(self) -> None:
        """End all that we started. A server that was running is left alone."""
        with uninterrupted():
            self.stop_router()
            while self._engines:
                self._engines.pop().stop()
                self.replicas = []

    def _next_log(self, name: str) -> Path:
        taken = [int(path.name[:-4].split("-")[0]) for path in self._logs.glob("[0-9]*-*.log")]
        return self._logs / f"{max(taken, default=0) + 1:03}-{name}.log"
