"""A run has too few requests for its percentiles, or too few GPU readings for its energy."""

from collections.abc import Iterator

from perwatt.analysis.gpu_series import MIN_REFRESHES, Window, is_coarse
from perwatt.doctor.each_gpu import check_each_gpu
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome
from perwatt.records.gpu import GpuHistory
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds

ENOUGH_FOR_P95 = 60  # With fewer samples, all of them lie below the true p95 more than one time in twenty.


def few_samples(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.summary and (finding := _few_requests(evidence.summary)):
        yield finding
    yield from check_each_gpu(evidence.run, _few_gpu_readings)


def _few_requests(summary: Summary) -> Finding | None:
    few = {name: part.requests for name, part in summary.classes.items() if part.requests.ok < ENOUGH_FOR_P95}
    if not few or (summary.requests.failed and summary.requests.failed == summary.requests.sent):
        return None
    counts = ", ".join(
        f'{count.ok} of class "{name}"' + (f" ({count.unfinished} more had not)" if count.unfinished else "")
        for name, count in few.items()
    )
    return Finding(
        code="few-samples",
        severity="note" if summary.requests.ok else "problem",
        evidence=f"Too few requests finished for a p95 to be trusted: {counts}. It takes {ENOUGH_FOR_P95} or more.",
        advice="Measure for longer with --duration or --requests.",
    )


def _few_gpu_readings(history: GpuHistory, window: Window) -> Finding | None:
    if history.refresh_s is None or not is_coarse(history, window):
        return None
    return Finding(
        code="few-samples",
        severity="problem",
        evidence=f"dcgm-exporter's readings of {history.info.label} stood still for {format_seconds(history.refresh_s)}"
        f" at a time: its refresh period is too coarse for a window of {format_seconds(window[1] - window[0])}.",
        advice=f"Start dcgm-exporter with `--collect-interval 1000` (ms), or run for {MIN_REFRESHES} of its periods.",
    )


RULES = [Rule(few_samples, ("few-samples",))]
