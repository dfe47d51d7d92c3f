"""One measurement on any rig, and its result folder."""

from pathlib import Path

from msgspec.structs import asdict

from perwatt.analysis.capacity import highest_rate
from perwatt.analysis.export import requests_csv
from perwatt.analysis.summary import summarize
from perwatt.doctor.after_run import diagnose_run
from perwatt.host.files import write_file, write_json
from perwatt.host.secrets import without_secrets
from perwatt.records.bench_result import BenchResult
from perwatt.records.listener import Listener
from perwatt.records.load import Load
from perwatt.records.note import Note, with_notes
from perwatt.records.run import Run
from perwatt.records.settings import Settings, without_defaults
from perwatt.records.study import Study
from perwatt.rigs.protocol import Rig
from perwatt.study.goal import resolve_goal
from perwatt.wording.traffic import traffic_notes
from perwatt.workload.saturate import saturating


def measure(study: Study, settings: Settings, rig: Rig, folder: Path, live: Listener) -> BenchResult:
    live.step("Starting the engine" if study.engine.command and not study.engine.simulate else "Preparing")
    rig.apply(settings)
    goal, load, how = resolve_goal(study, rig.facts.measures_energy), study.load, None

    def run_once(load: Load) -> Run:
        live.step("Measuring")
        return rig.run(load, live.watch)

    if any(kind.rate == "auto" for kind in load.classes.values()):
        rate, run, runs = highest_rate(load, run_once, live.say)
        shown = ", ".join(f"{k.rate:.3g}" for name, k in run.load.classes.items() if load.classes[name].rate == "auto")
        how = (
            None
            if rate
            else Note(
                "no-rate-met-slo",
                "warning",
                f"No rate that was tried met the SLOs. These figures are at {shown} requests a second.",
            )
        )
    else:
        if study.goal == "throughput":  # A goal that merely defaulted leaves the load as the user described it.
            load, how = saturating(load, rig.facts, study.knobs)
        rate, run = None, run_once(load)
        runs = [run]
    summary, facts = summarize(run), rig.facts
    findings = diagnose_run(run, summary, facts, settings)
    files = {f"runs/{number:03}.json.gz": each for number, each in enumerate(runs, 1)}
    measured = BenchResult(
        **asdict(summary),
        simulated=facts.simulated,
        goal=goal.metric.name,
        settings=without_defaults(settings),
        findings=findings,
        run=next(name for name, each in files.items() if each is run),
        profile_grade=facts.profile_grade,
        highest_rate_per_s=rate,
    )
    notes = [goal.note, how, *traffic_notes(study), *facts.notes, *run.notes]
    result: BenchResult = without_secrets(with_notes(measured, notes))
    write_json(folder / "study.json", study)
    for name, each in files.items():
        write_json(folder / name, each)
    write_file(folder / "requests.csv", requests_csv([run]))
    write_json(folder / "result.json", result)
    return result
