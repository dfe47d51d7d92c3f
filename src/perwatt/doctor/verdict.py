"""The answer in one line. It keeps "I checked, and it is fine" apart from "I could not tell"."""

from collections.abc import Sequence

from perwatt.doctor.commands import THROTTLES, WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.records.finding import Finding, RuledOut

TOO_LITTLE = "too-little-evidence"
# Even as notes, these say that something may be wrong.
_DOUBTS = (
    "requests-failed",
    "power-brake",
    "thermal-throttle",
    "stuck-clock",
    "standing-queue",
    "cpu-offload",
    "workers-stalled",
)
_CEILINGS = {"memory-bound": "memory bandwidth", "compute-bound": "compute", "link-bound": "the link between the GPUs"}


def too_little_evidence(machines: Sequence[Evidence], unread_files: int, *, asked_ceilings: bool) -> Finding | None:
    """For a diagnosis that found no problem."""
    errors = sum(machine.error_lines for machine in machines)
    blind = [machine for machine in machines if not (_was_seen(machine) or _is_command(machine) or asked_ceilings)]
    gaps = [_what_lacks(machine, named=len(machines) > 1) for machine in blind]
    if errors:
        gaps.append(f"The log has errors that perwatt can't judge, in {errors:,} of its lines.")
    if unread_files:
        gaps.append(f"{unread_files} of the files could not be read.")
    if not gaps:
        return None
    gather = f"Under load, run `{WATCH}`, or `{THROTTLES}`."
    if any(machine.launch.is_ollama for machine in blind):
        gather = f"Under load, on Ollama's machine, run `{THROTTLES}`. `perwatt bench --url URL` measures its latency."
    advice = gather if blind else "Read those errors first." if errors else "The reason for each is given above."
    return Finding(code=TOO_LITTLE, severity="note", evidence=" ".join(gaps), advice=advice)


def verdict(
    findings: Sequence[Finding], ruled_out: Sequence[RuledOut], machines: Sequence[Evidence], *, open_questions: bool
) -> str:
    problems = list(dict.fromkeys(finding.code for finding in findings if finding.severity == "problem"))
    codes = list(dict.fromkeys(finding.code for finding in findings))
    if len(problems) > 1:
        return f"{len(problems)} problems, causes first: {', '.join(problems)}."
    if problems:
        return f"One problem: {problems[0]}."
    if doubts := [code for code in codes if code in _DOUBTS]:
        return f"No problem is certain, but there are signs of {', '.join(doubts)}."
    if "slow-setting" in codes:
        return "No fault was found, but the engine is started with a setting that slows it."
    if TOO_LITTLE in codes:
        return "Can't tell: no fault was found, but too little could be read to rule one out."
    if any(machine.probed for machine in machines) and {"priority-ignored", "head-of-line"} & set(codes):
        return "No problem under the present traffic. The notes say what the probe's traffic ran into."
    idle = [gpu.is_idle for machine in machines for gpu in machine.gpu_states]
    idle += [machine.engine.is_idle for machine in machines if machine.engine]
    measured = any(machine.benchmark or machine.requests for machine in machines)
    if not idle and not measured:
        return _without_readings(codes, ruled_out, machines)
    if idle and all(idle) and not any(machine.benchmark for machine in machines):
        return "All is well at rest. Nothing was running, and most faults show only under load."
    has_gpus, has_engine = any(machine.gpu_states for machine in machines), any(machine.engine for machine in machines)
    if not (has_gpus and has_engine):
        unseen = "The engine was" if has_gpus else "The GPUs were" if has_engine else "The GPUs and the engine were"
        return f"All is well, as far as this evidence goes. {unseen} not seen."
    return "All is well, as far as this evidence goes." if open_questions else "All is well."


def _without_readings(codes: Sequence[str], ruled_out: Sequence[RuledOut], machines: Sequence[Evidence]) -> str:
    if ceiling := next((_CEILINGS[code] for code in codes if code in _CEILINGS), None):
        return f"At this token rate, {ceiling} is the nearest limit. That is arithmetic: no reading was given."
    if any(each.code == "memory-bound" for each in ruled_out):
        return "At this token rate, neither memory bandwidth, compute nor the link is near its limit."
    if any(map(_is_command, machines)):
        return "All is well with the command. Nothing else can be told without a GPU's or an engine's readings."
    return "Nothing can be told: neither a GPU nor an engine's metrics could be read."


def _was_seen(machine: Evidence) -> bool:
    """A GPU's load beside its power or clock, an engine's queue, or the timing of requests."""
    gpu = any(c.utilization and (c.column("power_w") or c.column("sm_clock_mhz")) for c in machine.gpu_states)
    queue = any(s.running is not None and s.waiting is not None for e in machine.engines for s in e.samples[-1:])
    return gpu or queue or bool(machine.benchmark or machine.requests)


def _is_command(machine: Evidence) -> bool:
    """A command was all that was asked about. The flags in a log are not that: the question there is how it ran."""
    launch = machine.launch
    given = launch.flags is not None or bool(machine.other_launches)
    return given and not (launch.started or machine.gpu_states or machine.engines or machine.responses)


def _what_lacks(machine: Evidence, *, named: bool) -> str:
    figures = {"power": "power_w", "clock": "sm_clock_mhz", "utilisation": "utilization_pct"}
    lacking = [name for name, field in figures.items() if not any(gpu.column(field) for gpu in machine.gpu_states)]
    of_gpu = f"no GPU's {' or '.join(lacking)}" if lacking else "no GPU's utilisation beside its power or clock"
    where = f" of {machine.machine}" if named and machine.machine else ""
    return f"The readings{where} hold {of_gpu}, and no engine's queue."
