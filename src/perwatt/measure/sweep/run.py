"""A sweep on one start of the engine, and its result folder."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from perwatt.analysis.capacity import FEWEST_REQUESTS, bracket_rate, shortfall
from perwatt.analysis.latency import latencies, measured
from perwatt.analysis.summary import spread_of, summarize, window_totals
from perwatt.doctor.after_run import diagnose_run
from perwatt.host.files import write_json
from perwatt.host.secrets import without_secrets
from perwatt.inputs.yaml_values import convert_field
from perwatt.measure.sweep.capacity import capacity_of
from perwatt.measure.sweep.loads import busiest, closed_loop, load_at, peak_rate
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.listener import Listener
from perwatt.records.load import Load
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
from perwatt.workload.scale import at_rate

MOST_RATES = 50
CURVE = (0.1, 0.25, 0.5, 0.75)  # of the capacity: the search for it says little of lighter loads
NEAR = 1.2  # A rate that is within this factor of a measured one adds nothing to the curve.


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
    load = busiest(study)
    listener.step("Starting the engine" if study.engine.command and not study.engine.simulate else "Preparing")
    rig.apply(study.settings)
    runs: dict[float, Run] = {}

    def run_at(rate: float) -> Run:
        if rate not in runs:
            listener.step(f"Measuring at {rate:g} requests/s")
            warmed = replace(load, warmup_s=_warmup_s(load, runs.values()))
            runs[rate] = rig.run(load_at(warmed, rate, study.requests), listener.watch)
        return runs[rate]

    if not rates:
        listener.step("Measuring a first guess of the capacity")
        closed = rig.run(closed_loop(load, study.requests), listener.watch)
        finished = window_totals(closed)[2]
        highest, _, _ = bracket_rate(closed, finished, run_at, listener.stage)
        if not runs:
            raise PerwattError(f"No request succeeded. {why_none_succeeded(closed)}")
        lighter = (float(f"{share * highest:.2g}") for share in CURVE if highest)
        rates = [rate for rate in lighter if rate * (load.duration_s or 0) >= FEWEST_REQUESTS and not _near(rate, runs)]
    for rate in sorted(set(rates)):  # Upward, so that no run begins behind what an overload left.
        listener.stage(f"{rate:g} requests/s: {shortfall(run_at(rate)) or 'the server keeps up'}")
    runs = dict(sorted(runs.items()))
    result: SweepResult = without_secrets(
        _result(runs, study.settings, rig, peak_rate(study, load), traffic_notes(study))
    )
    write_json(folder / "study.json", study)
    for point, run in zip(result.points, runs.values(), strict=True):
        write_json(folder / point.run, run)
    write_json(folder / "result.json", result)
    return result


def _warmup_s(load: Load, runs: Iterable[Run]) -> float:
    """An engine fills up over the time that a reply takes, and until it has, it keeps up with more than it can."""
    latest = list(runs)[-1:] if load.warmup_s else []
    reply_s = max((spread_of(latencies(measured(run), "e2e")).p95 or 0.0 for run in latest), default=0.0)
    return max(load.warmup_s, min(reply_s, (load.duration_s or 0.0) / 2))


def _near(rate: float, runs: dict[float, Run]) -> bool:
    return any(1 / NEAR < rate / other < NEAR for other in runs)


def _result(
    runs: dict[float, Run], settings: Settings, rig: Rig, peak_per_s: float | None, notes: list[Note]
) -> SweepResult:
    facts, points = rig.facts, []
    for number, (rate, run) in enumerate(runs.items(), 1):
        summary, problem = summarize(run), shortfall(run)
        meets_slo = not problem if any(part.slo for part in summary.classes.values()) else None
        file = f"runs/{number:03}.json.gz"
        points.append(Point(rate_per_s=rate, summary=summary, meets_slo=meets_slo, shortfall=problem, run=file))
    capacity = capacity_of(runs)
    # Each replica and each data-parallel rank reports its own metrics.
    replicas = max(1, *(len(run.engines) for run in runs.values()))
    edge = next((point for point in points if point.shortfall), points[-1])
    result = SweepResult(
        simulated=facts.simulated,
        settings=dict(settings),
        points=points,
        capacity=capacity,
        replicas=replicas,
        peak_rate_per_s=peak_per_s,
        replicas_needed=math.ceil(replicas * peak_per_s / capacity.rate_per_s) if capacity and peak_per_s else None,
        findings=diagnose_run(runs[edge.rate_per_s], edge.summary, facts, settings),
        profile_grade=facts.profile_grade,
    )
    return with_notes(result, [*notes, *facts.notes, *(note for run in runs.values() for note in run.notes)])
