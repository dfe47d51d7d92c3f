"""Text and tables that fit the terminal. Nothing that is printed here is read as markup or as an escape sequence."""

import re
import textwrap
from collections.abc import Iterator
from types import SimpleNamespace

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from perwatt.host.secrets import redact
from perwatt.wording.phrases import printable
from perwatt.wording.table import Table

GAP = "  "
NARROWEST_COLUMN = 24
TONES = {"good": "green", "bad": "red", "": ""}
_KEPT_TOGETHER = re.compile(r"`[^`]*`|--slo \S|\d (?:ms|s|min|h|W|J|kWh|MHz)\b")  # commands, and figures with units
_MEASURING = Console()  # Rich wraps only for a console.

Lines = list[Text]
output = SimpleNamespace(verbose=False)  # set once by the command line, as a level of logging is


def open_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(redact(text)), style=style)


def paragraph(console: Console, text: str | Text, style: str = "", indent: int = 0, hang: int = 0) -> None:
    words = plain(text, style) if isinstance(text, str) else text
    print_lines(console, wrapped(words, _width(console), indent, hang))


def draw_table(console: Console, table: Table) -> None:
    if table.rows:
        head, rows = table_lines(table, _width(console))
        print_lines(console, [Text(), *head, *(line for row in rows for line in row)])


def print_lines(console: Console, lines: Lines) -> None:
    for line in lines:
        line.rstrip()
        console.print(line, soft_wrap=True)


def wrapped(text: Text, width: int | None, indent: int = 0, hang: int = 0) -> Lines:
    """Broken only at spaces, so that a flag, a path or a command in backticks can be copied whole."""
    lines = []
    for part in text.split():
        room = max(10, width - indent - hang) if width else len(part) + 1
        lines += [part[start:end] for start, end in _line_spans(part.plain, room)]
    return [Text(" " * (indent + hang if place else indent)) + line for place, line in enumerate(lines)]


def _line_spans(text: str, room: int) -> Iterator[tuple[int, int]]:
    def unbroken(found: re.Match[str]) -> str:
        return found[0].replace(" ", "_") if len(found[0]) < room else found[0]

    text, end = re.sub(_KEPT_TOGETHER, unbroken, text.replace("\t", " ")), 0
    for line in textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False):
        start = text.index(line, end)
        yield start, (end := start + len(line))


def table_lines(table: Table, width: int | None) -> tuple[Lines, list[Lines]]:
    """The lines of its title and headers, and those of each row."""
    title = wrapped(plain(table.title, "bold"), width)
    rows = [[plain(" ".join(cell.split())) for cell in row] for row in table.rows]
    for row, tone in zip(rows, table.tones, strict=False):
        row[-1].stylize(TONES[tone])
    headers = [plain(header, "bold") for header in table.headers]
    columns = zip(*([headers, *rows] if headers else rows), strict=True)
    widths = [max(cell_len(cell.plain) for cell in column) for column in columns]
    if width and (excess := sum(widths) + len(GAP) * (len(widths) - 1) - width) > 0:
        widest = widths.index(max(widths))
        widths[widest] -= excess
        if widths[widest] < NARROWEST_COLUMN:
            first = wrapped(headers[0], width) if headers else []
            return [*title, *first], [_stacked(headers, row, width) for row in rows]
    head = _row(headers, widths, table.figures) if headers else []
    return [*title, *head], [_row(row, widths, table.figures) for row in rows]


def _width(console: Console) -> int | None:
    """In a pipe a sentence stays on one line, so that it can be searched for."""
    return console.width if console.is_terminal else None


def _row(cells: list[Text], widths: list[int], figures: bool) -> Lines:
    columns = [list(cell.wrap(_MEASURING, max(1, width))) for cell, width in zip(cells, widths, strict=True)]
    lines = []
    for depth in range(max(map(len, columns))):
        parts = [column[depth] if depth < len(column) else Text() for column in columns]
        for place, (part, width) in enumerate(zip(parts, widths, strict=True)):
            part.rstrip()
            part.align("right" if figures and place else "left", width)
        lines.append(Text(GAP).join(parts))
    return lines


def _stacked(headers: list[Text], row: list[Text], width: int) -> Lines:
    """Where the columns don't fit, a row becomes a few lines: a cut figure would be a wrong one."""
    names = [f"{header.plain} " for header in headers[1:]] or [""] * len(row[1:])
    cells = [Text(name) + cell for name, cell in zip(names, row[1:], strict=True) if cell.plain]
    return [*wrapped(row[0], width), *wrapped(Text(", ").join(cells), width, indent=2)]
