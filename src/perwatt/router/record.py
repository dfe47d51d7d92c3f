"""`--record`: the traffic as a trace, with its prefix sharing and with no text, key or address."""

import hashlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perwatt.host.files import hand_over, make_folder
from perwatt.records.errors import InputError
from perwatt.router.prefixes import Prefix, Recent

log = logging.getLogger("perwatt.router")

HEADER = b"timestamp,prompt_tokens,output_tokens,status,token_source,block_tokens,hash_ids\n"
BLOCK_TOKENS = 64
MAX_BLOCKS = 4096
MAX_QUEUED = 2048  # rows that wait for a slow disk
KEYS = 1 << 18
CLOSE_WAIT_S = 5.0


class Row(NamedTuple):
    timestamp: float
    prompt_tokens: int
    output_tokens: int
    status: str
    counted: bool  # by the server, not by our estimate
    prefix: Prefix
    estimated_tokens: int  # the scale of the prefix


class Recorder:
    """It writes on a thread, and drops rows rather than hold up or fail a request."""

    def __init__(self, path: Path, on_dropped: Callable[[], None]) -> None:
        self._path, self._on_dropped, self._descriptor = path, on_dropped, _open(path)
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._salt = os.urandom(16)  # never stored, so that no guess at a prompt can be checked against the file
        self._ends: Recent[int] = Recent(KEYS)
        self._thread = threading.Thread(target=self._keep_writing, name="recorder", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._rows.qsize() < MAX_QUEUED:
            self._rows.put(row)
        else:
            self._on_dropped()

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(CLOSE_WAIT_S)

    def _keep_writing(self) -> None:
        failing = False
        for row in iter(self._rows.get, None):
            source, blocks = "usage" if row.counted else "estimate", " ".join(self._block_ids(row))
            cells = (f"{row.timestamp:.3f}", row.prompt_tokens, row.output_tokens, row.status, source, BLOCK_TOKENS)
            try:
                self._follow_path()
                self._write(f"{','.join(map(str, cells))},{blocks}\n".encode())
                failing = False
            except (OSError, InputError) as error:
                self._on_dropped()
                if not failing:
                    cause = f"Can't write {self._path}: {error.strerror}." if isinstance(error, OSError) else error
                    log.info(f"{cause} Requests go on, and are not recorded.")
                failing = True
        os.close(self._descriptor)

    def _follow_path(self) -> None:
        """Open the path again if its file was removed, moved or replaced, as log rotation does."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                return
        old, self._descriptor = self._descriptor, _open(self._path)
        os.close(old)
        log.info(f"{self._path} was moved or removed, so the recording goes on in a new file of that name.")

    def _write(self, line: bytes) -> None:
        written = 0
        if not os.fstat(self._descriptor).st_size:  # the disk was full at the start, or the file was emptied since
            line = HEADER + line
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
            raise

    def _block_ids(self, row: Row) -> list[str]:
        """Blocks of equal tokens, each named after the piece of the prompt in which it ends.

        Bytes become tokens at another rate in each prompt. So a piece keeps the place that it got when first seen.
        """
        keys, estimates = row.prefix
        known = self._ends.depth(keys)
        ends = [self._ends.get(key) or 0 for key in keys[:known]]
        start, start_estimate = (ends[-1], estimates[known - 1]) if known else (0, 0)
        scale = max(row.prompt_tokens - start, 0) / max(row.estimated_tokens - start_estimate, 1)
        ends += [start + round((estimate - start_estimate) * scale) for estimate in estimates[known:]]
        if row.status == "ok":
            self._ends.update(dict(zip(keys, ends, strict=True)))
        ids: list[str] = []
        for key, end in zip(keys, ends, strict=True):
            for place in range(len(ids), min(min(end, row.prompt_tokens) // BLOCK_TOKENS, MAX_BLOCKS)):
                ids.append(hashlib.blake2s(b"%d %d" % (key, place), key=self._salt, digest_size=6).hexdigest())
        return ids


def _open(path: Path) -> int:
    """A new file, or an earlier recording to go on with."""
    try:
        new = not path.exists()
        with (make_folder(path.parent) / path.name).open("a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size and os.pread(file.fileno(), len(HEADER), 0) != HEADER:
                raise InputError(f"--record {path}: that file exists, and is no recording. Choose another name.")
            if new:
                hand_over(path)
            with suppress(OSError):  # a full disk is no reason not to serve
                if not size:
                    file.write(HEADER)
                elif os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.write(b"\n")
            return os.dup(file.fileno())
    except OSError as error:
        raise InputError(f"--record {path}: {error.strerror}.") from None
