"""The rows of a trace file, one at a time, so that a file of any size takes little memory."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, TextIO

from perwatt.records.errors import InputError
from perwatt.system import cells
from perwatt.workload import files
from perwatt.workload.trace_header import EXAMPLE, UNIT_OF, Layout, is_left_out, layout_of, marks_in, recognised

HEADER_WITHIN_LINES = 50
LONGEST_HEADER = 10_000
MOST_KEY_SETS = 1000  # of JSON rows, whose layouts are remembered
_TOTALS = ("total", "totals", "sum", "grand total")
_END = "\x1e"  # a last line of our own: a cell that holds it was never closed

Row = tuple[Any, ...]  # the line or item, and then a cell for each position in a Layout


class Rows:
    """Iterate once. The attributes fill in as the rows go by."""

    def __init__(self, file: TextIO, path: str, *, is_json: bool) -> None:
        self._file, self._path, self._is_json = file, path, is_json
        self.layout: Layout
        self.dot_is_decimal = True
        self.counted_in = "line"
        self.left_out = 0
        self.called_total: list[int] = []  # lines that are sums, unless "Total" is a prompt

    def __iter__(self) -> Iterator[Row]:
        return self._json_rows() if self._is_json else self._csv_rows()

    def _csv_rows(self) -> Iterator[Row]:
        top = list(itertools.islice(self._file, 2 * HEADER_WITHIN_LINES))
        above, separator, header = _header(top[:HEADER_WITHIN_LINES], self._path)
        self.dot_is_decimal, width, marks = separator != ";", len(header), marks_in(header)
        sample = csv.reader(top[above:], delimiter=separator, skipinitialspace=True)
        first = next((row for row in sample if len(row) >= 3 and sum(map(cells.is_number, row)) >= 2), [])
        self.layout = layout = layout_of(header, first, f"{self._path}, line {above}")
        pick, prompt, output = _picker(layout), layout.prompt, layout.output
        reader = csv.reader(
            itertools.chain(top[above:], self._file, [_END]), delimiter=separator, skipinitialspace=True
        )
        last = above
        for row in reader:
            line, last = last + 1, above + reader.line_num
            if last > line:
                self._check_quotes(row, line, separator)
            is_plain = len(row) == width and row[0][:1].isdigit() and row[prompt].isdigit() and row[output].isdigit()
            if not is_plain and not self._is_request(row, line, separator, header):
                continue
            if marks and any(is_left_out(name, row[at]) for at, name in marks):
                self.left_out += 1
            else:
                row += ("", line)  # type: ignore[arg-type]
                yield pick(row)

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

    def _json_rows(self) -> Iterator[Row]:
        self.counted_in, values = files.json_values(self._file, self._path)
        known: dict[tuple[str, ...], tuple[list[tuple[int, str]], Any]] = {}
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

    def _objects(self, values: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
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
