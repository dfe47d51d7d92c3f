"""Pacing: fewer and fuller decode steps on a server that has time to spare."""

from collections.abc import Iterator

from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.values import pace_value
from perwatt.records.metric import ENERGY
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip

READING_PACE_S = 0.025  # 40 tokens a second: faster than anyone reads, and most of what pacing can save
PAYOFF = 100  # It needs neither root nor a restart.


def tips(situation: Situation) -> Iterator[Advice]:
    if situation.goal != ENERGY or situation.facts.engine != "vllm":
        return
    if any(request_class.closed for request_class in situation.classes):
        yield LeftOut(PACE_TPOT, "In a closed loop, pacing only slows the work. It needs a rate or a trace.")
        return
    premise = "The GPU rests between fuller steps, and replies take longer. The baseline's run sets the paces to try."
    yield Tip(PACE_TPOT, [pace_value(READING_PACE_S)], premise, PAYOFF)
    yield Combination({PACE_TPOT: pace_value(READING_PACE_S)}, PAYOFF)
