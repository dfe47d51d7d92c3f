"""Evidence and its findings, as the document that `perwatt doctor` prints."""

from collections.abc import Sequence

from perwatt.analysis.card_state import CardState
from perwatt.analysis.engine_state import EngineState
from perwatt.analysis.series import column, mean
from perwatt.captures.evidence import Evidence
from perwatt.captures.files import Reading
from perwatt.doctor.diagnose import diagnose
from perwatt.records.diagnosis import Diagnosis, EngineReading, GpuReading
from perwatt.records.engine import EngineHistory
from perwatt.records.finding import Finding


def diagnosis_of(reading: Reading) -> Diagnosis:
    machines = reading.machines
    findings, ruled_out, undecided = diagnose(machines)
    return Diagnosis(
        simulated=any(machine.simulated for machine in machines),
        verdict=_verdict(findings, machines, bool(undecided)),
        gpus=[_gpu(card) for machine in machines for card in machine.cards],
        engines=[_engine(engine, machine.machine) for machine in machines for engine in machine.engines],
        benchmarks=[machine.benchmark for machine in machines if machine.benchmark],
        findings=findings,
        ruled_out=ruled_out,
        undecided=undecided,
        sources=reading.sources,
        unreadable=reading.unreadable,
        notes=reading.notes,
    )


def _verdict(findings: Sequence[Finding], machines: Sequence[Evidence], open_questions: bool) -> str:
    problems = list(dict.fromkeys(finding.code for finding in findings if finding.severity == "problem"))
    if len(problems) > 1:
        return f"{len(problems)} problems, causes first: {', '.join(problems)}."
    if problems:
        return f"One problem: {problems[0]}."
    seen = [card.is_idle for machine in machines for card in machine.cards]
    seen += [machine.engine.is_idle for machine in machines if machine.engine]
    if any(machine.probed for machine in machines) and {"priority-ignored", "head-of-line"} & {
        f.code for f in findings
    }:
        return "No problem under the present traffic. The notes say what the probe's traffic ran into."
    if seen and all(seen) and not any(machine.benchmark for machine in machines):
        return "All is well at rest. Nothing was running, and most faults show only under load."
    if not seen and not any(machine.benchmark or machine.requests for machine in machines):
        if any(machine.launch.flags for machine in machines):
            return "All is well with the command. Nothing else can be told without a card's or an engine's readings."
        return "Nothing can be told: neither a card nor an engine's metrics could be read."
    return "All is well, as far as this evidence goes." if open_questions else "All is well."


def _gpu(state: CardState) -> GpuReading:
    card, power = state.card, state.column("power_w")
    return GpuReading(
        name=card.name or None,
        host=card.host or None,
        index=card.index,
        uuid=card.uuid or None,
        readings=len(state.samples),
        power_w=mean(power),
        peak_power_w=max(power, default=None),
        power_limit_w=card.power_limit_w,
        sm_clock_mhz=mean(state.column("sm_clock_mhz")),
        max_sm_clock_mhz=card.max_sm_clock_mhz,
        utilization_pct=mean(state.utilization),
        memory_utilization_pct=mean(state.memory_utilization),
        temperature_c=mean(state.column("temperature_c")),
        memory_used_bytes=mean(state.column("memory_used_bytes")),
        memory_bytes=card.memory_bytes,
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
