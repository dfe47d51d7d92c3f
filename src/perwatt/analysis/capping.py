"""Is a card capped? The answer is the clock that its power limit costs: the flag flickers even far below the limit."""

from itertools import islice, pairwise
from statistics import fmean, median

from perwatt.analysis.gpu_state import NOTABLE_SHARE, CardState, is_working
from perwatt.analysis.series import FEWEST_READINGS, MOSTLY, column
from perwatt.records.gpu import GpuSample

CAP = "sw_power_cap"
COSTLY = 0.03  # of the clock. An H200 at 80% of its limit loses 2.7% in bursts
NEGLIGIBLE = 0.001  # above this, a cap may still slow the prefills that it falls on
MOST_READINGS = 5000  # more would not move a median or a share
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
    pairs = islice(pairwise(card.samples), 0, None, len(card.samples) // MOST_READINGS + 1)
    free = (now for before, now in pairs if is_working(now) and not _held(card, before, now))
    clocks = column(free, "sm_clock_mhz")
    if len(clocks) >= FEWEST_READINGS:
        return median(clocks)
    past_the_rise = [clock for clock in clocks if clock >= (card.working_clock_mhz or 0)]
    return card.card.locked_clock_mhz or card.card.max_sm_clock_mhz or max(past_the_rise, default=None)


def _held(card: CardState, before: GpuSample, now: GpuSample) -> bool:
    if now.events is None and card.events:
        return True  # another listing has the flag, so this reading can't be cleared
    counted = (before.event_totals_s or {}).get(CAP) != (now.event_totals_s or {}).get(CAP)
    return counted or CAP in (now.events or ()) or _at_limit(card, now.power_w or 0)


def _at_limit(card: CardState, watts: float) -> bool:
    return card.card.power_limit_w is not None and watts >= AT_LIMIT * card.card.power_limit_w


def _share_at_limit(card: CardState) -> float:
    power = card.column("power_w", card.working) if card.card.power_limit_w else []
    power = power[:: len(power) // MOST_READINGS + 1]
    return sum(_at_limit(card, watts) for watts in power) / len(power) if power else 0
