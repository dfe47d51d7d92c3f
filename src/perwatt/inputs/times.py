"""Dates, times of day and durations, as seconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import numpy as np

from perwatt.inputs.columns import BadCell, Column, Values
from perwatt.inputs.numbers import NumberColumn, number
from perwatt.records.errors import InputError
from perwatt.records.units import parse_seconds

DAY_S = 86400
UNIX_TIMES_S = (1e9, 4e9)  # from 2001 to 2096

_NAIVE_1970 = datetime(1970, 1, 1)
_TIME_OF_DAY = re.compile(r"[:T](?<=\d.)\d")
_CLOCK = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:[.,]\d+)?)(?:\s?([ap])\.?m\.?)?", re.I)
_MINUTES_AND_SECONDS = re.compile(r"\d+:\d\d([.,]\d+)?")
_DURATION = re.compile(r"[\d.]+ ?[a-zµ]+")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b,?")
_COMPACT = re.compile(
    r"(20\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[T _-]?([0-2]\d)([0-5]\d)(?:([0-5]\d)(?:[.,](\d+)|(\d{3}|\d{6}))?)?(Z?))?"
)
# dateutil takes GMT+1 to be an hour behind GMT, as POSIX does. It can't read a zone's name after an offset.
_AROUND_OFFSET = re.compile(r"(?:GMT|UTC)(?=[-+]\d)|(?<=[-+]\d{4}) (?:[A-Z]{3,5}|\([A-Za-z ]+\))$")
_FEW_DIGITS = re.compile(r"\d(?:[.,]\d{0,8})?e\+?(?:0?9|1\d)", re.I)


def seconds(cell: str) -> float:
    """One date with a time, or one time of day. Raises ValueError.

    A time without an offset is taken as UTC. A date such as 01/02/2024 has its month first, unless that is impossible.
    """
    if _CLOCK.fullmatch(cell):
        return _clock_s(cell)
    date = _DAY_AND_MONTH.match(cell)
    return _since_1970(_date(cell, day_first=bool(date and int(date[1]) > 12)))


def step_between_dates(before: str, after: str) -> float | None:
    """The seconds between two neighbouring rows of a log, with dates such as 01/02/2024. None for other spellings.

    Either the day or the month may come first. The order that makes the step shorter is the true one.
    """
    steps_s = []
    for day_first in (False, True) if _DAY_AND_MONTH.match(after) and _DAY_AND_MONTH.match(before) else ():
        with suppress(ValueError):
            steps_s.append(_since_1970(_date(after, day_first)) - _since_1970(_date(before, day_first)))
    return min(steps_s, key=abs, default=None)


def on_nearest_day(time_s: float, previous_s: float) -> float:
    """Put a time of day on the day that is nearest to the previous time. Any other time stays as it is."""
    is_time_of_day = time_s < DAY_S and previous_s < 100 * DAY_S
    return time_s + DAY_S * round((previous_s - time_s) / DAY_S) if is_time_of_day else time_s


class TimeColumn:
    """Numbers, durations, times of day or dates: the first cell decides which. Only differences are meaningful."""

    def __init__(self, first: str, *, point_is_decimal: bool) -> None:
        self._first = self._last = first = first.strip()
        self._column: Column
        self.has_dates = False
        if number(first) is not None and not _COMPACT.fullmatch(first):
            self._column = NumberColumn(point_is_decimal=point_is_decimal)
        elif _DURATION.fullmatch(first):
            self._column = Column([_duration_s])
        elif _CLOCK.fullmatch(first):
            self._column = Column([_clock_s])
        else:
            self.has_dates = True
            orders = (False, True) if _DAY_AND_MONTH.match(first) else (None,)
            zones: list[str | None] = []
            self._column = Column([partial(_date_s, order, zones) for order in orders], only_differences_matter=True)

    @property
    def lacks_unit(self) -> bool:
        return isinstance(self._column, NumberColumn)

    def add(self, cells: Sequence[str]) -> None:
        self._column.add(cells)
        self._last = cells[-1].strip()

    def values(self) -> Values:
        """Seconds, or the numbers as they stand if the column `lacks_unit`."""
        if isinstance(self._column, NumberColumn):
            # A spreadsheet shows a Unix time as 1.70E+09, and saves what it shows.
            if _FEW_DIGITS.fullmatch(self._first) and _FEW_DIGITS.fullmatch(self._last):
                problem = "has lost its last digits, as a spreadsheet rounds them. Export the times in full"
                raise BadCell(0, problem, self._first)
            return self._column.values()
        times_s, *others = self._column.readings()
        if others:
            raise self._column.refusal(_WHICH_ORDER)
        if _CLOCK.fullmatch(self._first) and times_s.max() < DAY_S:  # The log may run past midnight.
            times_s += DAY_S * np.cumsum(np.round(-np.diff(times_s, prepend=times_s[0]) / DAY_S))
        return times_s


_WHICH_ORDER = "may have the day or the month first. Write dates like 2024-02-01 18:15:46"


def _duration_s(cell: str) -> float:
    try:
        return parse_seconds(cell.strip(), "")
    except InputError:
        raise ValueError("is not a time with its unit, like 250ms") from None


def _clock_s(cell: str) -> float:
    if not (match := _CLOCK.fullmatch(cell.strip())):
        raise ValueError("is not a time like the first row's")
    hours = int(match[1]) % 12 + (12 if match[4] in "Pp" else 0) if match[4] else int(match[1])
    return hours * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))


def _date_s(day_first: bool | None, first_zone: list[str | None], cell: str) -> float:
    """A zone's name, such as IST, does not give its offset. That does no harm as long as every row has the same one."""
    date = _date(cell.strip(), day_first)
    name = date.tzname()
    zone = "UTC" if name and name.startswith("UTC") else name  # Python names each offset UTC+hh:mm.
    if not first_zone:
        first_zone.append(zone)
    if zone != first_zone[0]:
        if zone and first_zone[0]:
            raise ValueError("is in another zone than the first row. Write each zone as an offset, like +05:30")
        raise ValueError("differs from the first row in having a time zone. Give one in every row or in none")
    return _since_1970(date)


def _since_1970(date: datetime) -> float:
    return date.timestamp() if date.tzinfo else (date - _NAIVE_1970).total_seconds()


def _date(cell: str, day_first: bool | None) -> datetime:
    if ":" not in cell and (compact := _COMPACT.fullmatch(cell)) and compact[4]:
        year, month, day, hour, minute, second, decimals, digits, zone = compact.groups("")
        cell = f"{year}-{month}-{day} {hour}:{minute}:{second or '00'}.{decimals or digits or 0}{zone}"
    if len(cell) < 16 and _MINUTES_AND_SECONDS.fullmatch(cell):
        raise ValueError("has lost its date and hour, as in a spreadsheet's short format. Export the whole time")
    if len(cell) > 100 or not _TIME_OF_DAY.search(cell):
        raise ValueError("is not a number, nor a date with a time of day")
    match = _DAY_AND_MONTH.match(cell)
    if match and day_first is None and match[2] != ".":
        raise ValueError(f"is not written like the first row, and {_WHICH_ORDER}")
    try:
        if match:
            day, month = match.group(1, 3) if day_first or match[2] == "." else match.group(3, 1)
            cell = f"{match[4] if len(match[4]) == 4 else '20' + match[4]}-{month:0>2}-{day:0>2}{cell[match.end() :]}"
            datetime.fromisoformat(cell[:10])  # dateutil would swap a month of 13 with the day.
        return _parsed(cell.replace("/", "-", 2) if cell[4:5] == "/" else cell)
    except (ValueError, OverflowError):
        raise ValueError("is not a date and time. Write it like 2024-02-01 18:15:46.5") from None


def _parsed(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)  # It takes a hundredth of dateutil's time.
    except ValueError:
        from dateutil import parser

        return parser.parse(_AROUND_OFFSET.sub("", text), tzinfos=_zone)


def _zone(name: str | None, offset_s: int | None) -> timezone | None:
    if offset_s is not None:
        return timezone(timedelta(seconds=offset_s)) if offset_s else UTC
    return timezone(timedelta(0), name) if name else None
