"""Pacing: fewer and fuller decode steps on a server that has time to spare."""

from collections.abc import Iterator

from perwatt.engines.known import ENGINES
from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.values import AUTO
from perwatt.records.metric import ENERGY
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import Advice, Situation, Tip

READING_PACE_S = 0.025  # 40 tokens a second: faster than anyone reads, and most of what pacing can save
PAYOFF = 100  # It needs neither root nor a restart.
PREMISE = "The GPU rests between fuller steps. The pace is fitted to each setting, to land just inside the limits."


def tips(situation: Situation) -> Iterator[Advice]:
    if situation.goal != ENERGY or not situation.facts.engine or not ENGINES[situation.facts.engine].pacing:
        return
    if any(request_class.closed for request_class in situation.classes):
        yield LeftOut(PACE_TPOT, "In a closed loop, pacing only slows the work. It needs a rate or a trace.")
        return
    yield Tip(PACE_TPOT, [AUTO], PREMISE, PAYOFF)
