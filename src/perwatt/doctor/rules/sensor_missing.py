"""A reading is unknown, which is not the same as zero."""

from collections import defaultdict
from collections.abc import Iterator

from perwatt.analysis.card_state import CardState
from perwatt.captures.evidence import Evidence
from perwatt.records.finding import Finding, Outcome


def sensor_missing(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.own_load:  # a run's own checks say which of its figures are missing
        return
    lacking = defaultdict(list)
    for card in evidence.cards:
        for sentence in _missing(card):
            lacking[sentence].append(card.label)
    if lacking:
        yield Finding(
            code="sensor-missing",
            severity="note",
            evidence=" ".join(
                f"{labels[0] if len(labels) == 1 else f'{len(labels)} cards'}: {sentence}"
                for sentence, labels in lacking.items()
            ),
            advice="These figures are unknown, not zero. `nvidia-smi -q` shows all that a card can report.",
        )


def _missing(card: CardState) -> Iterator[str]:
    if not card.column("power_w"):
        yield "the readings hold no power."
    if not card.utilization:
        yield "the readings hold no utilisation (a card in MIG mode reports none)."
    if card.is_gb10:
        yield "this chip reports no memory figures: N/A, and a `mem` of 0, mean unsupported."
    elif not card.memory_utilization and card.column("memory_utilization_pct", card.busy):
        yield "`mem` reads 0 under load, which is how a GB10 shows that it has no such sensor."
