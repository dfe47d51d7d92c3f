"""Run every rule, and rank what they find."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence, joined
from perwatt.doctor.rules.cache_missed import cache_missed
from perwatt.doctor.rules.ceilings import ceilings, needless_split
from perwatt.doctor.rules.connection_limit import connection_limit
from perwatt.doctor.rules.failures import cpu_offload, engine_crashed, gpu_fault, requests_failed
from perwatt.doctor.rules.frontend_bound import frontend_bound
from perwatt.doctor.rules.head_of_line import head_of_line
from perwatt.doctor.rules.idle import busy_wait, idle_draw
from perwatt.doctor.rules.imbalance import node_imbalance, replica_imbalance
from perwatt.doctor.rules.kv_pressure import kv_pressure
from perwatt.doctor.rules.pacing import could_pace, paced
from perwatt.doctor.rules.power_limit import not_capped, power_capped
from perwatt.doctor.rules.priority_ignored import priority_ignored
from perwatt.doctor.rules.slow_clock import power_brake, stuck_clock, thermal_throttle
from perwatt.doctor.rules.stale_flag import stale_flag
from perwatt.doctor.rules.standing_queue import standing_queue
from perwatt.doctor.rules.underfed import underfed
from perwatt.doctor.rules.unseen import sensor_missing, stats_disabled
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

Rule = Callable[[Evidence], Iterable[Outcome]]

# These compare GPUs or replicas with each other, or hold for GPUs wherever they are.
ACROSS_MACHINES: list[Rule] = [
    power_brake, thermal_throttle, stuck_clock, power_capped, not_capped, node_imbalance, busy_wait, idle_draw,
    sensor_missing, needless_split, ceilings, replica_imbalance, cache_missed, stale_flag,
]  # fmt: skip
# These judge one server.
EACH_MACHINE: list[Rule] = [
    connection_limit, frontend_bound, kv_pressure, priority_ignored, head_of_line, underfed, stats_disabled,
    standing_queue, paced, could_pace,
]  # fmt: skip
# These need no readings, and so hold for a machine that has only a log or a command.
EACH_LOG: list[Rule] = [gpu_fault, engine_crashed, requests_failed, cpu_offload]
EACH_COMMAND: list[Rule] = [stale_flag, stats_disabled, cpu_offload]

# Causes come before their symptoms: a measurement that is wrong, then the hardware, then what feeds the engine.
ORDER = """
    gpu-fault
    out-of-memory engine-crashed requests-failed bad-output client-bound cpu-offload power-brake thermal-throttle
    stuck-clock power-capped node-imbalance connection-limit frontend-bound replica-imbalance link-bound kv-pressure
    cache-missed priority-ignored head-of-line overloaded underfed standing-queue paced could-pace stats-disabled
    stale-flag not-capped memory-bound compute-bound busy-wait idle-draw tokens-estimated cache-warm few-samples
    sensor-missing
""".split()  # noqa: SIM905
# Where one of its causes is a problem, a finding is only a symptom.
CAUSES = {
    "underfed": (
        "connection-limit", "frontend-bound", "replica-imbalance", "link-bound", "kv-pressure", "client-bound",
        "cpu-offload",
    ),
    "standing-queue": ("replica-imbalance", "head-of-line", "underfed"),
}  # fmt: skip


def diagnose(machines: Sequence[Evidence]) -> tuple[list[Finding], list[RuledOut], list[Undecided]]:
    whole = joined(machines)
    outcomes = [outcome for rule in ACROSS_MACHINES for outcome in rule(whole)]
    servers = [machine for machine in machines if machine.engines or machine.requests]
    for server in servers if len(servers) > 1 else [whole]:
        outcomes += _outcomes(EACH_MACHINE, server, server.machine if len(servers) > 1 else "")
    for machine in machines:
        outcomes += _outcomes(EACH_LOG, machine, machine.machine if len(machines) > 1 else "")
        for name, launch in machine.other_launches.items():
            outcomes += _outcomes(EACH_COMMAND, Evidence(launch=launch), name)
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    # What was found when a result was measured is kept, unless a rule has just said the same.
    found = {finding.code for finding in findings}
    findings += (finding for machine in machines for finding in machine.carried if finding.code not in found)
    found = {finding.code for finding in findings}
    rest = sorted(dict.fromkeys(outcome for outcome in outcomes if outcome.code not in found), key=_place)
    ruled_out = [outcome for outcome in rest if isinstance(outcome, RuledOut)]
    return _ranked(findings), ruled_out, [outcome for outcome in rest if isinstance(outcome, Undecided)]


def _outcomes(rules: Sequence[Rule], evidence: Evidence, name: str) -> list[Outcome]:
    return [_named(outcome, name) for rule in rules for outcome in rule(evidence)]


def _named(outcome: Outcome, machine: str) -> Outcome:
    if not machine or isinstance(outcome, Undecided):
        return outcome
    return replace(outcome, evidence=f"On {machine}: {outcome.evidence}")


def _place(outcome: Outcome) -> int:
    return ORDER.index(outcome.code) if outcome.code in ORDER else len(ORDER)


def _ranked(findings: list[Finding]) -> list[Finding]:
    problems = [finding.code for finding in findings if finding.severity == "problem"]
    for symptom, causes in CAUSES.items():
        if cause := next((code for code in problems if code in causes), None):
            advice = f"This follows from {cause}. Fix that first, then look again."
            findings = [replace(f, severity="note", advice=advice) if f.code == symptom else f for f in findings]
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.severity != "problem", _place(finding)))
