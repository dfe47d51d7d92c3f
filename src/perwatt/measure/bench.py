"""One measurement on any rig, and its result folder."""

from pathlib import Path

from msgspec.structs import asdict

from perwatt.analysis.capacity import highest_rate
from perwatt.analysis.export import requests_csv
from perwatt.analysis.settling import needed_duration_s
from perwatt.analysis.summary import summarize
from perwatt.doctor.after_run import diagnose_run
from perwatt.engines.setting_rules import runs_speculation
from perwatt.host.files import write_file, write_json
from perwatt.host.secrets import without_secrets
from perwatt.measure.steady import settled_run
from perwatt.records.bench_result import BenchResult
from perwatt.records.listener import Listener
from perwatt.records.load import Load, Timing
from perwatt.records.note import Note, with_notes
from perwatt.records.run import Run
from perwatt.records.settings import Settings, without_defaults
from perwatt.records.study import Study
from perwatt.results.study_folder import IDENTITY, identity
from perwatt.rigs.protocol import Rig
from perwatt.study.goal import resolve_goal
from perwatt.wording.speculation import speculation_note
from perwatt.wording.traffic import traffic_notes
from perwatt.workload.natural import with_natural_text
from perwatt.workload.saturate import saturating
from perwatt.workload.timing import timing_of, with_enough_arrivals, with_timing


def measure(study: Study, settings: Settings, rig: Rig, folder: Path, live: Listener) -> BenchResult:
    live.step("Starting the engine" if study.engine.command and not study.engine.simulate else "Preparing")
    rig.apply(settings)
    goal, load, how = resolve_goal(study, rig.facts.measures_energy), with_enough_arrivals(study, study.load), None
    if rig.facts.makes_text and runs_speculation(settings, rig.facts):
        load = with_natural_text(load)
    searches_rate = any(kind.rate == "auto" for kind in load.classes.values())

    earlier: Timing | None = None  # A search for a rate begins each run with what the one before needed.

    def run_once(load: Load) -> Run:
        nonlocal earlier
        live.step("Measuring")
        run = settled_run(
            study,
            rig,
            lambda timing: with_timing(load, chosen) if (chosen := timing or earlier) else load,
            live,
            counts_waits=study.goal != "throughput",
            seeks_capacity=searches_rate,
        )
        earlier = timing_of(run.load)
        return run

    if searches_rate:
        rate, run, runs = highest_rate(load, run_once, live.say)
        too_short = needed_duration_s(run) is not None  # The finding `too-short` says so.
        shown = ", ".join(f"{k.rate:.3g}" for name, k in run.load.classes.items() if load.classes[name].rate == "auto")
        how = (
            None
            if rate or too_short
            else Note(
                "no-rate-met-slo",
                "warning",
                f"No rate that was tried met the SLOs. These figures are at {shown} requests a second.",
            )
        )
        rate = None if too_short else rate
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
    speculated = summary.tokens_per_step or runs_speculation(settings, facts)
    on_text = speculation_note(run.load, summary.tokens_per_step, simulated=facts.simulated) if speculated else None
    notes = [goal.note, how, on_text, *traffic_notes(study), *facts.notes, *run.notes]
    result: BenchResult = without_secrets(with_notes(measured, notes))
    write_json(folder / "study.json", study)
    if any(kind.trace or kind.prompts for kind in study.workload.values()):
        write_json(folder / IDENTITY, identity(study, "bench"))  # `check` must send the same contents.
    for name, each in files.items():
        write_json(folder / name, each)
    write_file(folder / "requests.csv", requests_csv([run]))
    write_json(folder / "result.json", result)
    return result
