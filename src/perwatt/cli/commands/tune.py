"""`perwatt tune`."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from perwatt.cli.options import Json, Out, new_folder, takes_study

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and its time, and start nothing.")]


@takes_study(tuning=True)
def tune(study: Any, out: Out = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Search for better settings, prove them on fresh runs, and write the files to deploy.

    \b
    perwatt tune --trace requests.csv -- vllm serve MODEL
    perwatt tune --goal throughput --knob engine.max-num-seqs=64,256 --budget 30m -- vllm serve MODEL
    """
    from perwatt.records.bench_result import FORMAT
    from perwatt.report.html import write_report
    from perwatt.report.progress import live_progress
    from perwatt.report.terminal import say, show_plan, show_tune
    from perwatt.rigs.choose import open_rigs
    from perwatt.system.files import to_json
    from perwatt.system.secrets import without_secrets
    from perwatt.tune.folder import claimed
    from perwatt.tune.side_by_side import tuner_for

    speaker: Callable[[str], None] = partial(say, stderr=True)
    with ExitStack() as stack:
        if dry_run:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            stack.enter_context(claimed(folder := out or new_folder("tune"), study))
        with open_rigs(study, folder, tuning=True, say=lambda line: speaker(line)) as rigs:
            tuner = tuner_for(study, rigs, folder)
            facts, plan, goal = tuner.runner.rig.facts, tuner.runner.plan, tuner.runner.goal
            lines = [*tuner.notes, *facts.notes, *tuner.outlook()]
            if as_json or not dry_run:
                show_plan(plan, goal=goal, lines=lines)
            if not dry_run:
                try:
                    with live_progress() as live:
                        speaker = live.say  # A line that went past the live display would tear it.
                        result = tuner.run(live)
                except KeyboardInterrupt:
                    say(f"Interrupted. To go on, repeat the command with --out {folder}", stderr=True)
                    raise
        if dry_run:  # stdout is ours only once the rigs are closed
            if as_json:
                shown = {"format": FORMAT, "simulated": facts.simulated, "goal": goal, "plan": plan, "notes": lines}
                typer.echo(to_json(without_secrets(shown)), nl=False)
            else:
                show_plan(plan, goal=goal, lines=lines, stderr=False)
            return
        write_report(folder)
    if as_json:
        typer.echo(to_json(without_secrets(result)), nl=False)
    else:
        show_tune(result, folder)
    if result.verdict == "infeasible" or result.baseline.summary is None:
        raise typer.Exit(1)
