"""The KV cache is too small for the requests in flight."""

import math
from collections.abc import Iterator

from perwatt.analysis.engine_state import EngineState
from perwatt.analysis.series import column
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.engine import EngineSample
from perwatt.records.finding import Finding, Outcome, RuledOut

# A long prompt is refused well before the cache is wholly full.
FULL = 0.85
MANY_PREEMPTED, MANY_WHEN_SATURATED = 0.05, 0.25  # of the requests
EVER, SOMETIMES, OFTEN = 0.01, 0.1, 0.2  # of the busy readings, in which requests waited for room
RESERVED = "GPU memory that looks full says nothing: the engine reserves it at start."


def kv_pressure(evidence: Evidence) -> Iterator[Outcome]:
    replicas = [EngineState(replica.samples) for replica in evidence.engines]
    engine = evidence.engine
    usage = [value for replica in replicas for value in column(replica.samples, "kv_usage")]
    if engine is None or not (usage or engine.grown("preemptions")):
        return
    blocked = max(map(_blocked_share, replicas))
    preempted, finished = engine.grown("preemptions"), engine.grown("finished")
    so_far = max(column(engine.samples, "preemptions"), default=0)
    if not preempted and blocked < SOMETIMES and not (preempted is None and so_far):
        if engine.busy and not any(s.waiting and cache_is_full(s) for replica in replicas for s in replica.busy):
            text = f"The KV cache was at most {max(usage):.0%} full, and held no request back. {RESERVED}"
            yield RuledOut(code="kv-pressure", evidence=text)
        return
    # A load that saturates the server on purpose fills the cache, and loses little until much work is thrown away.
    many = MANY_WHEN_SATURATED if evidence.own_load else MANY_PREEMPTED
    thrashing = (preempted or 0) > max(2, many * (finished or 0))
    serious = thrashing or (not evidence.own_load and blocked >= (EVER if preempted else OFTEN))
    facts = [f"The KV cache reached {max(usage):.0%}"] if usage else []
    if blocked:
        facts.append(f"requests waited for room in {blocked:.0%} of the busy readings ({engine.load_text()})")
    if preempted:
        facts.append(
            f"{preempted:,.0f} preemptions threw work away" + (f", in {finished:,.0f} requests" if finished else "")
        )
    elif so_far:
        facts.append(f"there have been {so_far:,.0f} preemptions since the engine started")
    yield Finding(
        code="kv-pressure",
        severity="problem" if serious else "note",
        confidence="certain" if preempted else "likely" if blocked else "possible",
        evidence="; ".join(facts).replace("there have", "There have", not usage) + ".",
        advice="Admit fewer requests at once, or make room with a larger memory share, an 8-bit cache or more GPUs. "
        "Swapping to the CPU does not help.",
    ).suggesting(
        "On vLLM, `perwatt tune --knob engine.max-num-seqs=16,64 --knob engine.kv-cache-dtype=fp8 -- COMMAND` tries "
        "both and checks the text.",
        "engine.max-num-seqs",
        "engine.kv-cache-dtype",
    )


def cache_is_full(sample: EngineSample) -> bool:
    """It has no room for one more request like those that run."""
    usage = sample.kv_usage or 0
    return usage >= FULL or usage + usage / (sample.running or math.inf) > 1


def _blocked_share(replica: EngineState) -> float:
    blocked = [sample for sample in replica.busy if sample.waiting and (sample.kv_usage or 0) >= FULL]
    return len(blocked) / len(replica.busy) if replica.busy else 0


RULES = [Rule(kv_pressure, ("kv-pressure",), "server")]
