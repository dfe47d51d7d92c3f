"""The rows that are still to do. A file is checked whole before anything is sent; a pipe is checked as it comes."""

import asyncio
import os
import queue
import stat
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from perwatt.feed.results import Done
from perwatt.feed.rows import Defaults, Line, Row, read_lines, row_of
from perwatt.records.errors import InputError

READ_AHEAD = 4  # reads
MOST_MODELS = 1000


class PendingRows:
    def __init__(self, descriptor: int, name: str, defaults: Defaults) -> None:
        self.defaults, self.name = defaults, name
        self.total: int | None = None  # of a pipe, known only at its end
        self.skipped = 0  # rows that already have a result
        self.exhausted = False
        self.models: set[str | None] = set()  # that rows name, with None for those that name none
        self._descriptor, self._done = descriptor, Done()
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._first_reads = array("q")  # a hash of each read when the file was checked
        self._seen: set[int] = set()
        self._lines: deque[Line] = deque()
        self._reads: queue.Queue[list[Line] | InputError] = queue.Queue(READ_AHEAD)
        self._stopped = False

    def check(self) -> None:
        """Refuse a file that holds no request, or one id twice. It costs 8 bytes a line."""
        if not self._is_file:
            return
        hashes, good, fault = array("q"), 0, None
        for row in self._all_rows():
            self._note_model(row)
            hashes.append(hash(row.custom_id))
            good += row.fault is None
            fault = fault or row.fault
        if not good:
            raise InputError(
                f"{self.name} holds no request. {fault or 'It is empty.'} Each line must be one JSON object in UTF-8"
                " (`jq -c '.[]'` makes that of a JSON list); a .txt file may hold one prompt a line."
            )
        self.total, ordered = len(hashes), np.sort(np.frombuffer(hashes, np.int64))
        if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
            first, second = np.flatnonzero(np.frombuffer(hashes, np.int64) == twice[0])[:2]
            a, b = (row for place, row in enumerate(self._all_rows()) if place in (first, second))
            raise InputError(
                f'{self.name}: lines {a.number} and {b.number} both have the id "{a.custom_id[:80]}" ({len(twice):,}'
                " duplicate ids in all). Give each line an id of its own. Nothing was sent."
            )

    def resume_from(self, done: Done) -> None:
        self._done = done
        if self._is_file and done:
            self.skipped = sum(map(self._has_result, self._all_rows()))

    def start(self, wake: Callable[[], None]) -> None:
        """Read on a thread, since a pipe or a network disk can block for any length of time."""
        loop = asyncio.get_running_loop()

        def hand_over(read: list[Line] | InputError) -> None:
            self._reads.put(read)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(wake)

        def read_all() -> None:
            try:
                for lines in self._from_the_start() if self._is_file else read_lines(self._descriptor, self.name):
                    hand_over(lines)
                    if self._stopped:
                        return
                hand_over([])
            except InputError as error:
                hand_over(error)

        threading.Thread(target=read_all, name="feed-reader", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        with suppress(queue.Empty):
            self._reads.get_nowait()

    def take(self) -> Row | None:
        """None when there is no row at hand: `exhausted` then says whether more will come."""
        while self._lines or self._refill():
            row = row_of(self._lines.popleft(), self.defaults)
            if not self._is_file:
                self._refuse_repeat(row)
                self._note_model(row)
            if not self._has_result(row):
                return row
            self.skipped += not self._is_file
        return None

    def _refill(self) -> bool:
        if self.exhausted or self._reads.empty():
            return False
        if isinstance(read := self._reads.get(), InputError):
            raise read
        self._lines, self.exhausted = deque(read), not read
        if self.exhausted and not self._is_file:
            self.total = len(self._seen)
        return bool(read)

    def _from_the_start(self) -> Iterator[list[Line]]:
        """Once the file is checked, it must read the same: else rows would go missing, or be sent unchecked."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        reads = read_lines(self._descriptor, self.name)
        if self.total is None:
            for lines in reads:
                self._first_reads.append(hash(tuple(lines)))
                yield lines
            return
        for lines, first in zip_longest(reads, self._first_reads):
            if lines is None or hash(tuple(lines)) != first:
                raise InputError(
                    f"{self.name} held {self.total:,} rows when it was checked, and has changed since. The results so"
                    " far are kept. Once it is whole, the same command resumes."
                )
            yield lines

    def _note_model(self, row: Row) -> None:
        if not row.fault:
            self.models.add(row.model if len(self.models) < MOST_MODELS else None)

    def _all_rows(self) -> Iterator[Row]:
        for lines in self._from_the_start():
            for number, text in lines:
                if number == 1 and text in (b"[", b"{") and not self.defaults.text:
                    raise InputError(f"{self.name} is JSON, not JSON Lines. `jq -c '.[]'` puts each item on one line.")
                yield row_of((number, text), self.defaults)

    def _refuse_repeat(self, row: Row) -> None:
        if hash(row.custom_id) in self._seen:
            raise InputError(
                f'{self.name}, line {row.number}: "{row.custom_id[:80]}" is a duplicate id. Give each line an id of its'
                " own, and run the same command again."
            )
        self._seen.add(hash(row.custom_id))

    def _has_result(self, row: Row) -> bool:
        checksum = self._done.checksum_of(row.custom_id)
        if checksum and checksum != row.checksum:
            raise InputError(
                f'{self.name}, line {row.number}: the output already answers "{row.custom_id[:80]}", but for another'
                " request. Is it the output of another file? Choose another --out."
            )
        return checksum is not None
