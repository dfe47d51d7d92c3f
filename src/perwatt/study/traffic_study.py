"""A study whose classes name `traffic_of`, with their rates and lengths filled in."""

from collections.abc import Callable

from msgspec.structs import replace

from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.study import Study
from perwatt.workload.metrics_traffic import Traffic, read_traffic


def with_traffic(study: Study, begun: Study | None, say: Callable[[str], None], *, needs_rate: bool) -> Study:
    """A study that has `begun` keeps the traffic that it began with, although the server's has moved on."""
    earlier = begun.workload if begun else {}
    workload = dict(study.workload)
    for name, request_class in study.workload.items():
        if not request_class.traffic_of or (
            request_class.prompt_tokens
            and request_class.output_tokens
            and (request_class.rate or request_class.concurrency)
        ):
            continue
        traffic = _stored(earlier.get(name)) or read_traffic(request_class.traffic_of, say)
        rate = request_class.rate or (None if request_class.concurrency else traffic.rate_per_s)
        if needs_rate and not (rate or request_class.concurrency):
            raise InputError(f"--traffic-of shows lengths but no rate. {traffic.why_no_rate or 'Add --rate N.'}")
        workload[name] = replace(
            request_class,
            rate=rate or (None if request_class.concurrency else "auto"),
            prompt_tokens=request_class.prompt_tokens or traffic.prompt_tokens,
            output_tokens=request_class.output_tokens or traffic.output_tokens,
        )
    return replace(study, workload=workload)


def _stored(request_class: RequestClass | None) -> Traffic | None:
    if not (request_class and request_class.traffic_of and request_class.prompt_tokens and request_class.output_tokens):
        return None
    return Traffic(
        request_class.prompt_tokens,
        request_class.output_tokens,
        None if request_class.rate == "auto" else request_class.rate,
    )
