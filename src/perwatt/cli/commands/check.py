from pathlib import Path
from typing import Annotated

import typer

from perwatt.cli.engine_command import engine_command
from perwatt.cli.options import Json, Verbose, print_json
from perwatt.cli.study_options import CheckCommand, given_flags
from perwatt.records.errors import InputError

WORSE, INCONCLUSIVE = 3, 4

Command = CheckCommand


def check(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER [-- COMMAND...]", hidden=True)],
    tolerance: Annotated[str, typer.Option(metavar="SHARE", help="How much worse a metric may get.")] = "10%",
    allow_inconclusive: Annotated[
        bool, typer.Option("--allow-inconclusive", help="Exit with 0, and not 4, where the runs can't tell.")
    ] = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run a stored result again, and fail if it has got worse.

    \b
    perwatt check results/tuned
    perwatt check results/tuned --markdown -- new-venv/bin/vllm serve MODEL
    """
    from perwatt import api
    from perwatt.report.check import markdown, show_check

    if as_json and as_markdown:
        raise InputError("Give either --json or --markdown.")
    result = api.check(
        folder, tolerance=tolerance, command=engine_command(context), progress=True, **given_flags(context)
    )
    if as_json:
        print_json(result)
    elif as_markdown:
        typer.echo(markdown(result), nl=False)
    else:
        show_check(result)
    if result.verdict == "inconclusive" and not allow_inconclusive:
        raise typer.Exit(INCONCLUSIVE)
    raise typer.Exit(WORSE if result.verdict == "worse" else 0)
