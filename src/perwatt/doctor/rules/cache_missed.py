"""Replicas compute again what another of them has in its prefix cache."""

from collections.abc import Iterator
from typing import Literal

from perwatt.analysis.cache import looked_up
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome, RuledOut

MISSED, BADLY_MISSED = 0.1, 0.25  # of all prompt tokens, that a cache could have held and did not
# From counters alone, nothing shows what the prompts share. Long ones are seldom all new.
LOW_SHARE, LONG_PROMPT_TOKENS, FEWEST_REQUESTS = 0.3, 1000, 50
ADVICE = (
    "Keep each conversation on one replica: `perwatt route --policy affinity --backend URL --backend URL`, or in a "
    "study `--knob router.policy=affinity`. Data-parallel ranks must first become servers of their own."
)


def cache_missed(evidence: Evidence) -> Iterator[Outcome]:
    replicas = [replica.samples for replica in evidence.engines if replica.samples]
    if len(replicas) < 2 or (evidence.chosen or {}).get("router.policy") in ("affinity", "gather"):
        return
    text = f"The caches of {len(replicas)} replicas held {{:.0%}} of the prompt tokens"
    if evidence.cache_use:
        share, repeated = evidence.cache_use
        text = f"{text.format(share)}, and {repeated:.0%} repeated the start of an earlier prompt."
        if repeated - share >= MISSED:
            severity: Literal["problem", "note"] = "problem" if repeated - share >= BADLY_MISSED else "note"
            yield Finding(code="cache-missed", severity=severity, confidence="likely", evidence=text, advice=ADVICE)
        elif repeated >= MISSED:
            yield RuledOut(code="cache-missed", evidence=text)
    elif not evidence.own_load and all(samples[-1].cache_hits is not None for samples in replicas):
        # Since the engines started: a short watch sees too few conversations come back.
        last = [samples[-1] for samples in replicas]
        hits, queries = sum(s.cache_hits or 0 for s in last), sum(map(looked_up, last))
        finished = sum(s.finished or 0 for s in last)
        if finished >= FEWEST_REQUESTS and queries >= LONG_PROMPT_TOKENS * finished and hits < LOW_SHARE * queries:
            text = (
                f"{text.format(hits / queries)}. If these long prompts are conversations, their turns change replica."
            )
            yield Finding(code="cache-missed", severity="note", confidence="possible", evidence=text, advice=ADVICE)


RULES = [Rule(cache_missed, ("cache-missed",))]
