"""Run every rule, and rank what they find."""

from collections.abc import Sequence

from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence, joined
from perwatt.doctor.rule import Rule, Scope, all_rules
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

# Causes come before their symptoms: a measurement that is wrong, then the hardware, then what feeds the engine.
# A code that is not listed comes last.
ORDER = """
    gpu-fault repeated-entry-point workers-stalled out-of-memory engine-crashed requests-failed bad-output prompts-cut
    client-bound too-short cpu-offload slow-setting power-brake thermal-throttle
    stuck-clock power-capped node-imbalance connection-limit frontend-bound replica-imbalance link-bound kv-pressure
    cache-missed priority-ignored head-of-line overloaded underfed standing-queue pace-off paced could-pace
    stats-disabled stale-flag not-capped memory-bound compute-bound busy-wait idle-draw tokens-estimated cache-warm
    few-samples sensor-missing tokens-disagree sensors-disagree thermal-drift lock-not-held ollama-settings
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
    outcomes = _outcomes(_in_scope("deployment"), whole, "")
    servers = [machine for machine in machines if machine.engines or machine.requests]
    for server in servers if len(servers) > 1 else [whole]:
        outcomes += _outcomes(_in_scope("server"), server, server.machine if len(servers) > 1 else "")
    for machine in machines:
        outcomes += _outcomes(_in_scope("machine"), machine, machine.machine if len(machines) > 1 else "")
        for name, launch in machine.other_launches.items():
            outcomes += _outcomes([rule for rule in all_rules() if rule.checks_commands], Evidence(launch=launch), name)
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    # What was found when a result was measured is kept, unless a rule has just said the same.
    found = {finding.code for finding in findings}
    findings += (finding for machine in machines for finding in machine.carried if finding.code not in found)
    found = {finding.code for finding in findings}
    rest = sorted(dict.fromkeys(outcome for outcome in outcomes if outcome.code not in found), key=_place)
    ruled_out = [outcome for outcome in rest if isinstance(outcome, RuledOut)]
    return _ranked(findings), ruled_out, [outcome for outcome in rest if isinstance(outcome, Undecided)]


def _in_scope(scope: Scope) -> list[Rule]:
    return [rule for rule in all_rules() if rule.scope == scope]


def _outcomes(rules: Sequence[Rule], evidence: Evidence, name: str) -> list[Outcome]:
    return [_named(outcome, name) for rule in rules for outcome in rule.check(evidence)]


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
            findings = [replace(f, severity="note").with_advice(advice) if f.code == symptom else f for f in findings]
    distinct = {(each.code, each.severity, each.evidence): each for each in findings}.values()
    return sorted(distinct, key=lambda finding: (finding.severity != "problem", _place(finding)))
