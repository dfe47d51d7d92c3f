"""The output, in OpenAI's Batch format. It is the job's only record: whatever has a whole row in it is done."""

import os
import re
import stat
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from perwatt.feed.rows import Row
from perwatt.host.files import hand_over, make_folder, replacing
from perwatt.host.undo import held
from perwatt.records.errors import InputError, PerwattError

MAX_ROW_BYTES = 256 << 20
_OUR_ID = re.compile(r"batch_req_[0-9a-f]{16}_([0-9a-f]{8})")  # it ends in the checksum of the request's line
# Readers that split on any Unicode line break would cut a row at these. In JSON they can stand only inside a string.
_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class _Written(msgspec.Struct, gc=False):
    custom_id: str
    response: msgspec.Raw
    error: Any = None
    id: str = ""


_decode_row = msgspec.json.Decoder(_Written).decode


class Done:
    """The ids that have a row, by their 64-bit hashes: 12 bytes each, however long the id."""

    def __init__(self) -> None:
        self.failed = 0
        self._hashes, self._checksums = array("q"), array("I")

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, row: _Written) -> None:
        ours = None if row.error else _OUR_ID.fullmatch(row.id)  # the user may have corrected a line that failed
        self._hashes.append(hash(row.custom_id))
        self._checksums.append(int(ours[1], 16) if ours else 0)
        self.failed += bool(row.error)

    def sort(self) -> None:
        hashes, checksums = np.asarray(self._hashes), np.asarray(self._checksums)
        order = np.argsort(hashes)
        hashes[:], checksums[:] = hashes[order], checksums[order]

    def checksum_of(self, custom_id: str) -> int | None:
        """None where it has no row, and 0 where its row does not say."""
        place = bisect_left(self._hashes, wanted := hash(custom_id))
        return self._checksums[place] if place < len(self._hashes) and self._hashes[place] == wanted else None


class Results:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self.is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self.done = Done()
        self._rows: list[bytes] = []
        self._size = 0  # that the file has, if nothing else has touched it
        self._number = int.from_bytes(os.urandom(7))

    def add(self, row: Row, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        self._number += 1
        name = f"batch_req_{self._number:016x}_{row.checksum:08x}"
        data = msgspec.json.encode({"id": name, "custom_id": row.custom_id, "response": response, "error": error})
        data = data.replace(b"\n", b" ").replace(b"\r", b" ")  # of a server that indents its JSON
        for character, escape in () if data.isascii() else _BREAKS.items():
            data = data.replace(character, escape)
        self._rows.append(data + b"\n")

    def flush(self) -> None:
        data, self._rows, written = b"".join(self._rows), [], 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, memoryview(data)[written:])
        except OSError as error:
            with suppress(OSError):
                torn = written - (data.rfind(b"\n", 0, written) + 1)
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - torn)
            raise _cannot_write(self.path, error) from None
        self._size += written

    def check_in_place(self) -> None:
        """Our descriptor goes on working when the file is removed, or replaced as an editor saves it."""
        if not self.is_file:
            return
        try:
            found, ours = self.path.stat(), os.fstat(self._descriptor)
        except FileNotFoundError:
            what = "removed or moved"
        except OSError as error:
            raise _cannot_write(self.path, error) from None
        else:
            if os.path.samestat(found, ours) and ours.st_size == self._size:
                return
            what = "changed by another program"
        raise PerwattError(f"{self.path} was {what} while the job ran. The same command sends the rows that it lacks.")

    def read_back(self) -> None:
        """Read which rows are done, and truncate a last row that a kill left incomplete."""
        with self.path.open("rb") as file:
            for line, row in _rows_in(file, self.path):
                self._size += len(line)
                if row:
                    self.done.add(row)
        self.done.sort()
        if self._size < (size := os.fstat(self._descriptor).st_size):
            os.ftruncate(self._descriptor, self._size)
        elif self._size > size:  # the last row is whole but for its newline
            self._size, self._rows = size, [b"\n"]


@contextmanager
def open_results(path: Path, *, retry_failed: bool = False) -> Iterator[Results]:
    """The file, locked against a second job."""
    if retry_failed and path.is_file():
        with open_results(path) as results:
            if results.done.failed:
                _drop_failed(path.resolve())
    try:
        new = not path.exists()
        descriptor = os.open(make_folder(path.parent) / path.name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        if new:
            hand_over(path)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from None
    with held(descriptor, f"Another perwatt feed is writing to {path}. Wait for it, or choose another --out."):
        results = Results(path, descriptor)
        if results.is_file:
            results.read_back()
        try:
            yield results
        finally:
            results.flush()
        try:
            if results.is_file:
                os.fsync(descriptor)  # a network disk may tell of being full only now
        except OSError as error:
            raise _cannot_write(path, error) from None


def _rows_in(file: BinaryIO, path: Path) -> Iterator[tuple[bytes, _Written | None]]:
    """Each whole line, with a newline. A torn last one is left out; any other damage is the user's to look at."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), b""), 1):
        try:
            row = _decode_row(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            ours = number > 1 or b'{"id"'.startswith(line.rstrip(b"\0\n")[:5])
            if ours and not isinstance(error, msgspec.ValidationError) and not file.read(1):
                return
            raise InputError(
                f"{path}, line {number} is not a row of Batch output, and the file was left as it is. Choose another"
                " --out, or remove that line."
            ) from None
        if line.endswith(b"\n"):
            yield line, row
        elif row:
            yield line + b"\n", row


def _drop_failed(path: Path) -> None:
    try:
        with path.open("rb") as old, replacing(path, mode=stat.S_IMODE(path.stat().st_mode)) as new:
            new.writelines(line for line, row in _rows_in(old, path) if row and not row.error)
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> PerwattError:
    return PerwattError(
        f"Can't write {path}: {error.strerror}. The rows so far are kept. If the disk is full, make room; the same"
        " command then resumes."
    )
