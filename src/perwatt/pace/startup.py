"""Starting the pacing of one engine core, and the thread that connects it to the control file and the metrics."""

import atexit
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from perwatt.pace.loop import PacedLoop, log
from perwatt.pace.metrics import ENABLED_METRIC, OFF_METRIC, PACE_METRIC, PAUSED_METRIC, STEPPING_METRIC, MetricFiles
from perwatt.pace.options import Options, options_from, read_control
from perwatt.pace.rule import Capacity
from perwatt.pace.support import Obstacle, Setup, obstacle

FOLDER_VARIABLE = "PERWATT_PACE_SHARED_FOLDER"  # A server's first process sets it for the others.
DRAINING_FILE = "draining"
UPDATE_EVERY_S = 0.25

Loop = TypeVar("Loop", bound=PacedLoop)


def shared_folder() -> str:
    """A private folder that all processes of this server can see. The process that made it removes it."""
    if not Path(os.environ.get(FOLDER_VARIABLE) or os.devnull).is_dir():
        os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="perwatt-pace-")
        atexit.register(shutil.rmtree, os.environ[FOLDER_VARIABLE], ignore_errors=True)
    return os.environ[FOLDER_VARIABLE]


def start_loop(
    loop_class: type[Loop], rank: int, describe: Callable[[Options], Setup], self_check: Callable[[Options], Loop]
) -> Loop:
    """The loop for one engine core, which is turned off unless pacing is safe there.

    `self_check` builds the loop, and raises if the engine lacks anything that the loop uses.
    """
    checked = _checked(describe, self_check)
    if isinstance(checked, Obstacle):
        loop = loop_class(Options(), Capacity(slots=0, kv_tokens=0))
        loop.turn_off(checked)
    else:
        loop = checked
        log.info("perwatt pace: on, %s", loop.options)
    Updater(loop, rank).start()
    return loop


def _checked(describe: Callable[[Options], Setup], self_check: Callable[[Options], Loop]) -> Loop | Obstacle:
    try:
        options = options_from(os.environ)
    except ValueError as error:
        return Obstacle("bad-option", str(error))
    try:
        return obstacle(describe(options)) or self_check(options)
    except Exception as error:
        return Obstacle("self-check", f"This release lacks something that pacing uses: {error}. Upgrade perwatt.")


class Updater:
    """All file access is on this thread, so that a slow disk never delays a step."""

    def __init__(self, loop: PacedLoop, rank: int) -> None:
        self._loop, self._rank = loop, rank
        self._was_enabled = False
        self._metrics: MetricFiles | None = None
        self._draining_path: Path | None = None

    def start(self) -> None:
        self.open_files()
        threading.Thread(target=self._run, name="perwatt-pace", daemon=True).start()

    def open_files(self) -> None:
        try:
            folder = shared_folder()
            self._draining_path = Path(folder, DRAINING_FILE)
            self._metrics = MetricFiles(os.environ.get("PROMETHEUS_MULTIPROC_DIR") or folder, self._rank)
        except Exception:
            log.warning("perwatt pace: /metrics will not show pacing", exc_info=True)

    def _run(self) -> None:
        try:
            while True:
                self.update()
                time.sleep(UPDATE_EVERY_S)
        except Exception:
            self._loop.fail()

    def update(self) -> None:
        loop = self._loop
        if loop.options.control_path:
            loop.control = read_control(loop.options.control_path)
        loop.told_to_drain = bool(self._draining_path and self._draining_path.exists())
        if self._metrics:
            self._publish(self._metrics)

    def _publish(self, metrics: MetricFiles) -> None:
        loop, found = self._loop, self._loop.obstacle
        if found is None or self._was_enabled:  # A series can't be removed again, so after a fault these two read 0.
            self._was_enabled = True
            labels = {"fixed": str(loop.options.fixed).lower(), "unstreamed": str(loop.options.unstreamed).lower()}
            metrics.set(PACE_METRIC, 0.0 if found else loop.period_s, labels)
            metrics.set(ENABLED_METRIC, found is None, {"reason": ""})
        if found:
            metrics.set(ENABLED_METRIC, 0, {"reason": found.code})
        metrics.set(PAUSED_METRIC, loop.paused_s)
        metrics.set(STEPPING_METRIC, loop.stepping_s)
        for reason, seconds in dict(loop.off_s).items():
            metrics.set(OFF_METRIC, seconds, {"reason": reason})
        if loop.latency:
            loop.latency.publish(metrics)
