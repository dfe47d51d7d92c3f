"""What the knobs that act on requests make the clients send."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from perwatt.knobs.families import by_class
from perwatt.knobs.pace import pace_field
from perwatt.records.load import Load
from perwatt.records.settings import Settings


def contract(settings: Settings, priorities: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """The request fields that each class must send. `priorities` holds the engine's own `high` and `low`."""
    fields = {name: {"priority": priorities[level]} for name, level in by_class(settings, "priority").items()}
    return fields | {name: fields.get(name, {}) | pace_field(v) for name, v in by_class(settings, "pace").items()}


def with_client_settings(load: Load, settings: Settings, priorities: Mapping[str, int]) -> Load:
    """The load as its clients send it under these settings."""
    fields, streams = contract(settings, priorities), by_class(settings, "concurrency")
    classes = {}
    for name, request_class in load.classes.items():
        classes[name] = replace(request_class, fields=_merged(request_class.fields, fields.get(name, {})))
        if name in streams:
            classes[name] = replace(classes[name], concurrency=streams[name], rate=None)
    return replace(load, classes=classes)


def _merged(own: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A class's other `vllm_xargs` stay beside its pace."""
    both = {key: own[key] | value for key, value in added.items() if isinstance(own.get(key), dict)}
    return own | added | both
