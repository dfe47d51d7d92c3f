"""The rows of a table, as people save one: CSV with any usual separator, JSON Lines, a JSON list, or an API's page."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from perwatt.inputs import files
from perwatt.inputs.numbers import is_number
from perwatt.records.errors import InputError

SEPARATORS = ",\t;|"
HEADER_WITHIN_LINES = 50
LONGEST_HEADER = 10_000
MAX_NESTING = 4  # Objects that lie deeper in a JSON row hold its messages or schemas, and no columns.
PAGE = "^"  # begins the name of each value that a JSON row inherits from the page around it

_TOTALS = frozenset(("total", "totals", "sum", "grand total"))
_SPREADSHEET_ERROR = re.compile(r"#[A-Z#]")  # such as #DIV/0!
_END = "\x1e"  # We add this as a last line, so a cell that holds it was never closed.

Header = tuple[str, ...]
Row = tuple[int, Header, list[Any]]  # its line or item, the names of its cells, and the cells


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line. Raises csv.Error."""
    return next(csv.reader((line,), delimiter=separator, skipinitialspace=True), [])


class CsvTable:
    """The header is the line, and its separator the one, for which `known_names` is highest. A title may precede it."""

    counted_in = "line"

    def __init__(self, file: TextIO, path: str, known_names: Callable[[Header], int]) -> None:
        top = list(itertools.islice(file, 2 * HEADER_WITHIN_LINES))
        candidates = (
            (number, separator, tuple(name.strip() for name in split_line(line[:LONGEST_HEADER], separator)))
            for number, line in enumerate(top[:HEADER_WITHIN_LINES], 1)
            for separator in f"{SEPARATORS} "
        )
        self.header_line, self._separator, self.header = max(
            candidates, key=lambda candidate: (known_names(candidate[2]), candidate[1] != " ")
        )
        below = top[self.header_line :]
        self._path, self._lines = path, itertools.chain(below, file, [_END])
        self.point_is_decimal = self._separator != ";"
        self.first_row: list[str] = next((row for row in self._reader(below) if sum(map(is_number, row)) >= 2), [])
        self.called_total: list[int] = []  # the lines of rows that are either sums, or data that begins with "Total"

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True)

    def rows(self, numeric: Sequence[int]) -> Iterator[Row]:
        """Each row of data, as wide as the header. The columns at `numeric` hold a number or a time in every row."""
        reader, header, width = self._reader(self._lines), self.header, len(self.header)
        last, above = numeric[-1], self.header_line
        line = above + 1
        for cells in reader:
            if (next_line := above + reader.line_num + 1) > line + 1:
                self._check_quotes(cells, line, numeric)
            if self._is_data(cells, line, numeric):
                if len(cells) != width:
                    cells = self._fitted(cells, line)
                if cells[last].strip("\ufeff ") != header[last]:  # Files that were joined repeat their header.
                    yield line, header, cells
            line = next_line

    def _is_data(self, cells: list[str], line: int, numeric: Sequence[int]) -> bool:
        first = cells[0].strip() if cells else ""
        if first[:1].isdigit():
            return True
        is_total = first.lower() in _TOTALS
        if not is_total and not files.is_remark(first or "".join(cells)):
            return True
        if len(cells) <= max(numeric):
            return False
        if 0 in numeric:
            return bool(_SPREADSHEET_ERROR.match(first))
        # The first column holds text, such as a prompt, and that may begin as a comment does.
        is_data = all(re.search(r"\d", cells[at]) for at in numeric) and is_number(cells[numeric[-1]])
        if is_data and is_total:
            self.called_total.append(line)
        return is_data

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        width = len(self.header)
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{self._path}, line {line} has {len(cells)} cells, but the header has {width}. "
                f'Put quotes around a value that holds "{self._separator}".'
            )
        return cells[:width] + [""] * (width - len(cells))

    def _check_quotes(self, cells: list[str], line: int, numeric: Sequence[int]) -> None:
        """A quoted cell may have several lines, but none that looks like a whole row."""
        inner = (text.split(self._separator) for cell in cells for text in cell.splitlines()[1:])
        if _END in cells[-1] or any(
            len(parts) == len(cells) > max(numeric) and all(parts[at].strip()[:1].isdigit() for at in numeric)
            for parts in inner
        ):
            raise InputError(f"{self._path}, line {line}: a quote is left open. Close it, or write it twice.")


class JsonTable:
    """Nested values get dotted names, like `usage.input_tokens`. `is_row` tells a row from a page that lists rows."""

    point_is_decimal = True
    called_total: Sequence[int] = ()

    def __init__(self, file: TextIO, path: str, is_row: Callable[[Header], bool]) -> None:
        self._path, self._is_row = path, is_row
        self.counted_in, self._values = files.json_values(file, path)

    def rows(self) -> Iterator[Row]:
        return self._rows_in(self._values, {}, 0)

    def _rows_in(self, values: Iterable[tuple[int, Any]], inherited: dict[str, Any], depth: int) -> Iterator[Row]:
        for number, value in values:
            if type(value) is not dict:
                raise InputError(f"{self._path}, {self.counted_in} {number} must be an object with named values.")
            row, page = _flattened(value), files.rows_of_page(value)
            if page is None or depth == MAX_NESTING or self._is_row(tuple(row)):
                row |= inherited
                yield number, tuple(row), list(row.values())
            else:
                self.counted_in = "item"
                own = {PAGE + name: cell for name, cell in value.items() if not isinstance(cell, list | dict)}
                yield from self._rows_in(enumerate(page, 1), inherited | own, depth + 1)


def _flattened(value: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    row = {}
    for name, cell in value.items():
        if type(cell) is not dict:
            row[name] = cell
        elif depth < MAX_NESTING:
            row |= {f"{name}.{inner}": cell for inner, cell in _flattened(cell, depth + 1).items()}
    return row
