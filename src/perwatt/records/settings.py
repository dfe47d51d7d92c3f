"""Settings: a value for each knob that is not at `default`. The baseline is the empty mapping."""

from collections.abc import Mapping
from typing import Any

import msgspec

Settings = Mapping[str, Any]

DEFAULT = "default"  # leave it as found
UNSET = "unset"  # remove the flag or the variable from the command
LONGEST_WORD = 72  # characters


def without(settings: Settings, *knobs: str) -> dict[str, Any]:
    return {knob: chosen for knob, chosen in settings.items() if knob not in knobs}


def without_defaults(settings: Settings) -> dict[str, Any]:
    return {knob: value for knob, value in sorted(settings.items()) if value != DEFAULT}


def settings_key(settings: Settings) -> str:
    """Equal for equal settings, whatever their order. It keeps 1, 1.0 and true apart."""
    return msgspec.json.encode(without_defaults(settings), order="sorted").decode()


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def format_settings(settings: Settings) -> str:
    return (
        " ".join(f"{knob}={readable_value(value)}" for knob, value in without_defaults(settings).items()) or "baseline"
    )


def readable_value(value: Any) -> str:
    """A long mapping gets spaces, so that a terminal can wrap it."""
    text = format_value(value)
    return msgspec.json.format(text, indent=0) if isinstance(value, dict) and len(text) > LONGEST_WORD else text
