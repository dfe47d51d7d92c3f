"""A trace's cells as numbers. They come in batches, since ten million cells as strings would take gigabytes."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from perwatt.inputs import cells
from perwatt.inputs.cells import DAY_S, BadCell
from perwatt.records.load import MAX_TOKENS
from perwatt.workload.trace_header import UNIT_OF

Numbers = NDArray[np.float64]

UNIX_TIMES_S = (1e9, 4e9)  # from 2001 to 2096
MOST_SAMPLES = 100  # so that a week has some from each of its days
MOONCAKE = ("timestamp", "inputlength", "outputlength")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_COMPACT = re.compile(
    r"(20\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[T _-]?([0-2]\d)([0-5]\d)(?:([0-5]\d)(?:[.,](\d+)|(\d{3}|\d{6}))?)?(Z?))?"
)
_CLOCK = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:[.,]\d+)?)(?:\s?([ap])\.?m\.?)?", re.I)
_SCIENTIFIC = re.compile(r"\d[.,]?\d*e\+?\d{1,2}", re.I)
_ZONE = re.compile(
    r"(?P<offset>[-+]\d\d:?\d\d)?\s*\(?(?<![A-Za-z/])(?P<name>[A-Z]{2,4}[TZ]|UTC|MSK)\b\)?(?P<sign>[-+]?)"
)
_NO_ZONES = ("SAT", "OCT", "SEPT")
_ZONE_HOURS = {
    "UTC": 0, "GMT": 0, "BST": 1, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3,
    "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "JST": 9, "KST": 9,
    "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
}  # fmt: skip


class Column:
    """A batch in the usual spelling is read at once. Any other waits, since `1,234` or `01/02` means nothing alone."""

    def __init__(self, quickly: Callable[[Sequence[Any], str], NDArray[Any] | None]) -> None:
        self._quickly = quickly
        self._batches: list[NDArray[Any] | bytes] = []
        self._length = 0
        self._samples: dict[int, str] = {}  # by row: cells from all over the file, which show how it is spelt

    @property
    def first(self) -> str:
        return self._samples[0]

    def add(self, batch: Sequence[Any]) -> None:
        self._samples |= {self._length: _text(batch[0]), self._length + len(batch) - 1: _text(batch[-1])}
        self._length += len(batch)
        values = None
        with suppress(ValueError, TypeError, OverflowError):
            values = self._quickly(batch, self.first)
        self._batches.append(msgspec.msgpack.encode(list(map(_text, batch))) if values is None else values)

    def read(self, carefully: Callable[[list[str]], Sequence[float]], kind: type) -> NDArray[Any]:
        """Raises BadCell, whose problem begins with the cell."""
        values: NDArray[Any] = np.empty(self._length, kind)
        done = 0
        while self._batches:
            part: Any = self._batches.pop(0)
            if isinstance(part, bytes):
                part = self._beside_samples(msgspec.msgpack.decode(part), done, carefully)
            values[done : done + len(part)] = part
            done += len(part)
        return values

    def _beside_samples(self, batch: list[str], at: int, read: Callable[[list[str]], Sequence[float]]) -> Any:
        sampled = [*list(self._samples)[:: 1 + len(self._samples) // MOST_SAMPLES], self._length - 1]
        rows = [0, *range(at, at + len(batch)), *sampled]
        texts = [self.first, *batch, *map(self._samples.__getitem__, sampled)]
        if "" in texts:
            raise BadCell(rows[texts.index("")], "is empty")
        try:
            return read(texts)[1 : 1 + len(batch)]
        except BadCell as bad:
            raise BadCell(rows[bad.index], f'"{texts[bad.index][:60]}" {bad.problem}') from None


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def plain_lengths(batch: Sequence[Any], first: str) -> NDArray[np.int32] | None:
    if not isinstance(batch, np.ndarray) and set(map(type, batch)) != {int} and not "".join(batch).isdigit():
        return None
    found = np.asarray(batch, float)
    return found.astype(np.int32) if 0 <= found.min() <= found.max() <= MAX_TOKENS and not (found % 1).any() else None


def lengths(column: list[str], dot_is_decimal: bool) -> list[float]:
    found = cells.numbers(column, whole=True, dot_is_decimal=dot_is_decimal)
    for index, length in enumerate(found):
        if not 0 <= length <= MAX_TOKENS:
            raise BadCell(index, "is negative" if length < 0 else f"is above the limit of {MAX_TOKENS:,} tokens")
    return found


def plain_times(batch: Sequence[Any], first: str, dot_is_decimal: bool) -> Numbers | None:
    if _ISO.match(first) and min(map(len, batch)) >= len("2024-02-01 18:15"):
        zero = datetime(1970, 1, 1, tzinfo=datetime.fromisoformat(first).tzinfo and UTC)
        return np.array([(moment - zero).total_seconds() for moment in map(datetime.fromisoformat, batch)])
    if is_count(first) and (set(map(type, batch)) <= {int, float} or _are_decimals(batch, dot_is_decimal)):
        return np.fromiter(map(float, batch), float, len(batch))
    return None


def _are_decimals(batch: Sequence[str], dot_is_decimal: bool) -> bool:
    digits = "".join(batch)
    return (digits.replace(".", "") if dot_is_decimal else digits).isdigit() and max(map(len, batch)) < 100


def is_count(cell: str) -> bool:
    """A number of seconds or of their parts, and no date that is written without separators."""
    return cells.is_number(cell) and not _COMPACT.fullmatch(cell)


def times(column: list[str], dot_is_decimal: bool) -> list[float]:
    first = column[0]
    if is_count(first):
        _check_digits(column)
        return cells.numbers(column, whole=False, dot_is_decimal=dot_is_decimal)
    if _COMPACT.fullmatch(first):
        return cells.moments(list(map(_spelt_out, column)))
    if re.fullmatch(r"[\d.]+ ?[a-zµ]+", first):
        return cells.durations(column)
    if is_clock(first):
        return [_clock_s(cell, index) for index, cell in enumerate(column)]
    return cells.moments(_with_offsets(column))


def is_clock(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell))


def _clock_s(cell: str, index: int) -> float:
    if not (match := _CLOCK.fullmatch(cell)):
        raise BadCell(index, "is not a time like the first row's")
    hours = int(match[1]) % 12 + (12 if match[4] in "Pp" else 0) if match[4] else int(match[1])
    return hours * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))


def _check_digits(column: list[str]) -> None:
    """A spreadsheet shows a Unix time as 1.70E+09, and saves what it shows."""
    if all(map(_SCIENTIFIC.fullmatch, column)):
        numbers = [Decimal(cell.replace(",", ".")) for cell in column]
        digits_of_seconds = len(f"{UNIX_TIMES_S[0]:.0f}")
        if min(numbers) >= UNIX_TIMES_S[0] and all(len(n.as_tuple().digits) < digits_of_seconds for n in numbers):
            raise BadCell(0, "has lost its last digits, as a spreadsheet rounds them. Export the times in full")


def _spelt_out(cell: str) -> str:
    if not (match := _COMPACT.fullmatch(cell)) or not match[4]:
        return cell
    year, month, day, hour, minute, second, decimals, digits, zone = match.groups("")
    return f"{year}-{month}-{day} {hour}:{minute}:{second or '00'}.{decimals or digits or 0}{zone}"


def _with_offsets(column: list[str]) -> list[str]:
    """Each zone's name as its offset. One name in every row shifts them all alike, so it need not be known."""
    spelt, names = [], set[str]()
    for index, cell in enumerate(column):
        zone = next((match for match in _ZONE.finditer(cell[:100]) if match["name"] not in _NO_ZONES), None)
        if zone and (zone["offset"] or zone["sign"]):  # as in +0100 CET and GMT+1
            cell = cell.replace(zone[0], (zone["offset"] or "") + zone["sign"])
        elif zone:
            names.add(zone["name"])
            if len(names) > 1 and (unknown := names - _ZONE_HOURS.keys()):
                raise BadCell(index, f"is in another zone than a row before it. Write {min(unknown)} like +05:30")
            cell = cell.replace(zone[0], f"{_ZONE_HOURS.get(zone['name'], 0):+03}:00")
        spelt.append(cell)
    return spelt


def past_midnights(times_s: Numbers) -> Numbers:
    """Times of day, each on the day that puts it nearest to the one before it."""
    days = np.cumsum(np.round(-np.diff(times_s, prepend=times_s[0]) / DAY_S))
    return np.asarray(times_s + days * DAY_S)


def unit_s(counts: Numbers, names: Sequence[str]) -> float:
    """Of times that are bare numbers. `names` are the three columns' plain ones."""
    if named := UNIT_OF[names[0]]:
        return named
    first, last = counts.min(), counts.max()
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if UNIX_TIMES_S[0] <= first * unit < UNIX_TIMES_S[1]:
            return unit
    if tuple(names) == MOONCAKE:
        return 1e-3
    if first > 40_000 and last < min(first + 30, 60_000) and (counts % 1).any():  # the years 2009 to 2064
        raise BadCell(0, "looks like a spreadsheet's count of days. Format it as a date, or name it time_s")
    return 1.0
