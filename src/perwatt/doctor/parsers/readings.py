"""A reading or its time in a capture. What is not one (`N/A`, `-`, `[Not Supported]`) is unknown, never zero."""

import re
from functools import lru_cache

from perwatt.inputs import numbers, times

MIB = 1 << 20
SCALES = {"mw": 1e-3, "kw": 1e3, "ghz": 1e3, "gb": 1024.0, "gib": 1024.0}  # to W, MHz and MiB
UNIX_MS_FROM = 1e11  # as seconds, this would be in the year 5138
_REMARK = r"(?:\s*[\[(].*|(?<=[a-z%])[.,;!]?\s+\D.*|\s*)"
_QUANTITY = re.compile(r"((?:\d[\d.,'’ ]{0,24}|[.,]\d{1,24})(?:e[-+]?\d\d?)?)\s*([a-zµ°%]*)" + _REMARK, re.I)


def number(cell: str, thousands: str = "") -> float | None:
    """In W, MHz or MiB where the cell has a unit. `thousands` holds the marks that may group its digits."""
    found = _QUANTITY.fullmatch(cell.strip().strip('"'))
    value = found and numbers.number(found[1], thousands)
    return value * SCALES.get(found[2].lower(), 1) if found and value else value


@lru_cache(maxsize=64)
def moment(cell: str) -> float | None:
    """Seconds: elapsed, since midnight or since 1970, as the cell has it."""
    text = cell.strip().strip('"[]')
    if ":" not in text and (value := number(text)) is not None:
        return value / 1000 if value > UNIX_MS_FROM else value
    try:
        return times.seconds(text)
    except (ArithmeticError, ValueError):
        return None
