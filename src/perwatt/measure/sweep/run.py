"""A sweep on one start of the engine, and its result folder."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from perwatt.analysis.capacity import FEWEST_REQUESTS, bracket_rate, falls_short, outcome_of, shortfall
from perwatt.analysis.settling import needed_duration_s
from perwatt.analysis.summary import summarize, window_totals
from perwatt.doctor.after_run import diagnose_run
from perwatt.engines.setting_rules import runs_speculation
from perwatt.host.files import write_json
from perwatt.host.secrets import without_secrets
from perwatt.host.signals import uninterrupted
from perwatt.inputs.yaml_values import convert_field
from perwatt.measure.steady import settled_run
from perwatt.measure.sweep.capacity import capacity_of, needed_for_capacity_s
from perwatt.measure.sweep.kept import KeptRuns
from perwatt.measure.sweep.loads import busiest, closed_loop, load_at, peak_rate
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.listener import Listener
from perwatt.records.load import Load, Timing
from perwatt.records.note import Note, with_notes
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.sweep_result import Point, SweepResult
from perwatt.records.units import parse_list
from perwatt.rigs.protocol import Rig
from perwatt.wording.runs import why_none_succeeded
from perwatt.wording.traffic import traffic_notes
from perwatt.workload.check import check_load
from perwatt.workload.natural import with_natural_text
from perwatt.workload.scale import at_rate
from perwatt.workload.timing import timing_of, with_enough_arrivals, with_timing

MOST_RATES = 50
CURVE = (0.1, 0.25, 0.5, 0.75)  # of the capacity: the search for it says little of lighter loads
NEAR = 1.2  # A rate that is within this factor of a measured one adds nothing to the curve.
STOPPED = Note(
    "sweep-stopped",
    "warning",
    "This sweep was stopped early. Repeat its command with the same --out to go on.",
)


def checked_rates(given: str | Iterable[float], study: Study) -> list[float]:
    listed = parse_list(given) or [given] if isinstance(given, str) else list(given)
    if len(listed) > MOST_RATES:
        raise InputError(f"--rates has {len(listed):,} rates, above the limit of {MOST_RATES}.")
    # Any rate is written as a peak rate is.
    rates = [float(convert_field(each, Study, "peak_rate", "--rates")) for each in listed]
    if rates:
        check_load(at_rate(busiest(study), max(rates)))
    return rates


def sweep(study: Study, rates: Sequence[float], rig: Rig, folder: Path, listener: Listener) -> SweepResult:
    """The runs that `folder` holds already are not made again. The caller must hold the folder."""
    load, kept = busiest(study), KeptRuns(folder)
    if kept.by_rate:
        listener.say(f"Resuming with the points at {', '.join(f'{rate:g}' for rate in kept.by_rate)} requests/s.")
    listener.step("Starting the engine" if study.engine.command and not study.engine.simulate else "Preparing")
    rig.apply(study.settings)
    if rig.facts.makes_text and runs_speculation(study.settings, rig.facts):
        load = with_natural_text(load)

    def write(notes: list[Note]) -> SweepResult:
        found = _result(kept, study.settings, rig, peak_rate(study, load), [*notes, *traffic_notes(study)])
        result: SweepResult = without_secrets(found)
        write_json(folder / "result.json", result)
        return result

    try:
        _measure(study, load, rates, rig, kept, listener)
    except BaseException:
        if kept.by_rate:
            write([STOPPED])
        raise
    with uninterrupted():
        result = write([])
        kept.finish()
    return result


def _measure(study: Study, load: Load, rates: Sequence[float], rig: Rig, kept: KeptRuns, listener: Listener) -> None:
    def timed(timing: Timing | None) -> Load:
        return with_timing(load, timing) if timing else load

    def run_at(rate: float) -> Run:
        def load_for(timing: Timing | None) -> Load:
            at_its_rate = at_rate(timed(timing or _earlier_timing(kept, rate)), rate)
            return load_at(with_enough_arrivals(study, at_its_rate), rate, study.requests)

        if rate not in kept.by_rate:
            listener.step(f"Measuring at {rate:g} requests/s")
            kept.add(rate, settled_run(study, rig, load_for, listener, seeks_capacity=True))
        return kept.by_rate[rate]

    if not rates:
        if (closed := kept.guess) is None:
            listener.step("Measuring a first guess of the capacity")
            closed = settled_run(
                study, rig, lambda timing: closed_loop(timed(timing), study.requests), listener, counts_waits=False
            )
            if not any(request.status == "ok" for request in closed.requests) and not needed_duration_s(closed):
                raise PerwattError(f"No request succeeded. {why_none_succeeded(closed)}")
            kept.add_guess(closed)
        highest, _, _ = bracket_rate(closed, window_totals(closed)[2], run_at, listener.stage)
        lighter = (float(f"{share * highest:.2g}") for share in CURVE if highest)
        duration_s = closed.load.duration_s or load.duration_s or 0.0
        rates = [rate for rate in lighter if rate * duration_s >= FEWEST_REQUESTS and not _near(rate, kept.by_rate)]
    for rate in sorted(set(rates)):  # Upward, so that no run begins behind what an overload left.
        listener.stage(f"{rate:g} requests/s: {outcome_of(run_at(rate))}")


def _earlier_timing(kept: KeptRuns, rate: float) -> Timing | None:
    """Replies take longer as the rate rises, so a run needs at least what the nearest lighter one did."""
    lighter = [other for other in kept.by_rate if other < rate]
    run = kept.by_rate[max(lighter)] if lighter else kept.guess
    return timing_of(run.load) if run else None


def _near(rate: float, runs: dict[float, Run]) -> bool:
    return any(1 / NEAR < rate / other < NEAR for other in runs)


def _result(kept: KeptRuns, settings: Settings, rig: Rig, peak_per_s: float | None, notes: list[Note]) -> SweepResult:
    facts, points, runs = rig.facts, [], dict(sorted(kept.by_rate.items()))
    for rate, run in runs.items():
        summary, problem = summarize(run), shortfall(run)
        meets_slo = not problem if any(part.slo for part in summary.classes.values()) else None
        needs_s = None if problem and falls_short(run) else needed_duration_s(run)
        points.append(
            Point(
                rate_per_s=rate,
                summary=summary,
                meets_slo=None if needs_s else meets_slo,
                shortfall=problem,
                needs_duration_s=needs_s,
                run=kept.file(rate),
            )
        )
    needs_s = needed_for_capacity_s(points)
    capacity = None if needs_s else capacity_of(runs)
    # Each replica and each data-parallel rank reports its own metrics.
    replicas = max(1, *(len(run.engines) for run in runs.values()))
    edge = next((point for point in points if point.shortfall), points[-1])
    result = SweepResult(
        simulated=facts.simulated,
        settings=dict(settings),
        points=points,
        capacity=capacity,
        needs_duration_s=needs_s,
        replicas=replicas,
        peak_rate_per_s=peak_per_s,
        replicas_needed=math.ceil(replicas * peak_per_s / capacity.rate_per_s) if capacity and peak_per_s else None,
        findings=diagnose_run(runs[edge.rate_per_s], edge.summary, facts, settings),
        profile_grade=facts.profile_grade,
    )
    return with_notes(result, [*notes, *facts.notes, *(note for run in runs.values() for note in run.notes)])
