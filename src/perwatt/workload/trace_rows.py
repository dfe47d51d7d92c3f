"""The requests of a trace file, in the file's order, as columns."""

import itertools
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from perwatt.inputs.columns import BadCell, Values
from perwatt.inputs.numbers import CountColumn
from perwatt.inputs.tables import CsvTable, Header, JsonTable, Row
from perwatt.inputs.times import UNIX_TIMES_S, TimeColumn
from perwatt.records.errors import InputError
from perwatt.records.load import MAX_TOKENS
from perwatt.workload.trace_header import EXAMPLE, Layout, Positions, count_required, is_left_out, layout_of, marks_in
from perwatt.workload.trace_prefixes import HashIds

BATCH_ROWS = 512  # Larger batches fall out of the CPU's cache.
MAX_HEADERS = 1000  # JSON rows may differ in their keys. We remember the layouts of so many.
_CACHE_FIELDS = ("cached", "cache_read", "cache_written")
_MIDNIGHT = re.compile(r"[ T](?:0?0:00(?::00(?:\.0+)?)?Z?|12:00(?::00)? AM)$")  # A spreadsheet adds this to a day.


class TraceRows:
    def __init__(self, file: TextIO, path: str, *, is_json: bool) -> None:
        self.path = path
        self.layout: Layout  # of the first row
        self.times: TimeColumn
        self.left_out = 0  # rows that are marked as failed, cached or no chat
        self.places = array("i")  # the line or item of each row
        self.estimated = bytearray()  # for each row, whether the router estimated its lengths
        self.rates: set[str] = set()  # a few of the values in the column of rates, if there is one
        self.hash_ids = HashIds()
        self._names: dict[str, str] = {}
        self._counts: dict[str, CountColumn] = {}
        self._page_time = self._page_offset = 0.0
        self.table: CsvTable | JsonTable
        requests = self._requests(self._json_rows(file) if is_json else self._csv_rows(file))
        while batch := list(itertools.islice(requests, BATCH_ROWS)):
            self._add(dict(zip(("place", *Positions._fields), zip(*batch, strict=True), strict=True)))
        if not self.places:
            why = ": all are marked as failed, cached or no chat" if self.left_out else ""
            raise InputError(f"{path} holds no requests{why}.")

    def _json_rows(self, file: TextIO) -> Iterator[Row]:
        self.table = JsonTable(file, self.path, lambda header: count_required(header) == 3)
        return self.table.rows()

    def _csv_rows(self, file: TextIO) -> Iterator[Row]:
        self.table = table = CsvTable(file, self.path, count_required)
        if not count_required(table.header):
            raise InputError(
                f"{self.path} has no header that names a time and two lengths. Add one, such as: {EXAMPLE}."
            )
        self.layout = layout_of(table.header, table.first_row, f"{self.path}, line {table.header_line}")
        return table.rows(self.layout.positions[:3])

    def _requests(self, rows: Iterator[Row]) -> Iterator[tuple[Any, ...]]:
        """For each row that is not left out, its place and then a cell for each field of Positions."""
        known: dict[Header, tuple[list[tuple[int, str]], Callable[[list[Any]], tuple[Any, ...]] | None]] = {}
        for place, header, cells in rows:
            marks, pick = known.get(header) or (marks_in(header), None)
            # A failed request may lack its lengths, so this comes before the search for them.
            if marks and any(is_left_out(name, str(cells[at])) for at, name in marks):
                self.left_out += 1
                continue
            if pick is None:
                positions = self._layout_of(header, cells, place).positions
                pick = itemgetter(-1, *(-2 if at is None else at for at in positions))
                if len(known) < MAX_HEADERS:
                    known[header] = marks, pick
            cells += ("", place)
            yield pick(cells)

    def _layout_of(self, header: Header, cells: list[Any], place: int) -> Layout:
        where = f"{self.path}, {self.table.counted_in} {place}"
        layout = self.layout if isinstance(self.table, CsvTable) else layout_of(header, cells, where)
        if not self._names:
            self.layout = layout
        elif layout.unit_s != self.layout.unit_s:
            raise InputError(f'{where} has "{layout.names["time"]}" where the first row has "{self._names["time"]}".')
        self._names = layout.names | self._names
        return layout

    def _add(self, batch: dict[str, Sequence[Any]]) -> None:
        rows_before, point_is_decimal = len(self.places), self.table.point_is_decimal
        self.places.extend(batch["place"])
        times = self._whole_times(batch)
        if not rows_before:
            self.times = TimeColumn(times[0], point_is_decimal=point_is_decimal)
        with self.located("time"):
            self.times.add(times)
        for field in ("prompt", "output", *(field for field in _CACHE_FIELDS if field in self._names)):
            if field not in self._counts:
                self._counts[field] = CountColumn(point_is_decimal=point_is_decimal)
                if rows_before:
                    self._counts[field].add(["0"] * rows_before)
            cells = _texts(batch[field])
            with self.located(field):
                self._counts[field].add([cell.strip() or "0" for cell in cells] if field in _CACHE_FIELDS else cells)
        if any(batch["hash_ids"]):
            with self.located("hash_ids"):
                self.hash_ids.add(batch["hash_ids"], batch["block_tokens"], batch["session"], rows_before)
        self.estimated += bytes([source == "estimate" for source in batch["token_source"]])
        if "rate" in self._names and len(self.rates) < 2:
            self.rates.update(_texts(batch["rate"]))

    def _whole_times(self, batch: dict[str, Sequence[Any]]) -> list[str]:
        times = batch["time"]
        if "page_time" in self._names:
            times = list(map(self._since_start, times, batch["page_time"]))
        if "day" in self._names:
            return [
                f"{_MIDNIGHT.sub('', day.strip())} {time}"
                for day, time in zip(_texts(batch["day"]), times, strict=True)
            ]
        return _texts(times)

    def _since_start(self, time: Any, page_time: Any) -> Any:
        """A subagent's requests count their times from its own start, if the first would otherwise precede that."""
        if not (isinstance(time, int | float) and isinstance(page_time, int | float) and page_time < UNIX_TIMES_S[0]):
            return time
        if page_time != self._page_time:
            self._page_time, self._page_offset = page_time, page_time if time < page_time else 0
        return time + self._page_offset

    def tokens(self, field: str) -> NDArray[np.int32]:
        """One of the columns of token counts, which can be taken once. It is all zeros if the trace lacks it."""
        if field not in self._counts:
            return np.zeros(len(self.places), np.int32)
        with self.located(field):
            counts: Values = self._counts.pop(field).values()
            if len(bad := np.flatnonzero((counts < 0) | (counts > MAX_TOKENS))):
                problem = "is negative" if counts[bad[0]] < 0 else f"is above the limit of {MAX_TOKENS:,} tokens"
                raise BadCell(int(bad[0]), problem, f"{counts[bad[0]]:.0f}")
        return counts.astype(np.int32)

    @contextmanager
    def located(self, field: str) -> Iterator[None]:
        """Turn a BadCell in this column into an error that names its file, line and column."""
        try:
            yield
        except BadCell as bad:
            place = f"{self.table.counted_in} {self.places[bad.index]}"
            raise InputError(f"{self.path}, {place}: {self._names[field]} {bad.problem}.") from None


def _texts(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]
