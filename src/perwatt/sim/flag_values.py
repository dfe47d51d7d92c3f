"""Readers of a flag's value. Each raises ValueError with the way to write it."""

import re
from collections.abc import Callable
from typing import Any

from perwatt.records.errors import did_you_mean

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30, "": 1}


def whole(least: int, most: float = 1e15) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9}(?=[kmg]))?)([kmgKMG]?)", str(value))
        if not match or not least <= (number := round(float(match[1]) * _SUFFIXES[match[2]])) <= most:
            raise ValueError(f"give a whole number from {least}{f' to {most}' if most < 1e15 else ' up'}.")
        return number

    return read


def length(value: Any) -> int:
    return -1 if str(value) in ("auto", "-1") else whole(1)(value)


def share(value: Any) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", str(value)) or not 0 < float(value) <= 1:
        raise ValueError("give a number above 0 and at most 1.")
    return float(value)


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give true or false.")
    return value


def one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"the simulator does not model this value. {did_you_mean(value, choices)}")
        return str(value)

    return read
