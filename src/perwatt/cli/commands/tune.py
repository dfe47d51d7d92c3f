from typing import Annotated

import typer

from perwatt.cli.options import Json, Out, Verbose, print_json
from perwatt.cli.study_options import TuneCommand, given_study
from perwatt.records.bench_result import FORMAT
from perwatt.results.new_folder import new_folder

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and its time, and start nothing.")]

Command = TuneCommand


def tune(
    context: typer.Context, out: Out = None, verbose: Verbose = False, as_json: Json = False, dry_run: DryRun = False
) -> None:
    """Search for better settings, prove them on fresh runs, and write the files to deploy.

    \b
    perwatt tune --trace requests.csv -- vllm serve MODEL
    perwatt tune --goal throughput --knob engine.max-num-seqs=64,256 --budget 30m -- vllm serve MODEL
    """
    from perwatt import api
    from perwatt.report.terminal import say, show_plan
    from perwatt.report.tune_answer import show_tune

    study = given_study(context)
    if dry_run:
        planned = api.dry_run(study)
        show_plan(planned["plan"], goal=planned["goal"], lines=planned["notes"], dry_run=True, stderr=as_json)
        if as_json:
            print_json({"format": FORMAT, **planned})
        return
    folder = out or new_folder("tune")
    try:
        result = api.tune(study, out=folder, progress=True)
    except KeyboardInterrupt:
        say(f"Interrupted. To go on, repeat the command with --out {folder}", stderr=True)
        raise
    if as_json:
        print_json(result)
    else:
        show_tune(result, folder)
    if result.verdict == "infeasible" or result.baseline.summary is None:
        raise typer.Exit(1)
