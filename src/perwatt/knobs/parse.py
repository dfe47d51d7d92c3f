"""Knobs as users write them, checked as far as can be without a rig."""

import re
from collections.abc import Callable, Collection
from typing import Any

from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.settings import DEFAULT, format_value, settings_key
from perwatt.records.units import parse_seconds
from perwatt.system.secrets import is_secret_name
from perwatt.system.yaml_values import parse_yaml

MAX_VALUES = 1000


def split_assignment(text: str, flag: str) -> tuple[str, list[Any]]:
    """`KNOB=A,B`, whose values are a YAML flow sequence without its brackets."""
    knob, equals, values = text.partition("=")
    if not equals or not values.strip():
        example = "1,8" if flag == "--knob" else "8"
        raise InputError(f"{flag} {knob} has no value. Write it like {flag} engine.max-num-seqs={example}.")
    parsed = parse_yaml(f"[{values}]", f"{flag} {knob}")
    if not isinstance(parsed, list):
        raise InputError(f"{flag} {knob}: the values must be separated by commas.")
    return knob.strip(), parsed


def checked_knob(knob: str, values: list[Any], classes: Collection[str], place: str) -> tuple[str, list[Any]]:
    """The knob's name and its distinct values, in their plain form."""
    knob, check = _lookup(knob, classes, place)
    place = f"{place} {knob}"
    if not 0 < len(values) <= MAX_VALUES:
        raise InputError(f"{place} needs from 1 to {MAX_VALUES} values.")
    if None in values:
        raise InputError(f"{place} has an empty value. `default` leaves it as found, and `unset` removes it.")
    tidy = [DEFAULT if str(value).lower() == DEFAULT else check(value, place) for value in values]
    return knob, list({(type(value), format_value(value)): value for value in tidy}.values())


def _lookup(knob: str, classes: Collection[str], place: str) -> tuple[str, Callable[[Any, str], Any]]:
    group, _, name = knob.partition(".")
    group = group.lower()
    if is_secret_name(name):
        raise InputError(f"{place} {knob} holds a secret, and a knob's values are written to the results.")
    if group == "engine" and re.fullmatch(r"-{0,2}[A-Za-z][\w.-]*", name):
        return f"engine.{name.lstrip('-')}", _anything
    if group == "env" and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return f"env.{name}", _anything
    fixed = _FIXED | {f"client.{c}.{field}": check for c in classes for field, check in _CLIENT.items()}
    for known, check in fixed.items():
        if knob.lower().replace("_", "-") == known.lower().replace("_", "-"):
            return known, check
    if "." not in knob:
        bare = knob.lstrip("-")
        guess = next((k for k in fixed if k.endswith(f".{bare}")), f"{'env' if bare.isupper() else 'engine'}.{bare}")
        raise InputError(f'{place} there is no knob "{knob}". Did you mean "{guess}"?')
    choices = (
        [*fixed, f"engine.{name or 'FLAG'}", f"env.{name or 'NAME'}"] if group not in _GROUPS else _of(group, fixed)
    )
    raise InputError(f'{place} there is no knob "{knob}". {did_you_mean(knob, choices)}')


def _of(group: str, knobs: Collection[str]) -> list[str]:
    return [knob for knob in knobs if knob.startswith(f"{group}.")]


def _anything(value: Any, place: str) -> Any:
    try:
        settings_key({"knob": value})
    except TypeError:
        raise InputError(f"{place}: a mapping's keys must be text. Put them in quotes.") from None
    if isinstance(value, bytes | set) or "\0" in format_value(value):
        raise InputError(f"{place}: a value must be text, a number, a list or a mapping.")
    return value


def _number(unit: str = "") -> Callable[[Any, str], Any]:
    def check(value: Any, place: str) -> float:
        text = re.sub(rf"\s*{unit}$", "", str(value), flags=re.I)
        if not re.fullmatch(r"\d{1,6}(\.\d+)?" if unit == "W" else r"\d{1,6}", text) or not float(text):
            kind = f"a number of {unit}" if unit else "a whole number"
            raise InputError(f'{place} takes {kind} above 0, not "{format_value(value)}".')
        return float(text) if "." in text else int(text)

    return check


def _one_of(*choices: str) -> Callable[[Any, str], Any]:
    def check(value: Any, place: str) -> str:
        if (text := str(value).lower().replace("_", "-")) not in choices:
            raise InputError(f'{place} does not take "{value}". {did_you_mean(value, choices)}')
        return text

    return check


def _time(value: Any, place: str) -> Any:
    parse_seconds(value, place)
    return value


_FIXED = {
    "layout.tensor-parallel": _number(),
    "layout.replicas": _number(),
    "gpu.power-limit": _number("W"),
    "gpu.clock": _number("MHz"),
    "router.policy": _one_of("least-load", "round-robin", "length"),
    "router.window": _time,
    "router.max-in-flight": _number(),
    "router.priority-below": _number(),
}
_CLIENT = {"priority": _one_of("high", "low"), "concurrency": _number()}
_GROUPS = ("layout", "gpu", "router", "client")
