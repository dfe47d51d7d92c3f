"""A GPU's sensors are missing, or disagree with each other. An unknown reading is not the same as zero."""

from collections import defaultdict
from collections.abc import Iterator

from perwatt.analysis.gpu_series import Window, gpu_energy, is_coarse
from perwatt.analysis.gpu_state import GpuState
from perwatt.doctor.each_gpu import check_each_gpu
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome
from perwatt.records.gpu import GpuHistory

COMPARABLE_S = 5.0  # In a shorter window, the energy counter's coarse ticks alone can explain a difference.
DISAGREEMENT = 0.15


def sensors(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.own_load:  # Of a run's sensors, only those that its energy rests on matter.
        yield from check_each_gpu(evidence.run, _energy_sensors)
    else:
        yield from _missing_readings(evidence)


def _energy_sensors(history: GpuHistory, window: Window) -> Finding | None:
    energy, label = gpu_energy(history, window), history.info.label
    if is_coarse(history, window):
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


def _missing_readings(evidence: Evidence) -> Iterator[Outcome]:
    lacking = defaultdict(list)
    for gpu in evidence.gpu_states:
        for sentence in _missing(gpu):
            lacking[sentence].append(gpu.label)
    if lacking:
        yield Finding(
            code="sensor-missing",
            severity="note",
            evidence=" ".join(
                f"{labels[0] if len(labels) == 1 else f'{len(labels)} GPUs'}: {sentence}"
                for sentence, labels in lacking.items()
            ),
            advice="These figures are unknown, not zero. `nvidia-smi -q` shows all that a GPU can report.",
        )


def _missing(gpu: GpuState) -> Iterator[str]:
    if not gpu.column("power_w"):
        yield "the readings hold no power."
    if not gpu.utilization:
        yield "the readings hold no utilisation (a GPU in MIG mode reports none)."
    if gpu.is_gb10:
        yield "this chip reports no memory figures: N/A, and a `mem` of 0, mean unsupported."
    elif not gpu.memory_utilization and gpu.column("memory_utilization_pct", gpu.busy):
        yield "`mem` reads 0 under load, which is how a GB10 shows that it has no such sensor."


RULES = [Rule(sensors, ("sensor-missing", "sensors-disagree"))]
