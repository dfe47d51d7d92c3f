"""Times, shares and lists as people type them."""

import math
import re
from typing import Annotated

from msgspec import Meta

from perwatt.records.errors import InputError

MOST_DAYS = 10_000  # far beyond any use, and well within what timers and sockets take
_SECONDS_IN = {
    name: seconds
    for names, seconds in [
        ("us µs", 1e-6),
        ("ms msec", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    ]
    for name in names.split()
}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-zµ]+)\s*")


def parse_seconds(value: object, where: str) -> float:
    """Read `3ms`, `2 min` or `1h30m`. Only zero may go without a unit: `200` could as well mean ms as s."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d*)?", text):
        if float(text) == 0:
            return 0.0
        raise InputError(f'{where}: "{value}" needs a unit, such as {text}ms, {text}s or {text}m.')
    parts = _PART.findall(text) if len(text) < 100 else []
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise InputError(f'{where}: "{value}" is not a time. Write it like 500ms, 60s, 5m or 2h.')
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    if seconds > MOST_DAYS * _SECONDS_IN["d"]:
        raise InputError(f'{where}: "{value}" is above the limit of {MOST_DAYS:,} days.')
    return seconds


def parse_share(value: object, where: str) -> float:
    """Read `10%` or `0.1`. A bare 10 is refused, since it could be either 10% or tenfold."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f'{where}: "{value}" is not a share. Write it like 10%.')
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise InputError(f'{where}: "{value}" needs a percent sign. Did you mean {text}%?')
    return number


def _seconds_or_none(value: object, where: str) -> float | None:
    return None if str(value).strip().lower() == "none" else parse_seconds(value, where)


Share = Annotated[float, Meta(extra={"parse": parse_share})]
SecondsOrNone = Annotated[float | None, Meta(extra={"parse": _seconds_or_none})]


def parse_list(*texts: object) -> list[str]:
    """Items with commas or spaces between them."""
    return " ".join(map(str, texts)).replace(",", " ").split()


def parse_pairs(text: str) -> dict[str, str]:
    """Read `a=1,b=2`."""
    return dict(pair.partition("=")[::2] for pair in text.split(","))


def format_seconds(seconds: float) -> str:
    """A time to about three digits, in the unit that suits it."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.3g} min"
    hours = seconds / 3600
    return f"{hours:.3g} h" if hours < 100 else f"{hours:,.0f} h"
