"""A stored result's loads again, under its settings, until each figure is judged."""

import math
from collections import Counter
from statistics import geometric_mean

from perwatt.analysis.garbled import garbled_replies
from perwatt.analysis.losses import STRAY, lost_requests
from perwatt.analysis.settling import needed_duration_s
from perwatt.analysis.summary import summarize
from perwatt.doctor.after_run import diagnose_run
from perwatt.doctor.rules.bad_output import bad_output
from perwatt.measure.check.judge import Key, Readings, judged, overall
from perwatt.measure.check.stored import StoredRun, stored_runs, stored_starts
from perwatt.measure.check.target import settings_notes
from perwatt.measure.steady import run_despite_outages
from perwatt.records.check_result import CheckResult
from perwatt.records.errors import PerwattError
from perwatt.records.finding import Finding
from perwatt.records.listener import Listener
from perwatt.records.metric import TAILS, Metric
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.results.read import Saved
from perwatt.rigs.protocol import Rig
from perwatt.wording.phrases import goal_figure
from perwatt.wording.runs import duration_flag

DOUBTS = ("requests-failed", "client-bound", "tokens-estimated")  # findings that bear on the comparison itself


def check(saved: Saved, study: Study, tolerance: float, rig: Rig, listener: Listener) -> CheckResult:
    stored, starts = stored_runs(saved, study), stored_starts(saved)
    fresh: dict[str | None, list[Summary]] = {level: [] for level in stored}
    findings: dict[str, Finding] = {}
    too_short: list[float | None] = []  # the duration that each fresh run needed, if it was too short
    rounds, lost, losses, settled = 0, 0, "", False
    while not (settled or losses or "bad-output" in findings):
        listener.step(f"Round {rounds + 1}")
        rig.apply(study.settings, fresh_start=True)
        for level, runs in stored.items():
            before = runs[rounds % len(runs)]
            run = run_despite_outages(rig, before.load, listener)
            fresh[level].append(summary := summarize(run))
            lost += sum(lost_requests(run).values())
            too_short.append(needed_duration_s(run))
            if not (summary.requests.ok or too_short[-1]):
                error = run.first_error or "none ended in time"
                raise PerwattError(f"No request succeeded, so nothing could be checked: {error}")
            found = diagnose_run(run, summary, rig.facts, study.settings)
            findings |= {finding.code: finding for finding in found if finding.code in DOUBTS}
            if garbled_replies(run).exceeds(before.garbled) and (broken := bad_output(run, summary)):
                findings[broken.code] = broken
        rounds += 1
        listener.stage(f"Round {rounds} is done.")
        readings, losses = _readings(stored, starts, fresh, saved.result.goal), _more_lost(stored, fresh, lost)
        figures, settled = judged(readings, tolerance)
    verdict, reason = overall(figures), ""
    if "bad-output" in findings:
        verdict, reason = "worse", "The text is broken."
    elif losses:
        verdict, reason = "worse", losses
    elif verdict != "worse" and (needs_s := _needed_duration_s(stored, too_short)):
        verdict = "inconclusive"
        reason = f"The runs are too short to reach a steady state. Store a result with {duration_flag(needs_s)}."
    notes = _differences(saved, study, next(iter(fresh.values()))[0], rig) + _slos_never_met(readings)
    return CheckResult(
        simulated=rig.facts.simulated or saved.result.simulated,
        verdict=verdict,
        reason=reason,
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
        slos_s = {f"{name}.{key}": limit_s for name, kind in classes.items() for key, limit_s in kind.limits.items()}
        for figure in dict.fromkeys(
            ["energy", "throughput", *tails, *([goal] if Metric.parse(goal).request_class else [])]
        ):
            metric = Metric.parse(figure)
            then = [metric.value(run.summary) or 0.0 for run in runs]
            # A window that cut off most replies stored no end-to-end time that a fresh one could be held to.
            if all(then) and not (metric.quantity == "e2e" and all(run.needs_duration_s for run in runs)):
                readings[level, figure] = Readings(
                    then, starts, [metric.value(now) for now in fresh[level]], slos_s.get(figure)
                )
    return readings


def _more_lost(stored: dict[str | None, list[StoredRun]], fresh: dict[str | None, list[Summary]], lost: int) -> str:
    """A sentence, if more requests failed or hung than the stored runs' own losses explain."""
    runs = [run for each in stored.values() for run in each]
    sent_then = max(1, sum(run.summary.requests.sent for run in runs))
    sent = max(1, sum(summary.requests.sent for each in fresh.values() for summary in each))
    usual = sum(run.lost for run in runs) / sent_then
    chance = 2 * sent * math.sqrt(usual / sent + usual / sent_then)  # Both counts are samples.
    if lost <= sent * (usual + STRAY) + chance:
        return ""
    return f"{lost:,} of {sent:,} requests failed or hung ({lost / sent:.1%}), against {usual:.1%} in the stored runs."


def _needed_duration_s(stored: dict[str | None, list[StoredRun]], fresh_s: list[float | None]) -> float | None:
    """Where most runs of either side were too short. One such run among several may be chance."""
    sides = [run.needs_duration_s for runs in stored.values() for run in runs], fresh_s
    return max((each for side in sides if 2 * side.count(None) <= len(side) for each in side if each), default=None)


def _slos_never_met(readings: dict[Key, Readings]) -> list[str]:
    return [
        f"The stored result already missed the SLO of {format_seconds(each.slo_s)} for {goal_figure(figure)}"
        f"{f' at {level}' if level else ''}, so only the tolerance applies to it."
        for (level, figure), each in readings.items()
        if each.slo_s is not None and geometric_mean(each.stored) > each.slo_s
    ]


def _differences(saved: Saved, study: Study, now: Summary, rig: Rig) -> list[str]:
    """What, beside the engine, may have moved the figures."""
    notes = []
    if (then := _hardware(saved.summary, saved.result.simulated)) != (gpus := _hardware(now, rig.facts.simulated)):
        notes.append(f"The hardware differs: the stored figures are from {then}, and these from {gpus}.")
    return notes + settings_notes(saved, study, rig.facts)


def _hardware(summary: Summary | None, simulated: bool) -> str:
    names = Counter(gpu.name or "GPU" for gpu in (summary.gpus if summary else []))
    gpus = ", ".join(f"{count} × {name}" for name, count in sorted(names.items())) or "no metered GPU"
    return f"a simulation of {gpus}" if simulated else gpus
