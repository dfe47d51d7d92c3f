"""Heat holds the clock down."""

from collections.abc import Iterator

from perwatt.analysis.card_state import CardState, listed
from perwatt.analysis.series import column, mean
from perwatt.captures.evidence import Evidence
from perwatt.doctor.commands import THROTTLES
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

THERMAL = ("sw_thermal", "hw_thermal")
HOT_C = 85
COOL_C = 80
CLOCK_FALL = 0.02


def thermal_throttle(evidence: Evidence) -> Iterator[Outcome]:
    cards = evidence.cards
    unreported = [card for card in cards if card.share(*THERMAL) is None and card.working]
    named = [
        f"{card.label} was in thermal slowdown {card.how_long(*THERMAL)}{card.clock_text()}"
        + (f", and reached {_peak_c(card):.0f} °C." if _peak_c(card) else ".")
        for card in cards
        if card.held_by(*THERMAL)
    ]
    if sentences := named or [sentence for card in unreported if (sentence := _slowed_when_hot(card))]:
        yield Finding(
            code="thermal-throttle",
            severity="problem",
            confidence="certain" if named else "likely",
            evidence=listed(sentences),
            advice="Cooling is the limit, so a higher power cap adds heat and no speed. Check fans, dust, spacing and "
            "inlet temperature, then watch it under load: `nvidia-smi -q -d TEMPERATURE,PERFORMANCE -l 10`.",
        )
    elif warm := [card for card in unreported if _peak_c(card) > COOL_C]:
        missing = f"{warm[0].label} reached {_peak_c(warm[0]):.0f} °C, and these readings hold no clock events."
        yield Undecided(code="thermal-throttle", missing=missing, command=THROTTLES)
    elif peak := max((_peak_c(card) for card in cards if card.working), default=0):
        yield RuledOut(code="thermal-throttle", evidence=f"No sign of thermal slowdown, at up to {peak:.0f} °C.")


def _peak_c(card: CardState) -> float:
    return max(card.column("temperature_c"), default=0)


def _slowed_when_hot(card: CardState) -> str | None:
    if _peak_c(card) < HOT_C:
        return None
    loaded = card.busy or card.working
    hot = mean(column((s for s in loaded if (s.temperature_c or 0) >= HOT_C), "sm_clock_mhz"))
    cooler = mean(column((s for s in loaded if (s.temperature_c or HOT_C) < HOT_C), "sm_clock_mhz"))
    if hot is None:
        return None
    if cooler and hot < cooler * (1 - CLOCK_FALL):
        return f"{card.label} fell from {cooler:,.0f} to {hot:,.0f} MHz as it heated to {_peak_c(card):.0f} °C."
    if not cooler and hot < (card.card.max_sm_clock_mhz or 1500) / 2:
        return f"{card.label} held only {hot:,.0f} MHz at up to {_peak_c(card):.0f} °C."
    return None


def too_hot(card: CardState) -> bool:
    return card.held_by(*THERMAL) if card.share(*THERMAL) is not None else bool(_slowed_when_hot(card))
