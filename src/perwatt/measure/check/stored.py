"""What a result folder measured: each load as it was sent, and its figures."""

from msgspec import Struct
from msgspec.structs import replace

from perwatt.analysis.garbled import Garbled, garbled_replies
from perwatt.analysis.losses import lost_requests
from perwatt.analysis.settling import needed_duration_s
from perwatt.analysis.summary import summarize
from perwatt.records.day import PEAK
from perwatt.records.errors import InputError
from perwatt.records.load import Load
from perwatt.records.run import Run
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import TuneResult
from perwatt.results.journal import Journal, Measured
from perwatt.results.read import Saved, shown_run
from perwatt.results.runs import run_if_kept

BELOW_CAPACITY = 0.75  # At a sweep's capacity, latency swings too widely to show a change.


class StoredRun(Struct, frozen=True):
    load: Load
    summary: Summary
    garbled: Garbled = Garbled()
    lost: int = 0  # requests that failed or hung
    needs_duration_s: float | None = None


def stored_runs(saved: Saved, study: Study) -> dict[str | None, list[StoredRun]]:
    """By level. Of a day's levels, the usual one and the peak: all of them would take as long as the proof did."""
    if not (saved.summary and (saved.summary.requests.ok or saved.summary.requests.unfinished)):
        raise InputError(f"{saved.folder} holds no figures to check against: none of its requests succeeded.")
    found = {level: [_stored(run, study) for run in runs if run] for level, runs in _raw_runs(saved).items()}
    if all(found.values()):
        return found
    # The study alone gives the load, unless the command worked out one of its own.
    kinds = study.workload.values()
    saturated = study.goal == "throughput" and not all(kind.concurrency for kind in kinds)
    if None not in found or saturated or isinstance(saved.result, SweepResult) or any(k.rate == "auto" for k in kinds):
        raise InputError(f"{saved.folder}/runs is missing files, and only they say which load was sent. Restore it.")
    return {None: [StoredRun(study.load, saved.summary, lost=saved.summary.requests.failed)]}


def stored_starts(saved: Saved) -> int:
    """Of the engine, among the runs behind the stored figures."""
    if not isinstance(saved.result, TuneResult):
        return 1
    best = saved.result.best
    runs = Journal(saved.folder, best.node or "").all(Measured)
    return max(1, len({run.start for run in runs if run.file in best.runs}))


def _raw_runs(saved: Saved) -> dict[str | None, list[Run | None]]:
    result = saved.result
    files: dict[str | None, list[str]]
    if isinstance(result, TuneResult):
        files = {level.name: level.runs for level in result.levels if level.name in (result.usual_level, PEAK)}
        files = files or {None: result.best.runs}
    elif isinstance(result, SweepResult):
        below = [point for point in result.points if point.rate_per_s <= BELOW_CAPACITY * result.fullest.rate_per_s]
        files = {None: [(below[-1] if below else result.fullest).run]}
    else:
        return {None: [shown_run(saved)]}
    return {level: [run_if_kept(saved.folder, name) for name in names] for level, names in files.items()}


def _stored(run: Run, study: Study) -> StoredRun:
    """The study has the secrets and the files' present places, and the settings add their own fields again."""
    classes = {
        name: replace(sent, trace=own.trace, prompts=own.prompts, headers=own.headers, fields=own.fields)
        for name, sent in run.load.classes.items()
        if (own := study.workload.get(name))
    }
    load, lost = replace(run.load, classes=classes), sum(lost_requests(run).values())
    return StoredRun(load, summarize(run), garbled_replies(run), lost, needed_duration_s(run))
