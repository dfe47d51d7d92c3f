"""A process that puts the GPUs' clocks back when the governor dies or hangs.

The governor writes a line to it each round, with the UUIDs of the GPUs whose clock it has lowered or is about to.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

from perwatt.gpu.nvml import Refused, devices
from perwatt.gpu.restore import restore_gpus
from perwatt.host.signals import ENDING
from perwatt.records.errors import PerwattError

SILENCE_S = 30.0  # A governor that writes nothing for so long has hung, or was suspended.
START_S = 60.0
# A dying process closes its pipes a moment before it counts as dead, and only then are its records undone.
RESTORE_AFTER_S = (0.0, 0.2, 1.0, 4.0)


class Guard:
    """The governor's end."""

    def __init__(self) -> None:
        self._process = self._start()
        self._beaten_s = time.monotonic()

    def beat(self, uuids: Iterable[str]) -> bool:
        """Returns whether so much time has passed that the guard may have put the clocks back."""
        line = f"{' '.join(uuids)}\n".encode()
        try:
            self._write(line)
        except BrokenPipeError:  # Someone killed it.
            self.close()
            self._process = self._start()
            self._write(line)
        last_s, self._beaten_s = self._beaten_s, time.monotonic()
        return self._beaten_s - last_s > SILENCE_S / 2

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=2 * sum(RESTORE_AFTER_S))

    def _write(self, line: bytes) -> None:
        if self._process.stdin:
            self._process.stdin.write(line)

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a session of its own, it outlives a signal to the governor's process group. -P keeps root from importing
        # what lies in the current folder.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(SILENCE_S)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        if not (process.stdout and select.select([process.stdout], [], [], START_S)[0] and process.stdout.read(1)):
            process.kill()
            process.communicate()
            raise PerwattError("The process that guards the GPUs' clocks did not start, so no clock is changed.")
        return process


def _guard(silence_s: float) -> None:
    for number in ENDING:  # A service manager signals both processes. This one ends when the governor has.
        signal.signal(number, signal.SIG_IGN)
    present = {device.info.uuid: device for device in devices()}
    os.write(sys.stdout.fileno(), b"\n")
    lowered: list[str] = []
    unread = b""
    while True:
        if not select.select([sys.stdin], [], [], silence_s if lowered else None)[0]:
            # The governor still holds the GPUs' locks and records, and will set its clocks anew if it goes on.
            for uuid in present.keys() & lowered:
                with suppress(Refused):
                    present[uuid].unlock_clock()
        elif text := os.read(sys.stdin.fileno(), 1 << 16):
            *lines, unread = (unread + text).split(b"\n")
            lowered = lines[-1].decode().split() if lines else lowered
        else:
            break
    for wait_s in RESTORE_AFTER_S if lowered else ():
        time.sleep(wait_s)
        if len((restored := restore_gpus()).done) >= len(lowered):
            break
        with suppress(OSError):
            sys.stderr.writelines(f"{line}\n" for line in restored.failed)


if __name__ == "__main__":
    _guard(float(sys.argv[1]))
