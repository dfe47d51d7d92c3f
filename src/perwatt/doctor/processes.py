"""The engines that run on this machine, from its process table. Nothing here opens a connection."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath

import psutil
from msgspec import Struct
from msgspec.structs import replace

from perwatt.doctor.evidence import Launch, ProcessUse
from perwatt.doctor.launch import launch_of
from perwatt.engines.known import ENGINES
from perwatt.records.errors import InputError


class Engine(Struct, frozen=True):
    process: psutil.Process
    launch: Launch

    @property
    def url(self) -> str:
        host = str((self.launch.flags or {}).get("host", "0.0.0.0"))
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{host}:{self.launch.number('port') or ENGINES[self.launch.engine or 'vllm'].port:.0f}"


def engines_among(processes: Iterable[psutil.Process]) -> list[Engine]:
    found = []
    for process in processes:
        with suppress(psutil.Error, InputError):
            if _is_engine(words := process.cmdline()):
                found.append(
                    Engine(
                        process,
                        replace(launch_of(words, here=False), started=True, variables=variables_of(process.pid)),
                    )
                )
    return found


def variables_of(pid: int) -> dict[str, str]:
    """Those that a rule reads. Another user's process shows none."""
    try:
        return Launch.telling(psutil.Process(pid).environ())
    except psutil.Error:
        return {}


def _is_engine(words: Sequence[str]) -> bool:
    """The program itself, perhaps under Python, and not a shell or a tool that merely names it."""
    if words and PurePath(words[0]).name.startswith("python"):
        words = words[2:] if words[1:2] == ["-m"] else words[1:]
    start = " ".join([PurePath(words[0]).name, *words[1:2]]) if words else ""
    return any(re.match(spec.program, start) for spec in ENGINES.values())


class CpuWatch:
    """The CPU that engines and their workers use from now on."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._began = time.monotonic()
        self._before: dict[psutil.Process, tuple[float, bool]] = {}
        for engine in engines:
            with suppress(psutil.Error):
                for process in (engine.process, *engine.process.children(recursive=True)):
                    # llama.cpp computes in the process that serves.
                    serves = process is engine.process and engine.launch.engine != "llama.cpp"
                    self._before[process] = _cpu_s(process), serves or "APIServer" in process.name()

    def uses(self) -> list[ProcessUse]:
        elapsed_s, uses = time.monotonic() - self._began, []
        for process, (before_s, serves) in self._before.items():
            with suppress(psutil.Error):
                name, share = f"{process.name()} (pid {process.pid})", (_cpu_s(process) - before_s) / elapsed_s
                uses.append(ProcessUse(name=name, role="frontend" if serves else "engine", cpu_share=share))
        return uses


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
