"""Something outside the card pulls its emergency brake."""

from collections.abc import Iterator

from perwatt.analysis.card_state import listed
from perwatt.captures.evidence import Evidence
from perwatt.records.finding import Finding, Outcome, RuledOut


def power_brake(evidence: Evidence) -> Iterator[Outcome]:
    cards = evidence.cards
    named = [card for card in cards if card.held_by("power_brake")]
    # A hardware slowdown is heat or the brake, and old drivers don't say which.
    unnamed = [c for c in cards if c.held_by("hw_slowdown") and not c.held_by("hw_thermal", "power_brake")]
    if braked := named or unnamed:
        event, name = ("power_brake", "HW Power Brake Slowdown") if named else ("hw_slowdown", "HW Slowdown")
        yield Finding(
            code="power-brake",
            severity="problem",
            confidence="certain" if named else "possible",
            evidence=f"{name} is active on {len(braked)} of {len(cards)} cards. "
            + listed([f"{card.label} was braked {card.how_long(event)}{card.clock_text()}." for card in braked]),
            advice="The power supply or the board asserts this, so no setting lifts it. Look for a failed supply, "
            "a loose power cable or a chassis power policy: `sudo ipmitool sel elist`.",
        )
    elif any(card.share("power_brake") is not None for card in cards):
        yield RuledOut(code="power-brake", evidence="No card reports a power brake.")
