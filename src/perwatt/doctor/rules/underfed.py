"""The engine has room, and too few requests reach it."""

from collections.abc import Iterator

from perwatt.analysis.engine_state import EngineState
from perwatt.analysis.gpu_state import BUSY_PCT
from perwatt.analysis.series import FEWEST_READINGS, NEARLY_ALL, column
from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.connection_limit import plateau
from perwatt.doctor.rules.kv_pressure import FULL, RESERVED
from perwatt.doctor.rules.pacing import seems_paced
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

STEADY = 0.8  # of the readings have work, where the load does not come in bursts
ROOMY_CACHE = 0.3


def underfed(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.is_paced:
        return
    if seems_paced(evidence):
        yield Undecided(code="underfed", missing="Neither the engine's command nor its CPU was seen.", command=WATCH)
        return
    engine, utilization = evidence.engine, evidence.working_utilization_pct
    starved = utilization is not None and utilization < BUSY_PCT
    if engine is None:
        if starved:
            yield _from_gpus(evidence)
    elif not engine.busy:
        return
    elif engine.is_queueing:
        yield _with_a_queue(evidence, engine, starved)
    elif starved or (utilization is None and _has_room(evidence, engine)):
        yield _without_a_queue(evidence, engine, starved)
    elif utilization is not None:
        text = f"While they had work, the GPUs ran a kernel {utilization:.0f}% of the time, so they were not waiting."
        yield RuledOut(code="underfed", evidence=text)


def _is_a_fault(evidence: Evidence) -> bool:
    """llama.cpp samples on the CPU and uses its GPUs in turn, so it leaves them waiting even when all is well."""
    return not evidence.own_load and evidence.launch.engine != "llama.cpp"


def _has_room(evidence: Evidence, engine: EngineState) -> bool:
    kv, slots = engine.busy_mean("kv_usage"), evidence.launch.slots
    if slots and (engine.busy_mean("running") or 0) > slots * engine.replicas / 2:
        return False
    return bool(slots) if kv is None else kv < ROOMY_CACHE


def _gpu_text(evidence: Evidence) -> str:
    values = sorted(value for gpu in evidence.gpu_states for value in gpu.column("utilization_pct", gpu.working))
    low, high = values[len(values) // 20], values[-1 - len(values) // 20]
    swing = f", swinging between {low:.0f} and {high:.0f}%" if high - low >= 10 else ""
    return f"The GPUs were {evidence.working_utilization_pct:.0f}% busy{swing}."


def _from_gpus(evidence: Evidence) -> Outcome:
    if evidence.launch.is_ollama:
        text = f"{_gpu_text(evidence)} Ollama leaves a GPU waiting unless several requests run at once."
        advice = "If requests wait, raise `OLLAMA_NUM_PARALLEL`. `ollama ps` must say 100% GPU."
        return Finding(code="underfed", severity="note", confidence="possible", evidence=text, advice=advice)
    known_server = evidence.launch.engine is not None or evidence.metrics_hidden
    steady = [c for c in evidence.gpu_states if len(c.working) >= max(FEWEST_READINGS, STEADY * len(c.samples))]
    if not (known_server or steady):
        return Undecided(
            code="underfed", missing=f"{_gpu_text(evidence)} The engine's queue was not seen.", command=WATCH
        )
    in_bursts = any(len(gpu.working) < STEADY * len(gpu.samples) for gpu in evidence.gpu_states if gpu.working)
    limits = (
        f" A limit of {slots:,.0f} requests at once helps only if so many arrive."
        if (slots := evidence.launch.slots)
        else ""
    )
    return Finding(
        code="underfed",
        severity="problem" if known_server and not in_bursts and _is_a_fault(evidence) else "note",
        confidence="possible",
        evidence=f"{_gpu_text(evidence)} An engine with enough requests keeps them above 90%.{limits} {RESERVED}",
        advice="The suspects are a client that keeps too little in flight, a connection pool, a saturated API server "
        f"and uneven replicas. With the engine's statistics on, `{WATCH}` tells them apart. For a corpus, "
        "`perwatt feed REQUESTS.jsonl --url URL --out RESULTS.jsonl` keeps every replica full.",
    )


def _with_a_queue(evidence: Evidence, engine: EngineState, starved: bool) -> Outcome:
    running = column(engine.busy, "running")
    slots = max(running, default=0)
    at_limit = slots and running.count(slots) >= len(running) / 2
    if not (starved and at_limit and (engine.busy_mean("kv_usage") or 0) < FULL):
        return RuledOut(code="underfed", evidence=f"Requests were queueing: {engine.load_text()}.")
    each = slots / engine.replicas
    return Finding(
        code="underfed",
        severity="note" if evidence.own_load else "problem",
        confidence="likely",
        evidence=f"{_gpu_text(evidence)} The engine ran at most {slots:,.0f} requests while others queued "
        f"({engine.load_text()}), so its own limit starves it.",
        advice="Let more run at once: give the Mamba state cache more room."
        if "mamba-cache" in evidence.signs
        else f"Let more run at once: `--{evidence.launch.slots_flag} {4 * each:.0f}`.",
    )


def _without_a_queue(evidence: Evidence, engine: EngineState, starved: bool) -> Finding:
    level = plateau(engine) if len(engine.busy) >= FEWEST_READINGS and not evidence.own_load else None
    more = max(32, 4 * round(engine.busy_mean("running") or 1))
    # Light traffic leaves pauses, which pull utilisation down without anything being wrong.
    steady = len(engine.busy) >= NEARLY_ALL * len(engine.samples) and (engine.busy_mean("running") or 0) >= 2
    return Finding(
        code="underfed",
        severity="problem" if starved and steady and _is_a_fault(evidence) else "note",
        confidence="likely",
        evidence=(f"{_gpu_text(evidence)} " if starved else "")
        + f"The engine had room for more: {engine.load_text()}."
        + (f" The count stood at {level:,.0f}, as it does when a client has that many streams." if level else "")
        + (f" {RESERVED}" if starved else ""),
        advice="Larger engine limits change nothing until more requests arrive. If more work is waiting, keep more in "
        f"flight, which costs less energy per token: `perwatt bench --url URL --concurrency {more}` shows how much.",
    )


RULES = [Rule(underfed, ("underfed",), "server")]
