"""A model that fits one card is split over many, which then wait for each other."""

import re
from collections.abc import Iterator

from perwatt.captures.evidence import Evidence
from perwatt.doctor.usage import card_of, model_of
from perwatt.records.finding import Finding, Outcome

WAITING_PCT = 65
FITS = 0.6  # of a card's memory, so that the KV cache has room too


def needless_split(evidence: Evidence) -> Iterator[Outcome]:
    width, utilization = evidence.launch.tensor_parallel or 1, evidence.working_utilization_pct
    if width < 2 or utilization is None or utilization >= WAITING_PCT:
        return
    profile, weights = card_of(evidence), _weight_bytes(evidence)
    memory = evidence.cards[0].card.memory_bytes or (profile.memory_bytes if profile else None)
    if weights and memory and weights <= FITS * memory:
        yield Finding(
            code="link-bound",
            severity="problem" if width > 2 and not evidence.own_load else "note",
            confidence="possible",
            evidence=f"The model's {weights / 2**30:.1f} GiB of weights fit one {memory / 2**30:.0f} GiB card, yet "
            f"are split over {width:.0f}, which were {utilization:.0f}% busy. They must meet twice in every layer.",
            advice=f"Run a replica on each card instead: `--tensor-parallel-size 1 --data-parallel-size {width:.0f}`.",
        )


def _weight_bytes(evidence: Evidence) -> float | None:
    if model := model_of(evidence):
        return model.weight_bytes
    size = re.search(r"[-_/](\d{1,4}(?:\.\d+)?)b(?![a-z0-9])", evidence.launch.model or "", re.I)
    return 2e9 * float(size[1]) if size else None
