"""A study's secrets: remembered so that none is written, and found again when a stored study is run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from perwatt.host import secrets
from perwatt.host.secret_shapes import REDACTED
from perwatt.records.errors import InputError
from perwatt.records.settings import format_value
from perwatt.records.study import Study


def remember_secrets(study: Study) -> None:
    secrets.remember_environment()
    secrets.remember_command(study.engine.command)
    secrets.remember_within([study.engine.url or "", *study.dcgm])
    for request_class in study.workload.values():
        secrets.remember_within(request_class.traffic_of)
        secrets.remember_pairs(request_class.headers)
        secrets.remember_command([format_value(request_class.fields)])


def publish_knobs(knobs: Mapping[str, Sequence[Any]]) -> None:
    secrets.make_public(format_value(value) for values in knobs.values() for value in values)


def with_secrets_from_environment(study: Study, at: str) -> Study:
    """Each secret that a stored study left out comes from the variable that stands for it in `serve.sh`."""
    if study.engine.simulate:
        return study

    def found(variable: str, value: str) -> str:
        if REDACTED in value and variable not in os.environ:
            raise InputError(f"{at}a secret was left out when this study was stored. Set {variable} to its value.")
        return os.environ[variable] if REDACTED in value else value

    for flag, url in [("--url", study.engine.url or ""), *(("--dcgm", url) for url in study.dcgm)]:
        if REDACTED in url:
            raise InputError(f"{at}the secret in {url} was left out when this study was stored. Give it with {flag}.")
    command = tuple(
        "".join(piece if isinstance(piece, str) else found(*piece) for piece in pieces)
        for pieces in secrets.split_secrets(study.engine.command)
    )
    workload = {
        name: replace(
            request_class,
            headers={
                key: found(secrets.variable_for(f"-{key}"), value) for key, value in request_class.headers.items()
            },
            fields={
                key: found(secrets.variable_for(f"-{key}"), value) if isinstance(value, str) else value
                for key, value in request_class.fields.items()
            },
        )
        for name, request_class in study.workload.items()
    }
    return replace(study, engine=replace(study.engine, command=command), workload=workload)
