"""The `study.json` of a result folder, as a person would have typed it, so that it can be run again."""

from decimal import Decimal
from typing import Any

_USERS_OWN = ("knobs", "settings", "fields", "headers")  # whose keys are not ours


def as_typed(data: dict[Any, Any]) -> dict[Any, Any]:
    """JSON keeps `duration_s: 2.0` and bare shares, where people write `duration: 2s` and `150%`."""
    typed = {}
    for key, value in data.items():
        if key == "workload" and isinstance(value, dict):
            value = {name: as_typed(kind) if isinstance(kind, dict) else kind for name, kind in value.items()}
        elif key == "slo" and isinstance(value, dict):
            value = {figure: _time(limit) if type(limit) is float else limit for figure, limit in value.items()}
        elif key in ("tolerance", "min_gain", "headroom") and type(value) is float and value >= 1:
            value = f"{Decimal(str(value)) * 100}%"
        elif str(key).endswith("_s") and type(value) in (int, float):
            key, value = key.removesuffix("_s"), _time(value)
        elif isinstance(value, dict) and key not in _USERS_OWN:
            value = as_typed(value)
        typed[key] = value
    return typed


def _time(seconds: float) -> str:
    return f"{Decimal(str(seconds)):f}s"
