"""Settings: a value for each knob that is not at `default`. The baseline is the empty mapping."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from perwatt.records.load import Load

Settings = Mapping[str, Any]

DEFAULT = "default"  # leave it as found
UNSET = "unset"  # remove the flag or the variable from the command


def without(settings: Settings, *knobs: str) -> dict[str, Any]:
    return {knob: chosen for knob, chosen in settings.items() if knob not in knobs}


def without_defaults(settings: Settings) -> dict[str, Any]:
    return {knob: value for knob, value in sorted(settings.items()) if value != DEFAULT}


def settings_key(settings: Settings) -> str:
    """Equal for equal settings, whatever their order. It keeps 1, 1.0 and true apart."""
    return msgspec.json.encode(without_defaults(settings), order="sorted").decode()


def needs_restart(knob: str) -> bool:
    return knob.startswith(("engine.", "env.", "layout."))


def restart_part(settings: Settings) -> dict[str, Any]:
    """Two settings can share one start of the engine when these parts are equal."""
    return {knob: value for knob, value in without_defaults(settings).items() if needs_restart(knob)}


def family(settings: Settings, name: str) -> dict[str, Any]:
    """The settings of one family, without its name: `engine.max-num-seqs` becomes `max-num-seqs`."""
    chosen = without_defaults(settings)
    return {knob.removeprefix(f"{name}."): value for knob, value in chosen.items() if knob.startswith(f"{name}.")}


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def format_settings(settings: Settings) -> str:
    return " ".join(f"{knob}={format_value(value)}" for knob, value in without_defaults(settings).items()) or "baseline"


def contract(settings: Settings, priorities: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """The request fields that each class must send. `priorities` holds the engine's own `high` and `low`."""
    return {
        knob.removesuffix(".priority"): {"priority": priorities[value]}
        for knob, value in family(settings, "client").items()
        if knob.endswith(".priority")
    }


def with_client_settings(load: Load, settings: Settings, priorities: Mapping[str, int]) -> Load:
    """The load as its clients send it under these settings."""
    fields, client = contract(settings, priorities), family(settings, "client")
    classes = {}
    for name, kind in load.classes.items():
        classes[name] = replace(kind, fields=kind.fields | fields.get(name, {}))
        if streams := client.get(f"{name}.concurrency"):
            classes[name] = replace(classes[name], concurrency=streams, rate=None)
    return replace(load, classes=classes)
