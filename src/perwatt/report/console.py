"""Text and tables that fit the terminal. Nothing that is printed here is read as markup or as an escape sequence."""

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from perwatt.report.phrases import printable
from perwatt.report.tables import Table
from perwatt.system.secrets import redact

GAP = "  "
NARROWEST_COLUMN = 24
TONES = {"good": "green", "bad": "red", "": ""}


def open_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(redact(text)), style=style)


def paragraph(console: Console, text: str | Text, style: str = "", indent: int = 0, hang: int = 0) -> None:
    """Wrapped in a terminal. In a pipe a sentence stays on one line, so that it can be searched for."""
    words = plain(text, style) if isinstance(text, str) else text
    lines = words.wrap(console, max(10, console.width - indent - hang)) if console.is_terminal else words.split()
    for place, line in enumerate(lines):
        line.rstrip()
        console.print(Text(" " * (indent + hang if place else indent)) + line, soft_wrap=True)


def heading(console: Console, text: str) -> None:
    console.print()
    paragraph(console, text, "bold")


def draw_table(console: Console, table: Table) -> None:
    if not table.rows:
        return
    console.print()
    if table.title:
        paragraph(console, table.title, "bold")
    rows = [[plain(" ".join(cell.split())) for cell in row] for row in table.rows]
    for row, tone in zip(rows, table.tones, strict=False):
        row[-1].stylize(TONES[tone])
    headers = [plain(header, "bold") for header in table.headers]
    lines = [headers, *rows] if headers else rows
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*lines, strict=True)]
    if console.is_terminal and (excess := sum(widths) + len(GAP) * (len(widths) - 1) - console.width) > 0:
        widest = widths.index(max(widths))
        widths[widest] -= excess
        if widths[widest] < NARROWEST_COLUMN:
            _draw_stacked(console, headers, rows)
            return
    for line in lines:
        _draw_row(console, line, widths, table.figures)


def _draw_row(console: Console, cells: list[Text], widths: list[int], figures: bool) -> None:
    columns = [list(cell.wrap(console, max(1, width))) for cell, width in zip(cells, widths, strict=True)]
    for depth in range(max(map(len, columns))):
        parts = [column[depth] if depth < len(column) else Text() for column in columns]
        for place, (part, width) in enumerate(zip(parts, widths, strict=True)):
            part.rstrip()
            part.align("right" if figures and place else "left", width)
        line = Text(GAP).join(parts)
        line.rstrip()
        console.print(line, soft_wrap=True)


def _draw_stacked(console: Console, headers: list[Text], rows: list[list[Text]]) -> None:
    """Where the columns don't fit, a row becomes a few lines: a cut figure would be a wrong one."""
    if headers and headers[0].plain:
        paragraph(console, headers[0])
    for first, *rest in rows:
        paragraph(console, first)
        names = [f"{header.plain} " for header in headers[1:]] or [""] * len(rest)
        cells = [Text(name) + cell for name, cell in zip(names, rest, strict=True) if cell.plain]
        console.print(Padding(Text(", ").join(cells), (0, 0, 0, 2), expand=False))
