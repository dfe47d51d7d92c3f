"""The doctor's rules, applied to what `bench`, `tune` and `feed` have just measured."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.own_run import run_evidence
from perwatt.knobs.families import PACE, is_pace
from perwatt.records.engine import EngineHistory
from perwatt.records.finding import Finding
from perwatt.records.gpu import GpuHistory
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.summary import Summary

LIMITS = {
    "power-brake": "a power brake on the GPUs",
    "thermal-throttle": "the GPUs' cooling",
    "stuck-clock": "a low GPU clock",
    "power-capped": "the GPUs' power limit",
    "connection-limit": "a connection limit on the way to the engine",
    "frontend-bound": "the API server's CPU",
    "replica-imbalance": "uneven replicas",
    "kv-pressure": "the size of the KV cache",
    "underfed": "too few requests running at once",
}


def diagnose_run(run: Run, summary: Summary, facts: RigFacts, settings: Settings) -> list[Finding]:
    return diagnose([run_evidence(run, summary, facts, settings)])[0]


def findings_after_study(
    of_recipe: Sequence[Finding], of_baseline: Sequence[Finding] | None, tried: Collection[str]
) -> list[Finding]:
    """The recipe's findings, then those that only the baseline had. `of_baseline` is None if it is the recipe."""
    tried = {PACE.knob("tpot") if is_pace(knob) else knob for knob in tried}
    standing = [finding.after_study(tried) for finding in of_recipe]
    if of_baseline is None:
        return standing
    covered = {finding.code for finding in standing}
    if "paced" in covered:  # The recipe has taken that advice, and says so.
        covered.add("could-pace")
    resolved = [finding.as_resolved() for finding in of_baseline if finding.code not in covered]
    return [
        *(replace(finding, evidence=f"With the recipe: {finding.evidence}") for finding in standing),
        *(replace(finding, evidence=f"Under the baseline: {finding.evidence}") for finding in resolved),
    ]


def what_limited(
    gpus: Sequence[GpuHistory],
    engines: Sequence[EngineHistory],
    in_flight: float | None = None,
    flags: Mapping[str, Any] | None = None,
) -> tuple[str, list[Finding]]:
    """A sentence on what limited a job, and the findings behind it. `in_flight` is the client's mean."""
    launch = Launch(flags=None if flags is None else dict(flags), started=True)
    evidence = Evidence(
        gpus=list(gpus), engines=list(engines), launch=launch, in_flight=in_flight, chosen={}, same_time=True
    )
    findings, engine = diagnose([evidence])[0], evidence.engine
    utilization = evidence.working_utilization_pct
    if cause := next((LIMITS[finding.code] for finding in findings if finding.code in LIMITS), None):
        return f"The job was limited by {cause}.", findings
    if engine and engine.is_queueing:
        return f"The job was limited by the engine, which had {engine.load_text()}.", findings
    if utilization:
        return f"The job was limited by the GPUs, which were {utilization:.0f}% busy.", findings
    if engine and engine.busy:
        return f"No limit stood out: the engine had {engine.load_text()}.", findings
    return "What limited the job can't be told: neither the GPUs nor the engine's metrics showed it.", findings
