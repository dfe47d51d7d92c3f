"""Saved Prometheus scrapes, one after another. A series that comes again begins the next scrape."""

from abc import ABC, abstractmethod

from perwatt.captures.values import date_line

LONGEST_LINE = 5000


class ScrapeReader(ABC):
    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._t_s = self._next_s = 0.0

    @abstractmethod
    def series_of(self, line: str) -> str | None:
        """The line's name with its labels, or None where the line is not this reader's."""

    @abstractmethod
    def read(self, text: str, t_s: float) -> None:
        """One scrape, with the date that stood before it, or 0."""

    def take(self, line: str) -> bool:
        if len(line) > LONGEST_LINE or (series := self.series_of(line)) is None:
            self._next_s = date_line(line) or self._next_s
            return False
        if series in self._lines:
            self.close()
        if not self._lines:
            self._t_s, self._next_s = self._next_s, 0.0
        self._lines[series] = line
        return True

    def close(self) -> None:
        text, self._lines = "\n".join(self._lines.values()), {}
        self.read(text, self._t_s)
