"""Doing nothing costs a real share of the power."""

from collections.abc import Iterator

from perwatt.analysis.card_state import IDLE_PCT, CardState, listed
from perwatt.analysis.series import column, mean
from perwatt.captures.evidence import Evidence
from perwatt.records.finding import Finding, Outcome

HIGH_SHARE_OF_LIMIT = 0.25
HIGH_SHARE_OF_DRAW = 0.6
KWH_A_DAY_PER_W = 0.024


def idle_draw(evidence: Evidence) -> Iterator[Outcome]:
    sentences = [sentence for card in evidence.cards if (sentence := _sentence(card))]
    if sentences:
        yield Finding(
            code="idle-draw",
            severity="note",
            evidence=listed(sentences),
            advice="A loaded engine keeps a card awake, which adds 25 to 65 W however little it serves. Put the "
            "traffic on fewer cards, or stop the engine when it is not needed. "
            "`nvidia-smi --query-compute-apps=pid,name --format=csv` lists what holds the card.",
        )


def _sentence(card: CardState) -> str | None:
    idle = card.idle_power_w or mean(column(card.at_utilization(0, IDLE_PCT), "power_w"))
    if not idle:
        return None
    limit = card.card.default_power_limit_w or card.card.power_limit_w
    text = f"{card.label} draws {idle:.0f} W when idle ({idle * KWH_A_DAY_PER_W:.1f} kWh a day)"
    if card.idle_power_w:
        drawn = mean(card.column("power_w"))
        high = drawn and idle >= HIGH_SHARE_OF_DRAW * drawn
        return f"{text}, against {drawn:.0f} W under this load." if high else None
    return f"{text}, {idle / limit:.0%} of {limit:.0f} W." if limit and idle >= HIGH_SHARE_OF_LIMIT * limit else None
