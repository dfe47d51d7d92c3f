"""The power limit holds the clock down."""

from collections.abc import Iterator

from perwatt.analysis.card_state import CardState, listed
from perwatt.captures.evidence import Evidence
from perwatt.records.finding import Finding, Outcome

AT_LIMIT = 0.97
# In published sweeps, speed falls about as fast as power below this share of the default limit.
KNEE = 0.65


def is_capped(card: CardState) -> bool:
    if not card.working:  # some cards report the cap while idle, where it costs nothing
        return False
    if card.share("sw_power_cap") is not None:
        return card.held_by("sw_power_cap")
    return _share_at_limit(card) >= 0.5


def power_capped(evidence: Evidence) -> Iterator[Outcome]:
    capped = [card for card in evidence.cards if is_capped(card)]
    if not capped:
        return
    card = min(capped, key=_share_of_default)
    limit, default = card.card.power_limit_w, card.card.default_power_limit_w
    if limit and default and limit < default:
        knee = " This far down, a cap often costs speed and saves no energy per token."
        advice = (
            f"The cap is a setting, not a fault.{knee if _share_of_default(card) < KNEE else ''} If speed matters more "
            f"than energy, `sudo nvidia-smi -i {card.card.index or 0} -pl {default:.0f}` puts the default back, and "
            "`perwatt tune --gpu-control` measures the trade."
        )
    elif all(0 < (each.share("sw_power_cap") or 0) < 0.5 for each in capped):
        advice = "The limit binds part of the time, as in prefill. `perwatt tune --gpu-control` measures the cost."
    else:
        advice = (
            "The card is doing all that its power limit allows. "
            "`perwatt tune --gpu-control` shows what a lower limit or clock would save per token."
        )
    yield Finding(
        code="power-capped",
        # Under a load that was sent to measure the card, reaching its limit is the expected result.
        severity="note" if evidence.own_load or not any(map(_costs_speed, capped)) else "problem",
        confidence="likely" if card.share("sw_power_cap") is None else "certain",
        evidence=listed([_sentence(card) for card in capped]),
        advice=advice,
    )


def _costs_speed(card: CardState) -> bool:
    clock, top = card.working_clock_mhz, card.card.max_sm_clock_mhz
    return not (clock and top and clock >= 0.95 * top)


def _share_at_limit(card: CardState) -> float:
    limit = card.card.power_limit_w
    power = card.column("power_w", card.working) if limit else []
    return sum(watts >= AT_LIMIT * limit for watts in power) / len(power) if limit and power else 0


def _share_of_default(card: CardState) -> float:
    limit, default = card.card.power_limit_w, card.card.default_power_limit_w
    return limit / default if limit and default else 1


def _sentence(card: CardState) -> str:
    limit, power = card.card.power_limit_w, card.working_power_w
    return (
        f"{card.label} sat at its "
        + (f"{limit:.0f} W limit" if limit else "power limit")
        + (f" (the default is {card.card.default_power_limit_w:.0f} W)" if _share_of_default(card) < 1 else "")
        + (f" {card.how_long('sw_power_cap')}" if card.share("sw_power_cap") else "")
        + (f", drawing {power:.0f} W{' on average' if len(card.samples) > 1 else ''}" if power else "")
        + f"{card.clock_text()}."
    )
