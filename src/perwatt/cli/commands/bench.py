from typing import Annotated, Any

import typer

from perwatt.cli.options import Json, Out, new_folder, takes_study

Set = Annotated[list[str] | None, typer.Option("--set", metavar="KNOB=VALUE", help="Change a knob. May be repeated.")]


@takes_study(tuning=False)
def bench(study: Any, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Measure latency, throughput and joules per token, once.

    \b
    perwatt bench --url http://127.0.0.1:8000 --rate 4 --duration 60s
    perwatt bench --trace requests.csv --set engine.max-num-seqs=64 -- vllm serve MODEL
    """
    from msgspec.structs import replace

    from perwatt.cli.study_flags import settings_from
    from perwatt.report.html import write_report
    from perwatt.report.progress import live_progress
    from perwatt.report.terminal import show_bench
    from perwatt.rigs.bench import measure
    from perwatt.rigs.choose import open_rig
    from perwatt.system.files import to_json
    from perwatt.system.folder import unused_folder

    settings = settings_from(assignments or [], study)
    study = replace(study, knobs={knob: [value] for knob, value in settings.items()})
    with unused_folder(out or new_folder("bench")) as folder:
        with live_progress() as live, open_rig(study, folder, tuning=False, say=live.say) as rig:
            result = measure(study, settings, rig, folder, live)
        write_report(folder)
    if as_json:
        typer.echo(to_json(result), nl=False)
    else:
        show_bench(result, folder)
    no_rate = result.highest_rate_per_s is None and any(kind.rate == "auto" for kind in study.workload.values())
    raise typer.Exit(1 if no_rate or not result.requests.ok else 0)
