"""The file through which a governor sets a server's pace."""

import json
import os
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from perwatt.host.files import hand_over
from perwatt.host.undo import held
from perwatt.pace.options import LARGEST_CONTROL_BYTES
from perwatt.records.errors import InputError

LIFETIME_S = 30.0  # of a pace, unless it is written again
WIDTH = 80  # Each text is padded to this, so that one write replaces the last whole.


class ControlFile:
    """It is locked, and written in place. Unlike a rename, that also works where a container mounts only this file."""

    def __init__(self, path: Path) -> None:
        self.path, self._stack = path, ExitStack()
        self._open()

    def write(self, pace_s: float | None) -> None:
        """None leaves the server at its own pace."""
        if not os.fstat(self._descriptor).st_nlink:  # Someone removed the file, or put another in its place.
            self._stack.close()
            self._open()
        expires = 0 if pace_s is None else round(time.time() + LIFETIME_S, 1)
        text = json.dumps({"tpot_ms": round(1000 * (pace_s or 0), 3), "expires": expires})
        os.pwrite(self._descriptor, f"{text:{WIDTH - 1}}\n".encode(), 0)

    def close(self) -> None:
        with self._stack, suppress(OSError, InputError):  # If this fails, the pace still expires.
            self.write(None)

    def _open(self) -> None:
        path, is_new = self.path, not self.path.exists()
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
        except OSError as error:
            cause = "it is a symbolic link" if path.is_symlink() else error.strerror
            raise InputError(f"--control: can't write {path}: {cause}.") from None
        with ExitStack() as stack:
            stack.enter_context(held(descriptor, f"Another perwatt govern holds {path}. End that one first."))
            if not stat.S_ISREG(os.fstat(descriptor).st_mode) or not _is_control(descriptor):
                raise InputError(f"--control: {path} holds something other than a pace, and is not overwritten.")
            if is_new:  # The server may run as another user, whatever our umask is.
                os.fchmod(descriptor, 0o644)
                hand_over(path)
            os.ftruncate(descriptor, 0)
            self._descriptor, self._stack = descriptor, stack.pop_all()


def _is_control(descriptor: int) -> bool:
    text = os.pread(descriptor, LARGEST_CONTROL_BYTES + 1, 0)
    try:
        return len(text) <= LARGEST_CONTROL_BYTES and json.loads(text.strip() or "{}").keys() <= {"tpot_ms", "expires"}
    except (ValueError, AttributeError, RecursionError):
        return False
