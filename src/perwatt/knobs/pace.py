"""What the pace knobs ask for: `pace.tpot` of the server, and `client.CLASS.pace` of one class's requests."""

from collections.abc import Mapping
from typing import Any

from perwatt.knobs.families import CLIENT, PACE, PACE_TPOT, PACE_UNSTREAMED, by_class
from perwatt.pace.rule import REQUEST_FIELD
from perwatt.records.load import RequestClass
from perwatt.records.settings import Settings
from perwatt.records.units import parse_seconds


def pace_s(settings: Settings, class_name: str, request_class: RequestClass | None = None) -> float:
    """Seconds a token for this class, which is taken to stream if it is not given. 0 is full speed."""
    if (own := by_class(settings, "pace").get(class_name)) is not None:
        return parse_seconds(own, PACE_TPOT)
    return 0.0 if request_class and not gets_servers_pace(settings, request_class) else server_pace_s(settings) or 0.0


def server_pace_s(settings: Settings) -> float | None:
    """The deployed server's own pace: 0 where only classes have one, and None where it needs no pacing file."""
    if (value := PACE.part(settings).get(PACE_TPOT)) is not None:
        return parse_seconds(value, PACE_TPOT)
    return 0.0 if by_class(settings, "pace") else None


def paces_unstreamed(settings: Settings) -> bool:
    """Whether the server's pace is also for unstreamed requests, and for those that offer tools."""
    return settings.get(PACE_UNSTREAMED) is True


def gets_servers_pace(settings: Settings, request_class: RequestClass) -> bool:
    return paces_unstreamed(settings) or (request_class.stream and not request_class.fields.get("tools"))


def as_requests(settings: Settings, classes: Mapping[str, RequestClass]) -> dict[str, Any]:
    """The same paces, each asked for by its requests, so that the server's own need not change."""
    value, own = PACE.part(settings).get(PACE_TPOT), by_class(settings, "pace")
    paced = [name for name, each in classes.items() if name not in own and gets_servers_pace(settings, each)]
    asked = {CLIENT.knob(f"{name}.pace"): value for name in paced if value is not None}
    return {knob: value for knob, value in settings.items() if not PACE.owns(knob)} | asked


def pace_fields(value: Any, request_field: str) -> dict[str, Any]:
    """`request_field` is the object in a request's body that the engine passes on to its core."""
    ms = round(parse_seconds(value, PACE_TPOT) * 1000, 3)
    return {request_field: {REQUEST_FIELD: int(ms) if ms.is_integer() else ms}}
