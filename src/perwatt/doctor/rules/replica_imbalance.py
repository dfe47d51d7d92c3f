"""Some replicas have far more requests than others."""

from collections.abc import Iterator
from statistics import fmean

from perwatt.analysis.engine_state import EngineState, in_flight
from perwatt.captures.evidence import Evidence
from perwatt.doctor.commands import WATCH
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

RATIO = 2
FEWEST_APART = 4  # a few requests can't be spread evenly
UTILIZATION_APART_PCT = 40
ADVICE = (
    "Balance by requests in flight, not by connection: a client that keeps its connections open stays on one replica. "
    "`perwatt route --backend URL --backend URL --port 8080` does that for separate servers."
)


def replica_imbalance(evidence: Evidence) -> Iterator[Outcome]:
    replicas = {replica.name: EngineState(replica.samples) for replica in evidence.engines if replica.samples}
    if len(replicas) < 2:
        yield from _from_cards(evidence)
        return
    loads = {name: fmean(map(in_flight, replica.samples)) for name, replica in replicas.items()}
    light, heavy = min(loads, key=loads.__getitem__), max(loads, key=loads.__getitem__)
    if not loads[heavy]:
        return
    text = f"Replica {heavy} held {loads[heavy]:,.1f} requests on average, and replica {light} {loads[light]:,.1f}."
    if loads[heavy] < RATIO * loads[light] or loads[heavy] - loads[light] < FEWEST_APART:
        yield RuledOut(code="replica-imbalance", evidence=text)
        return
    queues = replicas[heavy].queued_share >= 0.5 > replicas[light].queued_share
    # Routing by length or by prefix is uneven by design.
    by_design = "router.policy" in (evidence.chosen or {})
    serious = queues or (not evidence.own_load and loads[heavy] - loads[light] >= 4 * FEWEST_APART)
    yield Finding(
        code="replica-imbalance",
        severity="problem" if serious and not by_design else "note",
        confidence="likely" if len(replicas[heavy].samples) > 2 else "possible",
        evidence=text + (" Requests queued at the first while the second had room." if queues else ""),
        advice=ADVICE,
    )


def _from_cards(evidence: Evidence) -> Iterator[Outcome]:
    ranks = evidence.launch.data_parallel
    loads = {card.label: fmean(card.utilization) for card in evidence.cards if len(card.utilization) > 2}
    if ranks < 2 or evidence.own_load:
        return
    if len(loads) == ranks * (evidence.launch.tensor_parallel or 1):
        light, heavy = min(loads, key=loads.__getitem__), max(loads, key=loads.__getitem__)
        if loads[heavy] - loads[light] >= UTILIZATION_APART_PCT:
            text = f"{heavy} was {loads[heavy]:.0f}% busy, and {light} {loads[light]:.0f}%."
            yield Finding(
                code="replica-imbalance", severity="problem", confidence="possible", evidence=text, advice=ADVICE
            )
            return
    missing = f"The requests in each of the {ranks:.0f} replicas were not seen."
    yield Undecided(code="replica-imbalance", missing=missing, command=WATCH)
