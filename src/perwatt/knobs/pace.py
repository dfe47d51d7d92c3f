"""What the pace knobs ask for: `pace.tpot` of the server, and `client.CLASS.pace` of one class's requests."""

from collections.abc import Iterable
from typing import Any

from perwatt.knobs.families import CLIENT, PACE, PACE_TPOT, by_class
from perwatt.pace.rule import REQUEST_FIELD
from perwatt.records.settings import Settings
from perwatt.records.units import parse_seconds


def pace_s(settings: Settings, class_name: str) -> float:
    """Seconds a token for this class. 0 is full speed."""
    own = by_class(settings, "pace").get(class_name)
    return (server_pace_s(settings) or 0.0) if own is None else parse_seconds(own, PACE_TPOT)


def server_pace_s(settings: Settings) -> float | None:
    """The deployed server's own pace: 0 where only classes have one, and None where it needs no pacing file."""
    if (value := PACE.part(settings).get(PACE_TPOT)) is not None:
        return parse_seconds(value, PACE_TPOT)
    return 0.0 if by_class(settings, "pace") else None


def as_requests(settings: Settings, classes: Iterable[str]) -> dict[str, Any]:
    """The same paces, each asked for by its requests, so that the server's own need not change."""
    value = PACE.part(settings).get(PACE_TPOT)
    own = by_class(settings, "pace")
    asked = {CLIENT.knob(f"{name}.pace"): value for name in classes if value is not None and name not in own}
    return {knob: value for knob, value in settings.items() if not PACE.owns(knob)} | asked


def pace_field(value: Any) -> dict[str, Any]:
    ms = round(parse_seconds(value, PACE_TPOT) * 1000, 3)
    return {"vllm_xargs": {REQUEST_FIELD: int(ms) if ms.is_integer() else ms}}
