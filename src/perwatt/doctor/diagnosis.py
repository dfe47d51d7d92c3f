"""Evidence and its findings, as the document that `perwatt doctor` prints."""

from perwatt.analysis.engine_state import EngineState
from perwatt.analysis.gpu_state import GpuState
from perwatt.analysis.series import column, mean
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.files import Reading
from perwatt.doctor.verdict import too_little_evidence, verdict
from perwatt.records.diagnosis import Diagnosis, EngineReading, GpuReading
from perwatt.records.engine import EngineHistory


def diagnosis_of(reading: Reading) -> Diagnosis:
    machines = reading.machines
    findings, ruled_out, undecided = diagnose(machines)
    if not any(finding.severity == "problem" for finding in findings):
        asked_ceilings = any(machine.profile and machine.tokens_per_s for machine in machines)
        if gap := too_little_evidence(machines, len(reading.unreadable), asked_ceilings=asked_ceilings):
            findings.append(gap)
    return Diagnosis(
        simulated=any(machine.simulated for machine in machines),
        verdict=verdict(findings, ruled_out, machines, open_questions=bool(undecided)),
        gpus=[_gpu(gpu) for machine in machines for gpu in machine.gpu_states],
        engines=[_engine(engine, machine.machine) for machine in machines for engine in machine.engines],
        benchmarks=[machine.benchmark for machine in machines if machine.benchmark],
        findings=findings,
        ruled_out=ruled_out,
        undecided=undecided,
        sources=reading.sources,
        unreadable=reading.unreadable,
        notes=reading.notes,
    )


def _gpu(state: GpuState) -> GpuReading:
    gpu, power = state.info, state.column("power_w")

    def typical(field: str) -> float | None:
        return mean(state.column(field)) if state.is_idle else state.working_mean(field)

    return GpuReading(
        name=gpu.name or None,
        host=gpu.host or None,
        index=gpu.index,
        uuid=gpu.uuid or None,
        readings=len(state.samples),
        idle_readings=len(state.idle),
        power_w=typical("power_w"),
        idle_power_w=mean(column(state.idle, "power_w")),
        peak_power_w=max(power, default=None),
        power_limit_w=gpu.power_limit_w,
        sm_clock_mhz=typical("sm_clock_mhz"),
        max_sm_clock_mhz=gpu.max_sm_clock_mhz,
        utilization_pct=typical("utilization_pct"),
        memory_utilization_pct=typical("memory_utilization_pct") if state.memory_utilization else None,
        temperature_c=typical("temperature_c"),
        memory_used_bytes=mean(state.column("memory_used_bytes")),
        memory_bytes=gpu.memory_bytes,
        clock_events=sorted({event for seen in state.events for event in seen}) if state.events else None,
    )


def _engine(engine: EngineHistory, machine: str) -> EngineReading:
    return EngineReading(
        name=engine.name,
        host=machine or None,
        readings=len(engine.samples),
        running=mean(column(engine.samples, "running")),
        waiting=mean(column(engine.samples, "waiting")),
        kv_usage=mean(column(engine.samples, "kv_usage")),
        output_tokens_per_s=EngineState(engine.samples).busy_rate("output_tokens"),
    )
