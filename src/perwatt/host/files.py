"""Atomic file writes. Under sudo, the files belong to the user who ran it."""

import errno
import gzip
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from perwatt.host.secrets import without_secrets
from perwatt.records.errors import InputError, PerwattError

T = TypeVar("T")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (errno.ENOENT, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR, errno.EISDIR)
GZIP_LEVEL = 3  # Higher levels take several times as long over a run's numbers, for little.


def expanded(name: str) -> Path:
    """Expand `~`. An unknown `~user` stays as it is, where Path.expanduser would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def error_of(error: OSError) -> PerwattError:
    """Convert an unexpected OSError. An unusable path counts as bad input, but a full disk does not."""
    cause = error.strerror or str(error)
    if error.filename is None:
        return PerwattError(f"Can't write the output: {cause}." if error.errno in _NO_ROOM else f"{cause}.")
    kind = InputError if error.errno in _BAD_PATH else PerwattError
    return kind(f"Can't use {error.filename}: {cause}.")


def invoking_user() -> tuple[int, int] | None:
    """The user and group ids behind `sudo`, or None without it."""
    if os.geteuid() != 0 or os.environ.get("SUDO_UID", "0") == "0":
        return None
    return int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", "0"))


def hand_over(path: Path) -> None:
    """Under `sudo`, give a file that we made to the invoking user."""
    if user := invoking_user():
        os.chown(path, *user, follow_symlinks=False)


def make_folder(path: Path) -> Path:
    try:
        for folder in [*reversed(path.absolute().parents), path]:
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                hand_over(folder)
    except OSError as error:
        raise InputError(f"Can't make the folder {path}: {error.strerror}.") from None
    return path


@contextmanager
def replacing(path: Path, *, mode: int | None = None, keep_owner: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has filled it. Raises OSError."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not keep_owner:
            hand_over(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, data: bytes | str, *, executable: bool = False) -> None:
    make_folder(path.parent)
    try:
        with replacing(path, mode=0o755 if executable else None) as file:
            file.write(data.encode(errors="replace") if isinstance(data, str) else data)
    except OSError as error:
        raise PerwattError(f"Can't write {path}: {error.strerror}.") from None


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: Any) -> None:
    """A name that ends in `.gz` is compressed. Secrets are left out."""
    safe = without_secrets(value)
    write_file(path, gzip.compress(msgspec.json.encode(safe), GZIP_LEVEL) if path.suffix == ".gz" else to_json(safe))


def read_json(path: Path, kind: type[T]) -> T:
    try:
        data = path.read_bytes()
        return msgspec.json.decode(gzip.decompress(data) if path.suffix == ".gz" else data, type=kind)
    except (OSError, EOFError, RecursionError, UnicodeDecodeError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None
