import typer

from perwatt.cli.options import Json, Out, Set, Verbose, print_json
from perwatt.cli.study_options import StudyCommand, given_study
from perwatt.results.new_folder import new_folder

Command = StudyCommand


def bench(
    context: typer.Context, assignments: Set = None, out: Out = None, verbose: Verbose = False, as_json: Json = False
) -> None:
    """Measure latency, throughput and joules per token, once.

    \b
    perwatt bench --url http://127.0.0.1:8000 --rate 4 --duration 60s
    perwatt bench --trace requests.csv --set engine.max-num-seqs=64 -- vllm serve MODEL
    """
    from perwatt import api
    from perwatt.report.terminal import show_bench
    from perwatt.study.flags import settings_from

    study = given_study(context)
    folder = out or new_folder("bench")
    result = api.bench(study, out=folder, settings=settings_from(assignments or [], study), progress=True)
    if as_json:
        print_json(result)
    else:
        show_bench(result, folder)
    no_rate = result.highest_rate_per_s is None and any(each.rate == "auto" for each in study.workload.values())
    raise typer.Exit(1 if no_rate or not result.requests.ok else 0)
