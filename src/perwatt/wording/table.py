"""A table as cells of plain text, which the terminal, the HTML report and Markdown files all draw from."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Tone = Literal["good", "bad", ""]


class Table(Struct, frozen=True):
    title: str
    headers: Sequence[str]  # empty for a list of names and values
    rows: Sequence[Sequence[str]]
    tones: Sequence[Tone] = ()  # of each row's last cell
    figures: bool = True  # the cells after the first are figures, and line up on the right
