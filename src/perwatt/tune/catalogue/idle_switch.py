"""The idle switch: a variable that lets a GPU drop its clocks while it has no work, with no root."""

import math
from collections.abc import Iterator

from perwatt.knobs.families import IDLE_SWITCH
from perwatt.records.day import Day
from perwatt.records.load import Load
from perwatt.records.metric import ENERGY
from perwatt.records.note import Note
from perwatt.records.plan import LeftOut, Lever
from perwatt.records.settings import Settings
from perwatt.tune.catalogue.situation import Advice, Situation, lever_advice

BUSY_AFTER_ARRIVAL_S = 4.0  # a usual reply, and the two seconds until the clocks drop
WORTHWHILE_REST = 0.15  # of the time
COST = "The first request after 2 s of rest waits about 0.15 s longer on an H100, and 0.2 s on an A100."


def resting_share(load: Load, day: Day | None) -> float:
    """About what share of the time a GPU would spend with its clocks down, if arrivals are random."""
    if day:
        return sum(level.share_of_time * math.exp(-level.rate_per_s * BUSY_AFTER_ARRIVAL_S) for level in day.levels)
    rates = [each.rate if isinstance(each.rate, int | float) else math.inf for each in load.classes.values()]
    return math.exp(-sum(rates) * BUSY_AFTER_ARRIVAL_S)


def tips(situation: Situation) -> Iterator[Advice]:
    if situation.goal != ENERGY or not situation.facts.on_gpu:
        return
    if situation.resting_share < WORTHWHILE_REST:
        yield LeftOut(IDLE_SWITCH, "It saves energy only while the GPU rests for seconds, and this one seldom does.")
        return
    premise = f"A GPU that holds a model keeps its top clock at rest, unless this is set (driver 580.105). {COST}"
    yield from lever_advice(Lever([{IDLE_SWITCH: 1}]), premise, round(50 + 45 * situation.resting_share))


def has_idle_switch(settings: Settings) -> bool:
    return str(settings.get(IDLE_SWITCH)) == "1"


def idle_switch_notes(recipe: Settings) -> list[Note]:
    """A p95 hides a cost that only the first request after each rest pays."""
    if not has_idle_switch(recipe):
        return []
    return [Note("idle-switch", "warning", f"The recipe lets the GPU drop its clocks at rest. {COST}")]
