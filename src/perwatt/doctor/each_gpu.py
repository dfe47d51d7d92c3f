"""Apply one check to each GPU of a run."""

from collections.abc import Callable

from msgspec.structs import replace

from perwatt.analysis.energy import window_of
from perwatt.analysis.gpu_series import Window
from perwatt.records.finding import Finding
from perwatt.records.gpu import GpuHistory
from perwatt.records.run import Run


def check_each_gpu(run: Run | None, check: Callable[[GpuHistory, Window], Finding | None]) -> list[Finding]:
    """Findings with the same code and advice are merged into one, which holds the evidence of every GPU."""
    if run is None or run.window_end_s <= run.window_start_s:
        return []
    found: dict[tuple[str, str], Finding] = {}
    for history in run.gpus:
        if finding := check(history, window_of(run)):
            key = finding.code, finding.advice
            evidence = f"{found[key].evidence} {finding.evidence}" if key in found else finding.evidence
            found[key] = replace(finding, evidence=evidence)
    return list(found.values())
