"""Measure a setting again, where noise may have put the wrong one ahead."""

from typing import Any

import numpy as np

from perwatt.tune.model.gp import chance_above
from perwatt.tune.model.surrogate import FAIR_CHANCE
from perwatt.tune.search.state import Choice, SearchState

MAX_REPEATS = 3  # What this many runs leave open is for the proof to settle.
CLEAR_LEAD = 0.95  # A leader with this chance of winning needs no repeat.
FINAL_TRIALS = 3  # The time of the search's last few trials goes to repeats, if the lead is in doubt.


def repeat_when_time_is_short(state: SearchState) -> Choice:
    ending = state.spare_s < FINAL_TRIALS * state.budget.trial_s and len(state.history.runs) > 3 * FINAL_TRIALS
    return repeat_contender(state) if ending else None


def repeat_contender(state: SearchState) -> Choice:
    """The leader, a close rival or the baseline, whichever has had the fewest runs."""
    history, budget, surrogate = state.history, state.budget, state.surrogate
    if not surrogate.candidates:
        return None
    leader, inflation = surrogate.leader(), surrogate.noise_inflation
    points = history.space.points(surrogate.candidates)
    overtakes = surrogate.feasibility(points, inflation)
    if leader or not surrogate.baseline_breaks_slo:
        mean, sd = surrogate.gain(points, over=leader)
        overtakes *= chance_above(mean, sd * inflation, surrogate.min_gain)
    contenders: list[dict[str, Any]] = [
        surrogate.candidates[index] for index in np.argsort(-overtakes)[:2] if overtakes[index] >= FAIR_CHANCE
    ]
    if leader:
        point = history.space.points([leader])
        mean, sd = surrogate.gain(point)
        gains = 1.0 if surrogate.baseline_breaks_slo else chance_above(mean, sd * inflation)[0]
        if contenders or gains * surrogate.feasibility(point, inflation)[0] < CLEAR_LEAD:
            contenders.insert(0, leader)
    if contenders:
        contenders.append({})  # Every gain and every tolerance is measured from the baseline.
    affordable = [s for s in contenders if len(history.runs_of(s)) < MAX_REPEATS and budget.fits(s, state.spare_s)]
    return min(affordable, key=lambda settings: (len(history.runs_of(settings)), budget.cost_s(settings)), default=None)
