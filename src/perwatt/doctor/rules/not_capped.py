"""Low power is not the power limit's doing."""

import math
from collections.abc import Iterator

from perwatt.analysis.card_state import BUSY_PCT, GB10_HEALTHY_MHZ, CardState, listed
from perwatt.analysis.series import growth
from perwatt.captures.evidence import Evidence
from perwatt.doctor.commands import THROTTLES
from perwatt.doctor.rules.power_capped import is_capped
from perwatt.doctor.rules.stuck_clock import is_slow
from perwatt.doctor.rules.thermal_throttle import too_hot
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.units import format_seconds

WELL_BELOW, PUZZLING = 0.9, 0.5  # shares of the limit


def not_capped(evidence: Evidence) -> Iterator[Outcome]:
    # An idle card proves nothing, but its large counter is worth explaining.
    cards = [card for card in evidence.cards if card.working or any(card.counter("sw_power_cap")[0])]
    if not cards or any(map(is_capped, cards)):
        return
    reasons = {card.label: reason for card in cards if (reason := _reason(card))}
    if unknown := [card for card in cards if card.label not in reasons and card.working]:
        grown = growth(unknown[0].counter("sw_power_cap")[0])
        missing = (
            f"{unknown[0].label}: the power cap counter grew by {format_seconds(grown)}, in readings without a time."
            if grown
            else f"{unknown[0].label}: the readings don't say whether its power limit holds it back."
        )
        yield Undecided(code="power-capped", missing=missing, command=THROTTLES)
    if not reasons:
        return
    text = listed([f"{label} is not capped: {reason}." for label, reason in reasons.items()])
    # After a run, it is worth a finding only where the power is low enough to puzzle.
    expected = evidence.own_load and not _puzzling(evidence, cards)
    if expected or any(is_slow(c) or too_hot(c) or c.held_by("power_brake", "hw_slowdown") for c in cards):
        yield RuledOut(code="power-capped", evidence=text)
        return
    spark = " A DGX Spark that decodes at 35 to 50 W and about 2,500 MHz is healthy."
    yield Finding(
        code="not-capped",
        severity="note",
        confidence="certain" if all(card.share("sw_power_cap") is not None for card in cards) else "likely",
        evidence=text + (spark if any(card.is_gb10 and card.busy for card in cards) else ""),
        advice="A higher limit would change nothing. High utilisation means that a kernel was running, not that the "
        "card was full, and decoding draws little because it waits for memory. A lower clock may save energy at the "
        "same speed: `perwatt tune --gpu-control`.",
    )


def _puzzling(evidence: Evidence, cards: list[CardState]) -> bool:
    chosen = any(knob.startswith("gpu.") for knob in evidence.chosen or {})
    low = all((card.working_power_w or 0) < PUZZLING * (card.card.power_limit_w or math.inf) for card in cards)
    return low and not chosen and (evidence.working_utilization_pct or 0) >= BUSY_PCT


def _reason(card: CardState) -> str | None:
    power, limit, clock = card.working_power_w, card.card.power_limit_w, card.working_clock_mhz
    drawn = f"it draws {power:.0f}{f' of {limit:.0f}' if limit else ''} W{card.clock_text()}" if power else ""
    if card.share("sw_power_cap") is None:
        if power and limit and power < WELL_BELOW * limit:
            return drawn
        if (card.is_gb10 or card.seems_gb10) and clock and clock >= GB10_HEALTHY_MHZ:
            return drawn or f"it runs at {clock:,.0f} MHz"
        return None
    counter, span = card.counter("sw_power_cap")
    if card.held_by("sw_power_cap") or (growth(counter) and not span):
        return None
    state = "SW Power Cap is not active"
    if share := card.share("sw_power_cap"):
        state = f"SW Power Cap was active for only {share:.1%} of the time"
    elif any(counter):
        moved = f"did not move{f' in {format_seconds(span)}' if span else ''}"
        state += f", and its counter ({counter[-1] * 1e6:,.0f} µs since the driver was loaded) "
        state += moved if len(counter) > 1 else "means something only if a second reading shows growth"
    return f"{state}; {drawn}" if drawn else state
