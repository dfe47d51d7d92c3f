"""The idle switch saves in a day's empty hours, which the search never plays. So it joins a recipe before the proof."""

from typing import Any

from perwatt.knobs.families import CLOCK, IDLE_SWITCH
from perwatt.records.settings import Settings
from perwatt.tune.catalogue.idle_switch import WORTHWHILE_REST, resting_share
from perwatt.tune.history import History
from perwatt.tune.model.faults import Faults
from perwatt.tune.proof.confirm import judgements, pairs_of

CLEAR_FALL = 0.05  # of the power at the quietest level


def with_idle_switch(history: History, recipe: Settings) -> dict[str, Any] | None:
    """The recipe with the switch, if the plan has that knob, the day has rest, and no test has ruled it out."""
    day, switched = history.day, {**recipe, IDLE_SWITCH: 1}
    is_planned = any(each.knob == IDLE_SWITCH and 1 in each.values for each in history.plan.knobs)
    if not (day and is_planned) or recipe.keys() & {IDLE_SWITCH, CLOCK}:  # A clock that is locked does not drop.
        return None
    if resting_share(history.load, day) < WORTHWHILE_REST or judgements(history, switched):
        return None
    broke = any(run.cut or history.breaches(run.summary, history.baseline) for run in history.runs_of(switched))
    return None if broke or Faults(history).banned(switched) else switched


def saved_at_rest(history: History, recipe: Settings) -> bool:
    """Whether each pair of the proof shows less power at the quietest level. An older driver ignores the switch."""
    if not history.day or not (pairs := pairs_of(history, recipe)):
        return False
    quietest = history.day.levels[0].name
    energies = ([run.levels[quietest].summary.energy for run in pair] for pair in pairs)
    return all(old and new and new.mean_power_w < (1 - CLEAR_FALL) * old.mean_power_w for old, new in energies)
