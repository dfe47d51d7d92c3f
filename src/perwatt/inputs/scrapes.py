"""Split saved output of `curl URL/metrics` into scrapes, each with the date that was printed before it."""

import re
from collections.abc import Callable

from perwatt.inputs.times import seconds

LONGEST_LINE = 5000
# As `date` and nvidia-smi print it in English, and as HTTP does.
_DATE_LINE = re.compile(r"(?:date: )?((?:mon|tue|wed|thu|fri|sat|sun),? [\w ]{5,12} \d\d:\d\d:\d\d[\w +-]{0,16})", re.I)
_ISO_LINE = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S*)")
_UNIX_LINE = re.compile(r"[12]\d{9}(?:\.\d{1,9})?")


def date_line(line: str) -> float | None:
    """The Unix time on a line that holds nothing else."""
    if _UNIX_LINE.fullmatch(line):
        return float(line)
    found = _DATE_LINE.fullmatch(line) or _ISO_LINE.fullmatch(line)
    try:
        return seconds(found[1]) if found else None
    except (ArithmeticError, ValueError):
        return None


class ScrapeSplitter:
    """It is given a file line by line. A series that appears a second time begins the next scrape."""

    def __init__(self, series_of: Callable[[str], str | None], on_scrape: Callable[[str, float], None]) -> None:
        """`series_of` gives a wanted line's name and labels. `on_scrape` gets a scrape's text and its date, or 0."""
        self._series_of, self._on_scrape = series_of, on_scrape
        self._lines: dict[str, str] = {}
        self._t_s = self._next_s = 0.0

    def take(self, line: str) -> bool:
        """Whether the line held a wanted series."""
        if len(line) > LONGEST_LINE or (series := self._series_of(line)) is None:
            self._next_s = date_line(line) or self._next_s
            return False
        if series in self._lines:
            self.end_scrape()
        if not self._lines:
            self._t_s, self._next_s = self._next_s, 0.0
        self._lines[series] = line
        return True

    def end_scrape(self) -> None:
        text, self._lines = "\n".join(self._lines.values()), {}
        self._on_scrape(text, self._t_s)
