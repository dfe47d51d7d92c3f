"""A local rig as it runs on a Ray node: with its own GPUs, and copies of the driver's files."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from perwatt.engines.address import without_port
from perwatt.engines.command import command_of
from perwatt.engines.layout import on_gpus
from perwatt.gpu import choose
from perwatt.gpu.nvml import devices
from perwatt.records.load import Load
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.rigs.guards import check_port_free
from perwatt.rigs.local import LocalRig
from perwatt.rigs.protocol import Say


def _reserved_gpus() -> str:
    """By NVML's indexes or by UUID. Ray can be told to leave CUDA_VISIBLE_DEVICES alone, so it is asked instead."""
    import ray

    return ",".join(ray.get_runtime_context().get_accelerator_ids().get("GPU", []))


def _undo_rays_thread_limit() -> None:
    """Ray gives an actor OMP_NUM_THREADS=1, unless the node has its own value. The user's server has no such limit."""
    with suppress(psutil.Error):
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            os.environ.pop("OMP_NUM_THREADS", None)


class NodeRig(LocalRig):
    def __init__(self, study: Study, files: dict[str, bytes], tuning: bool, key: str, say: Say):
        os.environ.update({"OPENAI_API_KEY": key} if key else {})
        command = command_of(study.engine)
        assert command  # A study with a URL runs on the local rig.
        self._users = command
        _undo_rays_thread_limit()
        if niceness := os.nice(0):
            say(
                f"Ray runs trials at niceness {niceness}, so other work on this host slows them more than it would "
                "your server. To avoid that, start Ray with RAY_worker_niceness=0."
            )
        reserved = choose.visible(_reserved_gpus(), [device.info for device in devices()])
        if reserved:
            command = on_gpus(command, reserved)
        self._folder = Path(tempfile.mkdtemp(prefix="perwatt-"))
        self._copies = {name: self._folder / f"{i}-{Path(name).name}" for i, name in enumerate(files)}
        for name, copy in self._copies.items():
            copy.write_bytes(files[name])
        self._read: dict[str, int] = {}
        self._ending, self._busy = threading.Event(), threading.RLock()
        self._progress: Progress | None = None
        # Trials may share the host, so each takes a free port.
        study = replace(study, engine=replace(study.engine, command=without_port(command).line))
        super().__init__(study, self._folder, tuning=tuning, say=say)

    def _claim(self) -> None:
        if not self._claimed:
            check_port_free(self._users)
        super()._claim()

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> None:
        with self._busy:
            super().apply(settings, fresh_start=fresh_start, live_pace=live_pace)

    def measure(self, load: Load) -> Run:
        def watch(progress: Progress) -> bool:
            self._progress = progress
            return self._ending.is_set()

        self._progress = None
        self._ending.clear()
        classes = {
            n: replace(k, trace=self._copy(k.trace), prompts=self._copy(k.prompts)) for n, k in load.classes.items()
        }
        with self._busy:
            run = self.run(replace(load, classes=classes), watch)
        sent = run.load.classes
        named = {n: replace(sent[n], trace=k.trace, prompts=k.prompts) for n, k in load.classes.items()}
        return replace(run, load=replace(run.load, classes=named))

    def _copy(self, name: str | None) -> str | None:
        return name and str(self._copies[name])

    def progress(self) -> Progress | None:
        return self._progress

    def end_run(self) -> None:
        self._ending.set()

    def set_time_left(self, seconds: float | None) -> None:
        self.set_deadline(None if seconds is None else self.now_s() + seconds)

    def new_log_text(self) -> tuple[str, dict[str, bytes]]:
        """The logs' folder, and what each log has gained since the last call."""
        gained = {}
        for path in sorted((self._folder / "logs").glob("*.log")):
            with path.open("rb") as file:
                file.seek(self._read.get(path.name, 0))
                gained[path.name], self._read[path.name] = file.read(), file.tell()
        return str(self._folder / "logs"), {name: text for name, text in gained.items() if text}

    def close(self) -> None:
        self.set_deadline(0)  # This interrupts a start or a run that another thread is waiting on.
        self._busy.acquire(timeout=30)
        try:
            super().close()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
