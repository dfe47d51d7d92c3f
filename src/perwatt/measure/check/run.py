"""A stored result's loads again, under its settings, until each figure is judged."""

from collections import Counter
from typing import Any

from perwatt.analysis.garbled import garbled_replies
from perwatt.analysis.summary import summarize
from perwatt.doctor.after_run import diagnose_run
from perwatt.doctor.rules.bad_output import bad_output
from perwatt.knobs.families import CLIENT, GPU
from perwatt.measure.check.judge import Key, Readings, judged, overall
from perwatt.measure.check.stored import StoredRun, stored_runs, stored_starts
from perwatt.records.check_result import CheckResult
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.finding import Finding
from perwatt.records.listener import Listener
from perwatt.records.metric import TAILS, Metric
from perwatt.records.settings import format_settings, without
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.results.migrate import equal_but_for_secrets
from perwatt.results.read import Saved
from perwatt.rigs.protocol import Rig

MORE_FAILURES = 0.01  # of the requests. Past it, the figures are of other work than the stored ones.
DOUBTS = ("requests-failed", "client-bound", "tokens-estimated")  # findings that bear on the comparison itself


def settings_to_apply(saved: Saved, study: Study) -> dict[str, Any]:
    """The stored ones, but for those that the target is taken to have already."""
    settings = dict(saved.settings)
    if study.engine.url and saved.study and not equal_but_for_secrets(saved.study.engine.url, study.engine.url):
        return CLIENT.part(settings)
    if not (gpus := GPU.part(settings)) or study.gpu_control is False:
        return without(settings, *gpus)
    if saved.result.simulated and not study.engine.simulate and not study.gpu_control:
        raise InputError(
            f"{format_settings(gpus)} was only ever simulated. Add --gpu-control to set these real GPUs so, or "
            "--no-gpu-control to leave them as they are."
        )
    return settings


def check(saved: Saved, study: Study, tolerance: float, rig: Rig, listener: Listener) -> CheckResult:
    stored, starts = stored_runs(saved, study), stored_starts(saved)
    fresh: dict[str | None, list[Summary]] = {level: [] for level in stored}
    findings: dict[str, Finding] = {}
    rounds, settled = 0, False
    while not settled and "bad-output" not in findings:
        listener.step(f"Round {rounds + 1}")
        rig.apply(study.settings, fresh_start=True)
        for level, runs in stored.items():
            before = runs[rounds % len(runs)]
            run = rig.run(before.load, listener.watch)
            fresh[level].append(summary := summarize(run))
            if not summary.requests.ok:
                error = run.first_error or "none ended in time"
                raise PerwattError(f"No request succeeded, so nothing could be checked: {error}")
            found = diagnose_run(run, summary, rig.facts, study.settings)
            findings |= {finding.code: finding for finding in found if finding.code in DOUBTS}
            if garbled_replies(run).exceeds(before.garbled) and (broken := bad_output(run, summary)):
                findings[broken.code] = broken
        rounds += 1
        listener.stage(f"Round {rounds} is done.")
        figures, settled = judged(_readings(stored, starts, fresh, saved.result.goal), tolerance)
    verdict, notes = overall(figures), _differences(saved, study, next(iter(fresh.values()))[0], rig)
    failed_then = _failed_share([run.summary for runs in stored.values() for run in runs])
    failed_now = _failed_share([summary for summaries in fresh.values() for summary in summaries])
    if failed_now > failed_then + MORE_FAILURES:
        notes.insert(0, f"{failed_now:.1%} of the requests failed, against {failed_then:.1%} in the stored runs.")
        verdict = "worse" if verdict == "worse" else "inconclusive"
    return CheckResult(
        simulated=rig.facts.simulated or saved.result.simulated,
        verdict="worse" if "bad-output" in findings else verdict,
        tolerance=tolerance,
        rounds=rounds,
        settings=dict(study.settings),
        figures=figures,
        findings=list(findings.values()),
        notes=notes,
        profile_grade=rig.facts.profile_grade,
    )


def _readings(
    stored: dict[str | None, list[StoredRun]], starts: int, fresh: dict[str | None, list[Summary]], goal: str
) -> dict[Key, Readings]:
    readings = {}
    for level, runs in stored.items():
        classes = runs[0].load.classes
        tails = [f"{name}.{figure}" for name, kind in classes.items() for figure in (*TAILS, *kind.limits)]
        for figure in dict.fromkeys(
            ["energy", "throughput", *tails, *([goal] if Metric.parse(goal).request_class else [])]
        ):
            then = [Metric.parse(figure).value(run.summary) or 0.0 for run in runs]
            if all(then):
                readings[level, figure] = Readings(
                    then, starts, [Metric.parse(figure).value(now) for now in fresh[level]]
                )
    return readings


def _failed_share(summaries: list[Summary]) -> float:
    return sum(each.requests.failed for each in summaries) / max(1, sum(each.requests.sent for each in summaries))


def _differences(saved: Saved, study: Study, now: Summary, rig: Rig) -> list[str]:
    """What, beside the engine, may have moved the figures."""
    notes = []
    if (then := _hardware(saved.summary, saved.result.simulated)) != (gpus := _hardware(now, rig.facts.simulated)):
        notes.append(f"The hardware differs: the stored figures are from {then}, and these from {gpus}.")
    if left := without(saved.settings, *study.settings):
        notes.append(f"{format_settings(left)} was not applied: the target is taken to run with it already.")
    return notes


def _hardware(summary: Summary | None, simulated: bool) -> str:
    names = Counter(gpu.name or "GPU" for gpu in (summary.gpus if summary else []))
    gpus = ", ".join(f"{count} × {name}" for name, count in sorted(names.items())) or "no metered GPU"
    return f"a simulation of {gpus}" if simulated else gpus
