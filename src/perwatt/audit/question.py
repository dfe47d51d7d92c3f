"""What the user asks of an audit. Bad input is refused here, before Prometheus is asked anything."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perwatt.audit.selector import Matcher, parse_matchers
from perwatt.deploy.read.definition import Definition
from perwatt.deploy.read.find import definition_at, definitions_in, split_name
from perwatt.hardware.gpus import find_gpus
from perwatt.hardware.models import find_model
from perwatt.inputs.variables import read_text
from perwatt.inputs.yaml_values import convert_field
from perwatt.records.errors import InputError
from perwatt.records.load import LatencyFigure, RequestClass
from perwatt.records.study import Study
from perwatt.records.units import parse_pairs, parse_seconds

Slo = Mapping[LatencyFigure, float | None]
Words = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True, kw_only=True)
class Question:
    prometheus: Sequence[str]
    since_s: float | None
    only: Sequence[Matcher]
    definitions: Sequence[Definition]  # the engines of the user's deployment files
    models: Mapping[str, str]  # by served name, or by "" for any that is not known
    simulate: str | None  # GPU[:COUNT] of one replica
    slo: Slo
    price_per_kwh: float | None
    price_per_gpu_hour: float | None


def question_of(
    prometheus: Words,
    *,
    since: str | None = None,
    match: Words = (),
    files: Words = (),
    model: Words = (),
    simulate: str | None = None,
    slo: str | Mapping[str, Any] = "",
    price_per_kwh: str | float | None = None,
    price_per_gpu_hour: str | float | None = None,
) -> Question:
    if not (sources := _listed(prometheus)):
        raise InputError("Give the URL of a Prometheus, or saved replies of one.")
    models = {served.strip(): name.strip() for served, _, name in (text.rpartition("=") for text in _listed(model))}
    for name in models.values():
        find_model(name)
    if simulate:
        find_gpus(simulate)
    limits = parse_pairs(slo) if isinstance(slo, str) else dict(slo)
    return Question(
        prometheus=sources,
        since_s=None if since is None else parse_seconds(since, "--since"),
        only=[matcher for text in _listed(match) for matcher in parse_matchers(text)],
        definitions=[found for given in _listed(files) for found in _definitions(given)],
        models=models,
        simulate=simulate,
        slo=convert_field(limits, RequestClass, "slo", "--slo") if slo else {},
        price_per_kwh=_price(price_per_kwh, "price_per_kwh"),
        price_per_gpu_hour=_price(price_per_gpu_hour, "price_per_gpu_hour"),
    )


def _price(given: str | float | None, key: str) -> float | None:
    return None if given is None else float(convert_field(given, Study, key, f"--{key.replace('_', '-')}"))


def _listed(given: Words) -> list[str]:
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _definitions(given: str) -> list[Definition]:
    """Every engine of a file, or the one that FILE:NAME names."""
    path, name = split_name(given)
    return ([] if name else definitions_in(read_text(path), path)) or [definition_at(given)]
