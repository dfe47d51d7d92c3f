"""Finding the secrets that a stored study left out, so that it can run again."""

import os

from msgspec.structs import replace

from perwatt.host.command_secrets import variable_for
from perwatt.host.secret_shapes import REDACTED
from perwatt.host.secrets import Redactor
from perwatt.records.errors import InputError
from perwatt.records.study import Study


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
        "".join(piece if isinstance(piece, str) else found(piece.variable, piece.value) for piece in pieces)
        for pieces in Redactor().split(study.engine.command)
    )
    workload = {
        name: replace(
            request_class,
            headers={key: found(variable_for(f"-{key}"), value) for key, value in request_class.headers.items()},
            fields={
                key: found(variable_for(f"-{key}"), value) if isinstance(value, str) else value
                for key, value in request_class.fields.items()
            },
        )
        for name, request_class in study.workload.items()
    }
    return replace(study, engine=replace(study.engine, command=command), workload=workload)
