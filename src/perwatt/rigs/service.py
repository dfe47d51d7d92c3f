"""One start of an engine or of the router: waiting until it really serves, and saying why it does not."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from perwatt.engines.address import LOOPBACK
from perwatt.engines.command import Command
from perwatt.engines.container import Container
from perwatt.engines.log import EngineLog, cause_in
from perwatt.engines.process import Process
from perwatt.host.secrets import Redactor
from perwatt.pace.file import MODULE as PACE_MODULE
from perwatt.records.errors import Crashed, OutOfTime
from perwatt.records.units import format_seconds


class Service:
    def __init__(self, name: str, port: int, log_path: Path, redactor: Redactor) -> None:
        self.name, self.url, self.log = name, f"http://{LOOPBACK}:{port}", EngineLog(log_path, redactor)
        self._child: Process | Container | None = None
        self._hints: dict[str, str] = {}  # flag: what to say if the engine's error names it
        self._doing = "while starting"

    def start_engine(self, command: Command) -> None:
        if (switch := command.spec.metrics_flag) and switch not in command.flags:
            command = command.with_flag(switch, True)
        self._hints = {
            flag: f"--{flag} was removed in {command.spec.name} {version}. "
            for flag, version in command.spec.removed.items()
            if flag in command.flags
        }
        self._child = Container(command, self.log) if command.docker else Process(command.words, command.env, self.log)

    def start_program(self, words: list[str]) -> None:
        self._child = Process(words, {}, self.log, as_user=False)

    def wait(self, problem: Callable[[], str | None], timeout_s: float, silence_s: float, deadline_s: float) -> None:
        """Wait until `problem` returns None. The start has hung after `timeout_s`, or `silence_s` without output."""
        began = time.monotonic()
        while True:
            self.check_alive()
            if (found := problem()) is None:
                break
            now = time.monotonic()
            if now - began > timeout_s:
                raise self.failure(f"was not ready after {format_seconds(timeout_s)} (--start-timeout; {found})")
            if now - self.log.last_output_s > silence_s:
                raise self.failure(f"hung while starting, silent for {format_seconds(silence_s)} ({found})")
            if now > deadline_s:
                raise OutOfTime(f"The budget ended while {self.name} was starting.")
            time.sleep(min(0.5, 0.03 + (now - began) / 20))
        self.check_alive()  # If it lost its port to another server, the answer came from that server.
        self.log.lines.clear()  # Errors logged so far were not fatal, so they can't explain a later crash.
        self._doing = "under load"

    def pids(self) -> set[int]:
        return self._child.pids() if self._child else set()

    def exit_status(self) -> int | None:
        return self._child.exit_status() if self._child else None

    def check_alive(self) -> None:
        if isinstance(self._child, Process):
            self._child.pids()
        if (status := self.exit_status()) is None:
            return
        self.stop()
        self.log.wait_for_end()
        how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            how += " (killed, as when the host runs out of memory)"
        raise self.failure(f"{how} {self._doing}")

    def failure(self, what: str) -> Crashed:
        cause = cause_in(list(self.log.lines)) or ""
        hints = [hint for flag, hint in self._hints.items() if flag in cause]
        message = f"{self.name} {what}{': ' if cause else '.'}{cause}\n{''.join(hints)}Full log: {self.log.path}"
        return Crashed(message, "pacing-file" if PACE_MODULE in cause else "other")

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None
