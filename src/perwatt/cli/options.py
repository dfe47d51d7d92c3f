"""The options and output that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from perwatt.host.files import to_json
from perwatt.host.secrets import without_secrets
from perwatt.records.errors import InputError


def _set_verbose(asked: bool) -> None:
    from perwatt.report.console import output

    output.verbose = asked


Out = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where results go. [default: a new one in perwatt-results/]")
]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KNOB=VALUE", help="Change a knob. May be repeated.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", callback=_set_verbose, help="Print every detail.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else there.")]


def print_json(value: Any) -> None:
    typer.echo(to_json(without_secrets(value)), nl=False)


def urls_and_file(urls: list[str] | None, words: list[str] | None, what: str) -> tuple[list[str], Path | None]:
    """The servers of `feed` or `route`, and its one file. In `--url A B`, Click passes B as a positional word."""
    more = [word for word in words or [] if "://" in word]
    files = [Path(word) for word in words or [] if word not in more]
    if len(files) > 1:
        raise InputError(f"Give one {what}, not {len(files)} files. A server's URL begins with http://.")
    return [*(urls or []), *more], files[0] if files else None
