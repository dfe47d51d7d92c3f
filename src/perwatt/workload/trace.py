"""Traces: a time and two lengths for each request, in CSV, TSV or JSON."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perwatt.inputs.cells import DAY_S, BadCell
from perwatt.records.errors import InputError
from perwatt.workload import files, trace_columns
from perwatt.workload.trace_columns import Column, Numbers
from perwatt.workload.trace_rows import Batch, Rows

MAX_MB = 8192
MAX_ROWS = 20_000_000
BATCH_ROWS = 2048  # few enough to stay in the CPU's cache as strings, and enough for NumPy to pay
BLOCK_TOKENS = 512  # of each of Mooncake's hash_ids, and of others where no block_tokens is given
_MIDNIGHT = re.compile(r"[ T](?:0?0:00(?::00(?:\.0+)?)?Z?|12:00(?::00)? AM)$")  # which a spreadsheet adds to a day


@dataclass
class _Prefixes:
    """The hash_ids of all rows, in the file's order. As one text they take a tenth of the memory of tuples."""

    text: bytearray = field(default_factory=bytearray)
    ends: "array[int]" = field(default_factory=lambda: array("q", [0]))

    def add(self, ids: Sequence[Any], sizes: Sequence[Any], rows_before: int) -> None:
        self.ends.extend(itertools.repeat(len(self.text), rows_before + 1 - len(self.ends)))
        for index, (row_ids, size) in enumerate(zip(ids, sizes, strict=True), rows_before):
            if row_ids:
                self.text += f"{_block_tokens(size, index)} {_ids_text(row_ids, index)}".encode()
            self.ends.append(len(self.text))

    def of(self, row: int) -> tuple[int, list[str]]:
        if row + 1 >= len(self.ends) or self.ends[row] == self.ends[row + 1]:
            return BLOCK_TOKENS, []
        size, *ids = self.text[self.ends[row] : self.ends[row + 1]].decode().split()
        return int(size), ids


@dataclass(frozen=True, eq=False)
class Trace:
    """Columns, in order of time."""

    times_s: Numbers
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    skipped: int  # rows that are no chat which the engine served; logs often mark a failure by a length of 0
    in_milliseconds: bool  # only because the columns have Mooncake's names
    _prefixes: _Prefixes
    _file_rows: NDArray[np.int32] | None  # where each request stands in the file, if there are prefixes

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def span_s(self) -> float:
        return float(self.times_s[-1] - self.times_s[0])

    def blocks(self, row: int) -> list[tuple[str, int]]:
        """The id and tokens of each block that the prompt begins with."""
        if self._file_rows is None:
            return []
        size, ids = self._prefixes.of(self._file_rows[row])
        tokens = int(self.prompt_tokens[row])
        return [(block, min(size, tokens - start)) for block, start in zip(ids, range(0, tokens, size), strict=False)]


@files.once_per_version
def read_trace(path: str) -> Trace:
    with files.opened(path, MAX_MB, MAX_ROWS, errors="replace") as (file, is_json), _long_cells(path):
        rows = Rows(file, path, is_json=is_json)
        table = _Table(rows, path)
    times_s, prompts, outputs = table.columns()
    sent = (prompts > 0) & (outputs > 0)
    skipped = rows.left_out + int(np.count_nonzero(~sent))
    for row in np.searchsorted(table.places, rows.called_total):
        sent[row] &= not (row > 1 and prompts[row] == prompts[:row].sum() and outputs[row] == outputs[:row].sum())
    if not sent.any():
        raise InputError(f"{path}: every row has a length of 0, so there is nothing to send.")
    order = np.argsort(times_s, kind="stable").astype(np.int32)
    order = order[sent[order]]
    file_rows = order if table.prefixes.text else None
    return Trace(
        times_s[order], prompts[order], outputs[order], skipped, table.in_milliseconds, table.prefixes, file_rows
    )


@contextmanager
def _long_cells(path: str) -> Iterator[None]:
    """A column that we don't read may hold whole prompts."""
    earlier = csv.field_size_limit(files.MAX_CELL_MB << 20)
    try:
        yield
    except csv.Error:
        raise InputError(
            f"{path} has a cell above the limit of {files.MAX_CELL_MB} MB. Is a quote left open?"
        ) from None
    finally:
        csv.field_size_limit(earlier)


class _Table:
    def __init__(self, rows: Rows, path: str) -> None:
        self._rows, self._path = rows, path
        self._times = Column(lambda batch, first: trace_columns.plain_times(batch, first, rows.dot_is_decimal))
        self._prompts, self._outputs = Column(trace_columns.plain_lengths), Column(trace_columns.plain_lengths)
        self.places, self.prefixes, self.in_milliseconds = array("i"), _Prefixes(), False
        for batch in rows.batches(BATCH_ROWS):
            self._add(batch)
        if not self.places:
            why = ": all are marked as failed, cached or no chat" if rows.left_out else ""
            raise InputError(f"{path} holds no requests{why}.")

    def _add(self, batch: Batch) -> None:
        places, times, prompts, outputs, days, ids, sizes = batch
        self.places.extend(places)
        if any(days):
            times = tuple(
                f"{_MIDNIGHT.sub('', str(day).strip())} {time}" for day, time in zip(days, times, strict=True)
            )
        for column, cells in ((self._times, times), (self._prompts, prompts), (self._outputs, outputs)):
            column.add(cells)
        if any(ids):
            with self._placed("hash_ids"):
                self.prefixes.add(ids, sizes, len(self.places) - len(places))

    def columns(self) -> tuple[Numbers, NDArray[np.int32], NDArray[np.int32]]:
        names, lengths = (
            self._rows.layout.names,
            partial(trace_columns.lengths, dot_is_decimal=self._rows.dot_is_decimal),
        )
        with self._placed(names[0]):
            times_s = self._seconds()
        with self._placed(names[1]):
            prompts = self._prompts.read(lengths, np.int32)
        with self._placed(names[2]):
            return times_s, prompts, self._outputs.read(lengths, np.int32)

    def _seconds(self) -> Numbers:
        layout, first = self._rows.layout, self._times.first
        times = self._times.read(partial(trace_columns.times, dot_is_decimal=self._rows.dot_is_decimal), float)
        if layout.rival and (steps := np.diff(times)).min(initial=0) < 0 < steps.max(initial=0):
            raise InputError(
                f'{self._path}: "{layout.names[0]}" is in no order, so it may be how long each request took, and '
                f'"{layout.rival}" holds dates. Name the column with the whole time of arrival "timestamp".'
            )
        if trace_columns.is_count(first):
            names = tuple(map(files.plain_name, layout.names))
            self.in_milliseconds = names == trace_columns.MOONCAKE and bool(times.min() < trace_columns.UNIX_TIMES_S[0])
            times *= trace_columns.unit_s(times, names)
        elif trace_columns.is_clock(first) and times.max() < DAY_S:
            return trace_columns.past_midnights(times)
        return times

    @contextmanager
    def _placed(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadCell as bad:
            place = f"{self._rows.counted_in} {self.places[bad.index]}"
            raise InputError(f"{self._path}, {place}: {name} {bad.problem}.") from None


def _ids_text(ids: Any, index: int) -> str:
    if isinstance(ids, str):
        return re.sub(r"[\[\],;|'\"]", " ", ids)
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, float, str}:
        raise BadCell(index, f"must be a list of ids, one for each {BLOCK_TOKENS} tokens of the prompt")
    return " ".join(str(int(block) if type(block) is float else block).replace(" ", "_") for block in ids)


def _block_tokens(size: Any, index: int) -> int:
    text = str(size or BLOCK_TOKENS).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise BadCell(index, f'has block_tokens "{text[:60]}", which is not a whole number above 0')
    return int(text)
