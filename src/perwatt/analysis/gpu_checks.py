"""Reasons to doubt a run's GPU figures, and whether a power cap did anything."""

from collections.abc import Sequence

from msgspec.structs import replace

from perwatt.analysis.capping import costs_nothing
from perwatt.analysis.energy import window_of
from perwatt.analysis.gpu_series import Window, gpu_energy, mean, rise, within
from perwatt.analysis.gpu_state import gpu_states
from perwatt.records.finding import Finding
from perwatt.records.gpu import GpuHistory
from perwatt.records.run import Run
from perwatt.records.units import format_seconds

MIN_REFRESHES = 10  # in a window: the time of each is known to one refresh at worst
COMPARABLE_S = 5.0  # on a shorter window, the counter's ticks alone can part it from the power readings
DISAGREEMENT = 0.15
DRIFT_C = 5.0
LOCK_SLACK_MHZ = 30  # the driver moves a lock to a clock that the GPU has, and those lie up to 15 MHz apart


def check_gpus(run: Run) -> list[Finding]:
    """One finding for each kind of doubt, with the evidence of every GPU that raised it."""
    found: dict[tuple[str, str], Finding] = {}
    for history in run.gpus if run.window_end_s > run.window_start_s else []:
        for check in (_coarse, _sensors, _drift, _lock_not_held):
            if finding := check(history, window_of(run)):
                key = finding.code, finding.advice
                evidence = f"{found[key].evidence} {finding.evidence}" if key in found else finding.evidence
                found[key] = replace(finding, evidence=evidence)
    return list(found.values())


def cap_not_binding(runs: Sequence[Run], cap_w: float) -> Finding | None:
    """A finding where the cap cost no GPU its clock in these runs, so that any gain under it is noise."""
    near = [within(history, window_of(run)) for run in runs for history in run.gpus if history.refresh_s is None]
    gpus = gpu_states([replace(history, gpu=replace(history.info, power_limit_w=cap_w)) for history in near])
    if not gpus or not all(costs_nothing(gpu) and gpu.column("power_w") for gpu in gpus):
        return None
    highest = max(max(gpu.column("power_w")) for gpu in gpus)
    reason = f"no GPU drew more than {highest:.0f} W under it" if highest < cap_w else "it cost no GPU its clock"
    return Finding(
        code="not-capped",
        severity="note",
        evidence=f"The {cap_w:g} W cap is not binding: {reason}.",
        advice="It saves nothing on this traffic. "
        f"Only a cap below {min(highest, cap_w):.0f} W, if the GPU takes one, or a lower gpu.clock would.",
    )


def _is_coarse(history: GpuHistory, window: Window) -> bool:
    return history.refresh_s is not None and history.refresh_s * MIN_REFRESHES > window[1] - window[0]


def _coarse(history: GpuHistory, window: Window) -> Finding | None:
    if history.refresh_s is None or not _is_coarse(history, window):
        return None
    return Finding(
        code="few-samples",
        severity="problem",
        evidence=f"dcgm-exporter's readings of {history.info.label} stood still for {format_seconds(history.refresh_s)}"
        f" at a time: its refresh period is too coarse for a window of {format_seconds(window[1] - window[0])}.",
        advice=f"Start dcgm-exporter with `--collect-interval 1000` (ms), or run for {MIN_REFRESHES} of its periods.",
    )


def _sensors(history: GpuHistory, window: Window) -> Finding | None:
    energy, label = gpu_energy(history, window), history.info.label
    if _is_coarse(history, window):
        return None
    if energy.joules is None:
        return Finding(
            code="sensor-missing",
            severity="problem",
            evidence=f"The energy counter of {label} {energy.counter_fault}, and power readings do not cover the run.",
            advice="No energy is reported. If the engine does not use that GPU, leave it out with --gpus.",
        )
    if energy.by_counter is None:
        return Finding(
            code="sensor-missing",
            severity="note",
            evidence=f"The energy counter of {label} {energy.counter_fault}.",
            advice="Its joules are integrated from power samples, which can miss short bursts: prefer long runs.",
        )
    if energy.by_power and window[1] - window[0] >= COMPARABLE_S:
        apart = abs(energy.by_counter / energy.by_power - 1)
        if apart > DISAGREEMENT:
            return Finding(
                code="sensors-disagree",
                severity="note",
                evidence=f"{label} spent {energy.by_counter:.0f} J by its counter, but {energy.by_power:.0f} J by its"
                " power samples.",
                advice="The counter's figure is reported. Check it against a wall meter before you quote it.",
            )
    return None


def _drift(history: GpuHistory, window: Window) -> Finding | None:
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


def _lock_not_held(history: GpuHistory, window: Window) -> Finding | None:
    lock, clock = history.info.locked_clock_mhz, mean(history, "sm_clock_mhz", window)
    if lock is None or clock is None or clock <= lock + LOCK_SLACK_MHZ:
        return None
    return Finding(
        code="lock-not-held",
        severity="problem",
        evidence=f"{history.info.label} accepted a lock at {lock} MHz, but ran at {clock:.0f} MHz.",
        advice="This run does not show what the lock does. Another tool may be setting the clocks.",
    )
