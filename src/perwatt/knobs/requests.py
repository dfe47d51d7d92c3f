"""What the knobs that act on requests make the clients send."""

from typing import Any

from msgspec.structs import replace

from perwatt.knobs.families import by_class
from perwatt.knobs.pace import pace_fields
from perwatt.records.load import Load
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings


def contract(settings: Settings, facts: RigFacts) -> dict[str, dict[str, Any]]:
    """The request fields that each class must send."""
    fields = {name: {"priority": facts.priorities[level]} for name, level in by_class(settings, "priority").items()}
    for name, value in by_class(settings, "pace").items():
        fields[name] = fields.get(name, {}) | pace_fields(value, facts.pace_field)
    return fields


def with_client_settings(load: Load, settings: Settings, facts: RigFacts) -> Load:
    """The load as its clients send it under these settings."""
    fields, streams = contract(settings, facts), by_class(settings, "concurrency")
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
