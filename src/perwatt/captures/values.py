"""Numbers and times in a capture. What is not a number (`N/A`, `-`, `[Not Supported]`) is unknown, never zero."""

import re
import warnings
from datetime import datetime
from functools import lru_cache

MIB = 1 << 20
DAY_S = 86400
SCALES = {"mw": 1e-3, "kw": 1e3, "ghz": 1e3, "gb": 1024.0, "gib": 1024.0}  # to W, MHz and MiB
_NUMBER = re.compile(r"(\d[\d.,'’ ]{0,24}|[.,]\d{1,24})(e[-+]?\d\d?)?\s*([a-zµ°%]*)\s*(?:\[.*)?", re.I)
_PLAIN = re.compile(r"\d{1,24}(?:\.\d{1,24})?")
_1970 = datetime(1970, 1, 1)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")
# As `date` and nvidia-smi print it, and as HTTP does.
_DATE_LINE = re.compile(r"(?:date: )?((?:mon|tue|wed|thu|fri|sat|sun),? [\w ]{5,12} \d\d:\d\d:\d\d[\w +]{0,16})", re.I)


def number(cell: str, thousands: str = "") -> float | None:
    """`thousands` holds the marks that group digits in a cell such as `1,980`; any other is a decimal mark."""
    if "." not in thousands and _PLAIN.fullmatch(cell):
        return float(cell)
    found = _NUMBER.fullmatch(cell.strip().strip('"'))
    if not found:
        return None
    digits = re.sub(r"['’ ]", "", found[1])
    if "," in digits and "." in digits:
        digits = digits.replace(min(",.", key=digits.rfind), "")
    elif (grouped := _GROUPED.fullmatch(digits)) and (grouped[1] in thousands or grouped[2]):
        digits = digits.replace(grouped[1], "")
    try:
        return float(digits.replace(",", ".") + (found[2] or "")) * SCALES.get(found[3].lower(), 1)
    except ValueError:
        return None


@lru_cache(maxsize=64)
def moment(cell: str) -> float | None:
    """Seconds: elapsed, since midnight or since 1970, as the cell has it. A time without a zone is taken as UTC."""
    try:  # the quick way, for the two usual spellings
        if ":" in cell:
            return (datetime.fromisoformat(cell.replace("/", "-")) - _1970).total_seconds()
        if 0 <= (plain := float(cell)) < 1e11:
            return plain
    except (ValueError, TypeError):
        pass
    text = cell.strip().strip('"[]')
    if len(text) < 18 and (clock := _CLOCK.fullmatch(text)):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    if ":" not in text and (value := number(text)) is not None:
        return value / 1000 if value > 1e11 else value
    try:
        try:
            when = datetime.fromisoformat(text.replace("/", "-"))
        except ValueError:
            if len(text) > 60 or not re.search(r"\d:\d\d", text):
                return None
            from dateutil import parser

            with warnings.catch_warnings(action="ignore"):  # of zone names, which shift all readings alike
                when = parser.parse(text, dayfirst=bool(re.match(r"\d\d?\.", text)))
        return when.timestamp() if when.tzinfo else (when - _1970).total_seconds()
    except (ValueError, ArithmeticError):
        return None


def date_line(line: str) -> float | None:
    """The time on a line that holds nothing else."""
    found = _DATE_LINE.fullmatch(line) or re.fullmatch(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S*)", line)
    return moment(found[1]) if found else None


def after(t_s: float, previous_s: float) -> float:
    """A time of day that went round midnight, put after the one before it."""
    return t_s + DAY_S * round((previous_s - t_s) / DAY_S) if t_s < DAY_S and previous_s < 100 * DAY_S else t_s
