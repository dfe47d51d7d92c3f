"""The two `gpu.*` knobs, and the values that a card takes for them."""

from collections.abc import Sequence
from typing import Any

from perwatt.knobs.families import CLOCK, POWER_LIMIT
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.gpu import Card
from perwatt.records.settings import DEFAULT, format_value

UNITS = {POWER_LIMIT: "W", CLOCK: "MHz"}
LOWEST_CLOCK_MHZ = 100  # for a card that lists no clocks, as a GB10: below this, the user meant GHz


def range_of(knob: str, card: Card) -> tuple[float, float] | None:
    """None where the card has no such control."""
    if knob == CLOCK:
        return (card.min_sm_clock_mhz or LOWEST_CLOCK_MHZ, card.max_sm_clock_mhz) if card.max_sm_clock_mhz else None
    if card.power_limit_w and card.min_power_limit_w and card.max_power_limit_w:
        return card.min_power_limit_w, card.max_power_limit_w
    return None


def supported(cards: Sequence[Card]) -> tuple[str, ...]:
    return tuple(knob for knob in UNITS if cards and all(range_of(knob, card) for card in cards))


def check_value(knob: str, value: Any, cards: Sequence[Card]) -> None:
    """Raise InputError unless every one of the cards takes the value."""
    if knob not in UNITS:
        raise InputError(f'There is no knob "{knob}". {did_you_mean(knob, UNITS)}')
    if value == DEFAULT:
        return
    unit, where = UNITS[knob], f"{knob}={format_value(value)}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{where}: give a plain number of {unit}, such as {120 if knob == POWER_LIMIT else 1200}.")
    for card in cards:
        if (limits := range_of(knob, card)) is None:
            others = "".join(f" Try {other}." for other in supported([card]))
            raise InputError(f"{where}: {card.label} does not support this knob.{others}")
        if not limits[0] <= value <= limits[1]:
            raise InputError(f"{where}: {card.label} takes {limits[0]:g} to {limits[1]:g} {unit}.")
    if knob == CLOCK and value != int(value):
        raise InputError(f"{where}: give a whole number of {unit}.")
