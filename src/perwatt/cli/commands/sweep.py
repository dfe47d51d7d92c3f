from typing import Annotated

import typer

from perwatt.cli.options import Json, Out, Set, Verbose, print_json
from perwatt.cli.study_options import StudyCommand, given_study
from perwatt.results.new_folder import new_folder

Rates = Annotated[
    str | None, typer.Option(metavar="1,2,4", help="Measure just these requests a second. [default: find the capacity]")
]

Command = StudyCommand


def sweep(
    context: typer.Context,
    rates: Rates = None,
    assignments: Set = None,
    out: Out = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Measure latency and energy against load, and find the capacity inside the SLOs.

    \b
    perwatt sweep --trace day.csv --slo ttft_p95=1s,tpot_p95=50ms -- vllm serve MODEL
    perwatt sweep --url http://127.0.0.1:8000 --prompt-tokens 1000 --rates 1,2,4
    """
    from perwatt import api
    from perwatt.report.sweep import show_sweep
    from perwatt.report.terminal import say
    from perwatt.study.flags import settings_from

    study = given_study(context)
    folder, settings = out or new_folder("sweep"), settings_from(assignments or [], study)
    try:
        result = api.sweep(study, out=folder, rates=() if rates is None else rates, settings=settings, progress=True)
    except KeyboardInterrupt:
        say(f"Interrupted. To go on, repeat the command with --out {folder}", stderr=True)
        raise
    if as_json:
        print_json(result)
    else:
        show_sweep(result, folder)
    raise typer.Exit(0 if any(point.summary.requests.ok for point in result.points) else 1)
