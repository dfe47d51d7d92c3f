"""Is a card capped? The answer is the clock that its power limit costs: the flag flickers even far below the limit."""

from itertools import pairwise
from statistics import fmean, median

from perwatt.analysis.card_state import NOTABLE_SHARE, CardState
from perwatt.analysis.series import FEWEST_READINGS, MOSTLY, column
from perwatt.records.gpu import GpuSample

CAP = "sw_power_cap"
COSTLY = 0.03  # of the clock. An H200 at 80% of its limit loses 2.7% in bursts
NEGLIGIBLE = 0.001  # above this, a cap may still slow the prefills that it falls on
AT_LIMIT, WELL_BELOW = 0.97, 0.9  # shares of the limit


def is_capped(card: CardState) -> bool | None:
    """None where the readings can't tell."""
    if not card.working:  # some cards report the cap while idle, where it costs nothing
        return False
    if (cost := clock_cost(card)) is not None:
        return cost >= COSTLY
    share, limit, power = card.share(CAP), card.card.power_limit_w, card.column("power_w", card.working)
    has_room = bool(limit and power and max(power) < AT_LIMIT * limit and fmean(power) < WELL_BELOW * limit)
    if share is None:
        return True if _share_at_limit(card) >= MOSTLY else False if has_room else None
    return False if share < NOTABLE_SHARE else None if has_room else True


def costs_nothing(card: CardState) -> bool:
    return is_capped(card) is False and (clock_cost(card) or 0) < NEGLIGIBLE


def clock_cost(card: CardState) -> float | None:
    """The share of its clock that the limit took while the card worked."""
    share, clock = card.share(CAP), card.working_clock_mhz
    if not clock or not (held := _share_at_limit(card) if share is None else share):
        return None
    free_mhz = _free_clock_mhz(card)
    return max(0.0, min(held * len(card.samples) / len(card.working), 1 - clock / free_mhz)) if free_mhz else None


def _free_clock_mhz(card: CardState) -> float | None:
    """What it runs at while the limit lets it be. Many cards never reach their nominal top, so that comes second."""
    working = set(map(id, card.working))
    free = (now for before, now in pairwise(card.samples) if id(now) in working and not _held(card, before, now))
    clocks = column(free, "sm_clock_mhz")
    return (
        median(clocks) if len(clocks) >= FEWEST_READINGS else card.card.locked_clock_mhz or card.card.max_sm_clock_mhz
    )


def _held(card: CardState, before: GpuSample, now: GpuSample) -> bool:
    if now.events is None and card.events:
        return True  # another listing has the flag, so this reading can't be cleared
    counted = (before.event_totals_s or {}).get(CAP) != (now.event_totals_s or {}).get(CAP)
    return counted or CAP in (now.events or ()) or _at_limit(card, now.power_w or 0)


def _at_limit(card: CardState, watts: float) -> bool:
    return card.card.power_limit_w is not None and watts >= AT_LIMIT * card.card.power_limit_w


def _share_at_limit(card: CardState) -> float:
    power = card.column("power_w", card.working)
    return sum(_at_limit(card, watts) for watts in power) / len(power) if power else 0
