"""A GPU's state changed under a run: its temperature drifted, or its clock lock did not hold."""

from perwatt.analysis.gpu_series import LOCK_SLACK_MHZ, Window, mean, rise
from perwatt.doctor.each_gpu import check_each_gpu
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding
from perwatt.records.gpu import GpuHistory

DRIFT_C = 5.0


def thermal_drift(history: GpuHistory, window: Window) -> Finding | None:
    change = rise(history, "temperature_c", window)
    if change is None or abs(change) < DRIFT_C:
        return None
    way = "rose" if change > 0 else "fell"
    return Finding(
        code="thermal-drift",
        severity="note",
        evidence=f"The temperature of {history.info.label} {way} by {abs(change):.0f} °C during the window.",
        advice="A hot GPU draws more and may slow down. `--settle 10m` warms up until the temperature levels off.",
    )


def lock_not_held(history: GpuHistory, window: Window) -> Finding | None:
    lock, clock = history.info.locked_clock_mhz, mean(history, "sm_clock_mhz", window)
    if lock is None or clock is None or clock <= lock + LOCK_SLACK_MHZ:
        return None
    return Finding(
        code="lock-not-held",
        severity="problem",
        evidence=f"{history.info.label} accepted a lock at {lock} MHz, but ran at {clock:.0f} MHz.",
        advice="This run does not show what the lock does. Another tool may be setting the clocks.",
    )


RULES = [
    Rule(lambda evidence: check_each_gpu(evidence.run, thermal_drift), ("thermal-drift",)),
    Rule(lambda evidence: check_each_gpu(evidence.run, lock_not_held), ("lock-not-held",)),
]
