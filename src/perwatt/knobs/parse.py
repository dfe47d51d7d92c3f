"""Parsing the knobs that users write, with every check that needs no rig."""

import re
from collections.abc import Collection
from typing import Any

from perwatt.host.secret_shapes import is_secret_name
from perwatt.inputs.yaml_values import parse_yaml
from perwatt.knobs.families import ENGINE, ENV, FAMILIES, PACE_TPOT, short_name
from perwatt.knobs.values import AUTO, Check, anything
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.settings import DEFAULT, format_value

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
    """The knob's name and its distinct values, normalized."""
    knob, check = _lookup(knob, classes, place)
    place = f"{place} {knob}"
    if not 0 < len(values) <= MAX_VALUES:
        raise InputError(f"{place} needs from 1 to {MAX_VALUES} values.")
    if None in values:
        raise InputError(f"{place} has an empty value. `default` leaves it as found, and `unset` removes it.")
    tidy = [DEFAULT if str(value).lower() == DEFAULT else check(value, place) for value in values]
    if knob == PACE_TPOT and AUTO in tidy:
        if set(tidy) - {AUTO, DEFAULT}:
            raise InputError(f"{place} takes either {AUTO} or a list of paces, not both.")
        return knob, [AUTO]
    return knob, list({(type(value), format_value(value)): value for value in tidy}.values())


def _lookup(knob: str, classes: Collection[str], place: str) -> tuple[str, Check]:
    family, name = FAMILIES.get(knob.partition(".")[0].lower()), short_name(knob)
    if is_secret_name(name):
        raise InputError(f"{place} {knob} holds a secret, and a knob's values are written to the results.")
    if family and family.any_name and (found := re.fullmatch(family.any_name, name)):
        return family.knob(found[1]), anything
    known = {knob: check for each in FAMILIES.values() for knob, check in each.checks(classes).items()}
    for spelling, check in known.items():
        if knob.lower().replace("_", "-") == spelling.lower().replace("_", "-"):
            return spelling, check
    if "." not in knob:
        bare = knob.lstrip("-")
        guess = next((k for k in known if k.endswith(f".{bare}")), (ENV if bare.isupper() else ENGINE).knob(bare))
        raise InputError(f'{place} there is no knob "{knob}". Did you mean "{guess}"?')
    every = [*known, ENGINE.knob(name or "FLAG"), ENV.knob(name or "NAME")]
    choices = family.checks(classes) if family and family.knobs else every
    raise InputError(f'{place} there is no knob "{knob}". {did_you_mean(knob, choices)}')
