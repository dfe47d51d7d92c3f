"""Machine-wide locks, and records of what to undo if perwatt is killed before it can clean up.

Every user can write to the folder, so a record may cause only what the owner of its file has the right to do.
"""

import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import psutil
from msgspec import Struct

from perwatt.host.files import replacing
from perwatt.records.errors import InputError

T = TypeVar("T")
LARGEST_RECORD_BYTES = 1 << 20  # Anyone may have put a larger file there.


class ProcessId(Struct, frozen=True):
    """A process id that can't be mistaken for a later process with the same number."""

    pid: int
    started: float
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _started(pid), boot_id())

    def alive(self) -> bool:
        try:
            return self == ProcessId.of(self.pid) and not has_exited(psutil.Process(self.pid))
        except (psutil.Error, OSError, ValueError):
            return False


def has_exited(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread ends, but its other threads hold its ports until they end."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


class _Record(Struct, Generic[T]):
    owner: ProcessId
    change: T


class Orphan(Struct, Generic[T], frozen=True):
    """A change made by a perwatt process that has died. Remove `path` once it is undone."""

    path: Path
    uid: int  # of the user who wrote it
    this_boot: bool
    change: T

    def forget(self) -> None:
        with suppress(OSError):  # Another user's record can't be removed.
            self.path.unlink()


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _started(pid: int) -> float:
    # In ticks since boot. psutil's create_time() is wall time, which moves when the clock is set.
    return float(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def state_folder() -> Path:
    folder = Path(os.environ.get("PERWATT_STATE_DIR") or "/var/tmp/perwatt")
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
    except OSError as error:
        raise _unusable(folder, error) from None
    return folder


def record(kind: str, change: object, path: Path | None = None) -> Path:
    """Write down a change before making it, or rewrite the record at `path`. Remove the file once it is undone."""
    path = path or state_folder() / f"{kind}-{uuid.uuid4().hex}.json"
    try:
        with replacing(path, mode=0o644, keep_owner=True) as file:
            file.write(msgspec.json.encode(_Record(ProcessId.of(os.getpid()), change)))
    except OSError as error:
        raise _unusable(path.parent, error) from None
    return path


def orphans(kind: str, change_type: type[T]) -> list[Orphan[T]]:
    """The records of one kind that a dead perwatt left, oldest first."""
    found = []
    for path in state_folder().glob(f"{kind}-*.json"):
        with suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
            info = path.lstat()
            if not stat.S_ISREG(info.st_mode) or info.st_size > LARGEST_RECORD_BYTES:
                continue
            entry = msgspec.json.decode(path.read_bytes(), type=_Record[msgspec.Raw])
            if not entry.owner.alive():
                change = msgspec.json.decode(entry.change, type=change_type)
                found.append((info.st_mtime_ns, Orphan(path, info.st_uid, entry.owner.boot_id == boot_id(), change)))
    return [orphan for _, orphan in sorted(found, key=lambda pair: pair[0])]


@contextmanager
def lock(name: str, refusal: str) -> Iterator[None]:
    """Hold a machine-wide lock, or raise InputError(refusal). The kernel releases it even if we are killed."""
    path = state_folder() / f"{name}.lock"
    try:
        with suppress(FileExistsError):  # In a sticky folder, O_CREAT on another user's file is refused even to root.
            created = os.open(path, os.O_CREAT | os.O_EXCL)
            os.fchmod(created, 0o644)
            os.close(created)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise _unusable(path.parent, error) from None
    with held(descriptor, refusal):
        yield


@contextmanager
def held(descriptor: int, refusal: str) -> Iterator[None]:
    """Lock an open file or folder, and close it at the end."""
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
        yield
    finally:
        os.close(descriptor)


def _unusable(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"Can't keep undo records in {folder}: {error.strerror}. Set PERWATT_STATE_DIR to another folder."
    )
