"""The rows of a trace file, a batch at a time, so that a file of any size takes little memory."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TextIO

import numpy as np

from perwatt.inputs import cells
from perwatt.records.errors import InputError
from perwatt.workload import files
from perwatt.workload.trace_header import EXAMPLE, UNIT_OF, Layout, is_left_out, layout_of, marks_in, recognised

HEADER_WITHIN_LINES = 50
LONGEST_HEADER = 10_000
MOST_KEY_SETS = 1000  # of JSON rows, whose layouts are remembered
_TOTALS = frozenset(("total", "totals", "sum", "grand total"))
_END = "\x1e"  # a last line of our own: a cell that holds it was never closed

Row = tuple[Any, ...]  # the line or item, and then a cell for each position in a Layout
Batch = tuple[Sequence[Any], ...]  # some Rows, as columns
Known = dict[tuple[str, ...], tuple[list[tuple[int, str]], Any]]  # by a JSON row's keys: its marks and its picker


class Rows:
    """Read once. The attributes fill in as the rows go by."""

    def __init__(self, file: TextIO, path: str, *, is_json: bool) -> None:
        self._file, self._path, self._is_json = file, path, is_json
        self.layout: Layout
        self.dot_is_decimal = True
        self.counted_in = "line"
        self.left_out = 0
        self.called_total: list[int] = []  # lines that are sums, unless "Total" is a prompt

    def batches(self, size: int) -> Iterator[Batch]:
        return self._json_batches(size) if self._is_json else self._csv_batches(size)

    def _csv_batches(self, size: int) -> Iterator[Batch]:
        top = list(itertools.islice(self._file, 2 * HEADER_WITHIN_LINES))
        above, separator, header = _header(top[:HEADER_WITHIN_LINES], self._path)
        self.dot_is_decimal = separator != ";"
        sample = csv.reader(top[above:], delimiter=separator, skipinitialspace=True)
        first = next((row for row in sample if len(row) >= 3 and sum(map(cells.is_number, row)) >= 2), [])
        self.layout = layout_of(header, first, f"{self._path}, line {above}")
        unread, done = itertools.chain(top[above:], self._file, [_END]), above
        while lines := list(itertools.islice(unread, size)):
            if batch := self._plain_batch(lines, done, separator, header):
                done += len(lines)
                yield batch
                continue
            # A quoted cell may go on past these lines.
            reader = csv.reader(itertools.chain(lines, unread), delimiter=separator, skipinitialspace=True)
            if rows := list(self._requests_in(reader, len(lines), done, header)):
                yield tuple(zip(*rows, strict=True))
            done += reader.line_num

    def _plain_batch(self, lines: list[str], done: int, separator: str, header: list[str]) -> Batch | None:
        """Where each line is evidently one request, NumPy reads them several times as fast."""
        text, layout, marks = "".join(lines), self.layout, marks_in(header)
        if '"' in text or text.count(separator) != len(lines) * (len(header) - 1):
            return None
        used = sorted({0, *(at for at in layout[:6] if at is not None), *dict(marks)})
        kinds = [(str(at), float if at in layout[1:3] else object) for at in used]
        try:
            table = np.loadtxt(lines, kinds, comments=None, delimiter=separator, usecols=used, ndmin=1)
        except ValueError:
            return None
        columns: dict[int, Any] = {at: table[str(at)] if at in layout[1:3] else table[str(at)].tolist() for at in used}
        times = columns[layout.time]
        is_plain = (
            len(table) == len(lines)
            and min(times)[:1].isdigit()
            and max(times)[:1].isdigit()
            and (self.dot_is_decimal or "." not in text)
            and (0 in layout[:3] or _TOTALS.isdisjoint(cell.strip().lower() for cell in set(columns[0])))
            and not any(is_left_out(name, cell) for at, name in marks for cell in set(columns[at]))
        )
        numbers = range(done + 1, done + 1 + len(lines))
        return _picker(layout)(columns | {-2: [""] * len(lines), -1: numbers}) if is_plain else None

    def _requests_in(self, reader: Any, lines: int, done: int, header: list[str]) -> Iterator[Row]:
        pick, marks, separator = _picker(self.layout), marks_in(header), reader.dialect.delimiter
        width, prompt, output = len(header), self.layout.prompt, self.layout.output
        while (before := reader.line_num) < lines:
            row, line = next(reader), done + before + 1
            if reader.line_num > before + 1:
                self._check_quotes(row, line, separator)
            is_plain = len(row) == width and row[0][:1].isdigit() and row[prompt].isdigit() and row[output].isdigit()
            if is_plain or self._is_request(row, line, separator, header):
                if marks and any(is_left_out(name, row[at]) for at, name in marks):
                    self.left_out += 1
                else:
                    yield pick([*row, "", line])

    def _is_request(self, row: list[str], line: int, separator: str, header: list[str]) -> bool:
        """It also gives the row the header's width."""
        layout, width, whole = self.layout, len(header), "".join(row)
        has_cells = len(row) > max(layout[:3])
        row += [""] * (width - len(row))
        time, prompt, output = (row[at].strip() for at in layout[:3])
        is_total = row[0].strip().lower() in _TOTALS
        if is_total or files.is_remark(whole):
            if has_cells and layout.time == 0 and re.match(r"#[A-Z#]", time):  # a spreadsheet's error, such as #DIV/0!
                return True
            # A prompt may begin as a comment does.
            if 0 in layout[:4] or not (re.search(r"\d", time) and cells.is_number(prompt) and cells.is_number(output)):
                return False
            if is_total:
                self.called_total.append(line)
        if "".join(row[width:]).strip():
            raise InputError(
                f"{self._path}, line {line} has {len(row)} cells, but the header has {width}. "
                f'Put quotes around a value that holds "{separator}".'
            )
        return prompt.lstrip("\ufeff") != header[layout.prompt]  # files that were joined repeat their header

    def _check_quotes(self, row: list[str], line: int, separator: str) -> None:
        """A quoted prompt may have several lines, but none that is a whole row."""
        lengths = self.layout[1:3]
        inner = (text.split(separator) for cell in row for text in cell.splitlines()[1:])
        if _END in row[-1] or any(
            len(parts) == len(row) > max(lengths) and all(parts[at].isdigit() for at in lengths) for parts in inner
        ):
            raise InputError(f"{self._path}, line {line}: a quote is left open. Close it, or write it twice.")

    def _json_batches(self, size: int) -> Iterator[Batch]:
        self.counted_in, values = files.json_values(self._file, self._path)
        known: Known = {}
        while batch := list(itertools.islice(values, size)):
            numbers, rows = zip(*batch, strict=True)
            shapes = set(map(tuple, rows)) if set(map(type, rows)) == {dict} else set()
            marks, pick = known.get(shapes.pop(), ([], None)) if len(shapes) == 1 else ([], None)
            if pick and not marks:  # All have the keys of a row that was read before.
                yield pick([*zip(*map(dict.values, rows), strict=True), [""] * len(rows), numbers])
            elif picked := list(self._json_rows(batch, known)):
                yield tuple(zip(*picked, strict=True))

    def _json_rows(self, values: Iterable[tuple[int, Any]], known: Known) -> Iterator[Row]:
        for number, row in self._objects(values):
            if type(usage := row.get("usage")) is dict:
                row = usage | row
            keys, values_in_row = tuple(row), [*row.values(), "", number]
            marks, pick = known.get(keys) or (marks_in(keys), None)
            if marks and any(is_left_out(name, str(values_in_row[at])) for at, name in marks):
                self.left_out += 1  # A failure may lack its lengths.
                continue
            if pick is None:
                pick = _picker(self._json_layout(keys, values_in_row, f"{self._path}, {self.counted_in} {number}"))
                if len(known) < MOST_KEY_SETS:
                    known[keys] = marks, pick
            yield pick(values_in_row)

    def _objects(self, values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, value in values:
            if type(value) is not dict:
                raise InputError(f"{self._path}, {self.counted_in} {number} must be an object with {EXAMPLE}.")
            if (page := files.rows_of_page(value)) is not None and len(recognised(list(value))) < 3:
                self.counted_in = "item"
                yield from self._objects(enumerate(page, 1))
            else:
                yield number, value

    def _json_layout(self, keys: Sequence[str], row: Sequence[Any], where: str) -> Layout:
        layout = layout_of(keys, row, where)
        self.layout = first = getattr(self, "layout", layout)
        if UNIT_OF[files.plain_name(layout.names[0])] != UNIT_OF[files.plain_name(first.names[0])]:
            raise InputError(f'{where} has "{layout.names[0]}" where the first row has "{first.names[0]}".')
        return layout


def _picker(layout: Layout) -> Any:
    """For a row that ends in an empty cell and its number."""
    return itemgetter(-1, *(-2 if at is None else at for at in layout[:6]))


def _header(top: list[str], path: str) -> tuple[int, str, list[str]]:
    """The line and separator that name the most of the three columns: a title may stand above it."""
    choices = [
        (number, separator, [name.strip() for name in names])
        for number, line in enumerate(top, 1)
        for separator in ",\t;| "
        for names in csv.reader([line[:LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
    ]
    best = max(choices, key=lambda choice: (len(recognised(choice[2])), choice[1] != " "), default=None)
    if not best or not recognised(best[2]):
        raise InputError(f"{path} has no header that names a time and two lengths. Add one, such as: {EXAMPLE}.")
    return best
