"""A study whose classes name `traffic_of`, with their rates and lengths filled in."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from perwatt.host.files import read_json
from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.study import Study
from perwatt.study.traffic import Traffic, read_traffic


def with_traffic(study: Study, say: Callable[[str], None], *, resumed: Path | None, needs_rate: bool) -> Study:
    """A study that is `resumed` keeps the traffic that it began with, although the server's has moved on."""
    begun = resumed and (resumed / "study.json").is_file()
    earlier = read_json(resumed / "study.json", Study).workload if resumed and begun else {}
    workload = dict(study.workload)
    for name, kind in study.workload.items():
        if not kind.traffic_of or (kind.prompt_tokens and kind.output_tokens and (kind.rate or kind.concurrency)):
            continue
        traffic = _stored(earlier.get(name)) or read_traffic(kind.traffic_of, say)
        rate = kind.rate or (None if kind.concurrency else traffic.rate_per_s)
        if needs_rate and not (rate or kind.concurrency):
            raise InputError(
                "--traffic-of shows lengths but no rate: that takes two scrapes, each after a line from `date` or in a "
                "file of its own, with requests between them. Give those, or add --rate N."
            )
        workload[name] = replace(
            kind,
            rate=rate or (None if kind.concurrency else "auto"),
            prompt_tokens=kind.prompt_tokens or traffic.prompt_tokens,
            output_tokens=kind.output_tokens or traffic.output_tokens,
        )
    return replace(study, workload=workload)


def _stored(kind: RequestClass | None) -> Traffic | None:
    if not (kind and kind.traffic_of and kind.prompt_tokens and kind.output_tokens):
        return None
    return Traffic(kind.prompt_tokens, kind.output_tokens, None if kind.rate == "auto" else kind.rate)
