"""Validators of knob values. Each takes a value and where it was written, and returns it normalized."""

import re
from collections.abc import Callable, Collection
from typing import Any

from perwatt.pace.rule import SLOWEST_S
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.settings import format_value, settings_key
from perwatt.records.units import parse_seconds

Check = Callable[[Any, str], Any]
AUTO = "auto"  # as the value of `pace.tpot`: tune fits the pace to each setting


def anything(value: Any, place: str) -> Any:
    try:
        settings_key({"knob": value})
    except TypeError:
        raise InputError(f"{place}: a mapping's keys must be text. Put them in quotes.") from None
    if isinstance(value, bytes | set) or "\0" in format_value(value):
        raise InputError(f"{place}: a value must be text, a number, a list or a mapping.")
    return value


def number(value: Any, place: str, unit: str = "") -> float:
    text = re.sub(rf"\s*{unit}$", "", str(value), flags=re.I)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?" if unit == "W" else r"\d{1,6}", text) or not float(text):
        kind = f"a number of {unit}" if unit else "a whole number"
        raise InputError(f'{place} takes {kind} above 0, not "{format_value(value)}".')
    return float(text) if "." in text else int(text)


def one_of(choices: Collection[str], value: Any, place: str) -> str:
    if (text := str(value).lower().replace("_", "-")) not in choices:
        raise InputError(f'{place} does not take "{value}". {did_you_mean(value, choices)}')
    return text


def duration(value: Any, place: str) -> Any:
    parse_seconds(value, place)
    return value


def switch(value: Any, place: str) -> bool:
    return one_of(("true", "false"), value, place) == "true"


def pace(value: Any, place: str) -> str:
    if (seconds := parse_seconds(value, place)) > SLOWEST_S:
        raise InputError(f'{place} takes a time a token from 0 (full speed) to {SLOWEST_S:g}s, not "{value}".')
    return pace_value(seconds)


def pace_or_auto(value: Any, place: str) -> str:
    return AUTO if str(value).lower() == AUTO else pace(value, place)


def pace_value(seconds: float) -> str:
    return f"{round(seconds * 1000, 3):g}ms"
