"""Columns of numbers and times, however a locale or a spreadsheet spells them.

A cell such as `1,234` or `01/02/2024` means nothing alone, so each column is read as a whole.
"""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from perwatt.records.errors import InputError
from perwatt.records.units import parse_seconds

_SPACING = re.compile(r"[\s'’]")
_GROUPED = r"[1-9]\d{0,2}(?:%s\d{2,3})*%s\d{3}"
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


def numbers(cells: Sequence[str], *, whole: bool, dot_is_decimal: bool) -> list[float]:
    bare = [cell if cell.isdigit() else _SPACING.sub("", cell) for cell in cells]
    decimal = _decimal_mark(bare, whole, dot_is_decimal)
    group = "," if decimal == "." else "."
    grouped = re.compile(_GROUPED % ((re.escape(group),) * 2) + rf"(?:{re.escape(decimal)}\d*)?")
    values = []
    for index, cell in enumerate(bare):
        try:
            if group in cell and not grouped.fullmatch(cell):
                raise ValueError
            value = float(cell.replace(group, "").replace(decimal, "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (whole and not value.is_integer()):
            raise BadCell(index, f"is not a {'whole ' if whole else ''}number")
        values.append(value)
    return values


def _decimal_mark(cells: list[str], whole: bool, dot_is_decimal: bool) -> str:
    marked = [(index, cell) for index, cell in enumerate(cells) if "," in cell or "." in cell]
    for _, cell in marked:
        if is_number(cell) and not _EITHER.fullmatch(cell):
            last = max(".,", key=cell.rfind)
            return last if cell.count(last) == 1 else ".,".replace(last, "")
    if not marked:
        return "."
    index, cell = marked[0]
    mark = max(".,", key=cell.rfind)
    if mark == "." and dot_is_decimal:
        return "."
    if whole:  # 374.000 in every row is a count with decimals; 1.000 among plain counts is a thousand
        padded = len(marked) == len(cells) and all(cell.endswith("000") for cell in cells)
        return mark if padded and mark == "." else ".,".replace(mark, "")
    raise BadCell(index, "may have decimals or thousands. Write the column without separators for thousands")


def durations(cells: Sequence[str]) -> list[float]:
    """Numbers with their units, such as `250 ms`."""
    seconds = []
    for index, cell in enumerate(cells):
        try:
            seconds.append(parse_seconds(cell, ""))
        except InputError:
            raise BadCell(index, "is not a time with its unit, like 250ms") from None
    return seconds


def moments(cells: Sequence[str]) -> list[float]:
    """Dates with a time, or clock times, as seconds. Only their differences mean anything."""
    if _CLOCK.fullmatch(cells[0]):
        return _clock_times(cells)
    dates = [(index, match) for index, cell in enumerate(cells) if (match := _DAY_AND_MONTH.match(cell))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for _, match in dates)
    if not day_first and all(int(match[3]) <= 12 for _, match in dates):
        for index, match in dates:
            if (match[1], match[3], match[4]) != (dates[0][1][1], dates[0][1][3], dates[0][1][4]):
                raise BadCell(index, "may have the day or the month first. Write dates like 2024-02-01 18:15:46")
    parsed = [_moment(cell, index, day_first) for index, cell in enumerate(cells)]
    for index, moment in enumerate(parsed):
        if bool(moment.tzinfo) != bool(parsed[0].tzinfo):
            raise BadCell(index, "differs from the first row in having a time zone. Give one in every row or in none")
    return [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in parsed]


def _clock_times(cells: Sequence[str]) -> list[float]:
    times: list[float] = []
    for index, cell in enumerate(cells):
        if not (match := _CLOCK.fullmatch(cell)):
            raise BadCell(index, "is not a time like the first row's")
        time = int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))
        times.append(time + 86400 * round((times[-1] - time) / 86400) if times and int(match[1]) < 24 else time)
    return times


def _moment(cell: str, index: int, day_first: bool) -> datetime:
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
