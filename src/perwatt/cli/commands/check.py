from pathlib import Path
from typing import Annotated

import typer

from perwatt.cli.options import Json, Verbose, print_json
from perwatt.cli.study_options import CheckCommand, study_reader
from perwatt.records.errors import InputError
from perwatt.records.units import parse_share

WORSE = 3

Command = CheckCommand


def check(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER [-- COMMAND...]", hidden=True)],
    tolerance: Annotated[str, typer.Option(metavar="SHARE", help="How much worse a metric may get.")] = "10%",
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run a stored result again, and exit with 3 if it has got worse.

    \b
    perwatt check results/tuned
    perwatt check results/tuned --markdown -- new-venv/bin/vllm serve MODEL
    """
    from perwatt import api
    from perwatt.report.check import markdown, show_check

    if as_json and as_markdown:
        raise InputError("Give either --json or --markdown.")
    result = api.check(folder, study_reader(context), parse_share(tolerance, "--tolerance"))
    if as_json:
        print_json(result)
    elif as_markdown:
        typer.echo(markdown(result), nl=False)
    else:
        show_check(result)
    raise typer.Exit(WORSE if result.verdict == "worse" else 0)
