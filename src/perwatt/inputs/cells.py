"""Numbers and times, however a locale or a spreadsheet spells them.

A cell such as `1,234` or `01/02/2024` means nothing alone, so a column is read as a whole where it is at hand.
"""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from perwatt.records.errors import InputError
from perwatt.records.units import parse_seconds

DAY_S = 86400
_1970 = datetime(1970, 1, 1)
_SPACING = re.compile(r"[\s'’]")
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    decimal: re.compile(rf"[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}(?:[{decimal}]\d*)?")
    for decimal, group in _OTHER_MARK.items()
}
_PLAIN = re.compile(r"\d{1,24}(?:\.\d{1,24})? ?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b,?")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)")


class BadCell(Exception):
    def __init__(self, index: int, problem: str) -> None:
        self.index, self.problem = index, problem


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d[.,]?(e[-+]?\d+)?", _SPACING.sub("", cell), re.I)) and not (
        _DAY_AND_MONTH.fullmatch(cell)
    )


def number(cell: str, thousands: str = "") -> float | None:
    """A lone cell. `thousands` holds the marks that group digits in one such as `1,980`."""
    if "." not in thousands and _PLAIN.fullmatch(cell):  # nearly all of a log's millions of cells
        return float(cell)
    bare = _SPACING.sub("", cell)
    mark = max(".,", key=bare.rfind)
    return _value(bare, _evident_mark(bare) or (_OTHER_MARK[mark] if mark in thousands else mark))


def numbers(cells: Sequence[str], *, whole: bool, dot_is_decimal: bool) -> list[float]:
    bare = [cell if cell.isdigit() else _SPACING.sub("", cell) for cell in cells]
    decimal, values = _decimal_mark(bare, whole, dot_is_decimal), []
    for index, cell in enumerate(bare):
        if (value := _value(cell, decimal)) is None or (whole and not value.is_integer()):
            raise BadCell(index, f"is not a {'whole ' if whole else ''}number")
        values.append(value)
    return values


def _value(cell: str, decimal: str) -> float | None:
    group = _OTHER_MARK[decimal]
    try:
        value = float(cell.replace(group, "").replace(decimal, "."))
    except ValueError:
        return None
    return value if math.isfinite(value) and (group not in cell or _GROUPED[decimal].fullmatch(cell)) else None


def _evident_mark(cell: str) -> str | None:
    """The decimal mark, where this one cell shows which it is."""
    last = max(".,", key=cell.rfind)
    if last not in cell or _EITHER.fullmatch(cell) or not is_number(cell):
        return None
    return last if cell.count(last) == 1 else _OTHER_MARK[last]


def _decimal_mark(cells: list[str], whole: bool, dot_is_decimal: bool) -> str:
    marked = [cell for cell in cells if "," in cell or "." in cell]
    if evident := next(filter(None, map(_evident_mark, marked)), None):
        return evident
    mark = max(".,", key=marked[0].rfind) if marked else "."
    if not marked or (mark == "." and dot_is_decimal):
        return "."
    if whole:  # 374.000 in every row is a count with decimals; 1.000 among plain counts is a thousand
        padded = len(marked) == len(cells) and all(cell.endswith("000") for cell in cells)
        return mark if padded and mark == "." else _OTHER_MARK[mark]
    problem = "may have decimals or thousands. Write the column without separators for thousands"
    raise BadCell(cells.index(marked[0]), problem)


def durations(cells: Sequence[str]) -> list[float]:
    """Numbers with their units, such as `250 ms`."""
    seconds = []
    for index, cell in enumerate(cells):
        try:
            seconds.append(parse_seconds(cell, ""))
        except InputError:
            raise BadCell(index, "is not a time with its unit, like 250ms") from None
    return seconds


def moment(cell: str) -> float:
    """A lone date with a time, or a clock time, as seconds. A time without a zone is taken as UTC."""
    if (time_s := _clock_time(cell)) is not None:
        return time_s
    with suppress(ValueError):  # the quick way, for the two usual spellings
        return _seconds(datetime.fromisoformat(cell.replace("/", "-")))
    return _seconds(_date(cell, 0, _shows_day_first(_DAY_AND_MONTH.match(cell))))


def moments(cells: Sequence[str]) -> list[float]:
    """Dates with a time, or clock times, as seconds. Only their differences mean anything."""
    if _CLOCK.fullmatch(cells[0]):
        return _clock_times(cells)
    dates = [(index, match) for index, cell in enumerate(cells) if (match := _DAY_AND_MONTH.match(cell))]
    day_first = any(_shows_day_first(match) for _, match in dates)
    if not day_first and all(int(match[3]) <= 12 for _, match in dates):
        for index, match in dates:
            if match.group(1, 3, 4) != dates[0][1].group(1, 3, 4):
                raise BadCell(index, "may have the day or the month first. Write dates like 2024-02-01 18:15:46")
    parsed = [_date(cell, index, day_first) for index, cell in enumerate(cells)]
    for index, date in enumerate(parsed):
        if bool(date.tzinfo) != bool(parsed[0].tzinfo):
            raise BadCell(index, "differs from the first row in having a time zone. Give one in every row or in none")
    return list(map(_seconds, parsed))


def after(time_s: float, previous_s: float) -> float:
    """A time of day, on the day that puts it nearest to the time before it. Any other time stays as it is."""
    is_time_of_day = time_s < DAY_S and previous_s < 100 * DAY_S
    return time_s + DAY_S * round((previous_s - time_s) / DAY_S) if is_time_of_day else time_s


def _clock_time(cell: str) -> float | None:
    match = _CLOCK.fullmatch(cell)
    return match and int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))


def _clock_times(cells: Sequence[str]) -> list[float]:
    times: list[float] = []
    for index, cell in enumerate(cells):
        if (time_s := _clock_time(cell)) is None:
            raise BadCell(index, "is not a time like the first row's")
        times.append(after(time_s, times[-1]) if times else time_s)
    return times


def _shows_day_first(date: re.Match[str] | None) -> bool:
    return date is not None and (int(date[1]) > 12 or date[2] == ".")


def _seconds(date: datetime) -> float:
    return date.timestamp() if date.tzinfo else (date - _1970).total_seconds()


def _date(cell: str, index: int, day_first: bool) -> datetime:
    if re.fullmatch(r"\d+:\d\d([.,]\d+)?", cell):
        raise BadCell(index, "has lost its date and hour, as in a spreadsheet's short format. Export the whole time")
    if not re.search(r"\d:\d\d|\dT\d", cell) or len(cell) > 100:
        raise BadCell(index, "is not a number, nor a date with a time of day")
    try:
        if match := _DAY_AND_MONTH.match(cell):
            day, month = (match[1], match[3]) if day_first else (match[3], match[1])
            year = match[4] if len(match[4]) == 4 else f"20{match[4]}"
            cell = f"{year}-{month:0>2}-{day:0>2}{cell[match.end() :]}"
            datetime.fromisoformat(cell[:10])  # dateutil would swap a month of 13 with the day
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            from dateutil import parser

            with warnings.catch_warnings(action="ignore"):  # of zone names such as CET, which shift all rows alike
                return parser.parse(cell)
    except (ValueError, OverflowError):
        raise BadCell(index, "is not a date and time. Write it like 2024-02-01 18:15:46.5") from None
