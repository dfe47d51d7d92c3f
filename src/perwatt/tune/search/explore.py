"""Choose by expected improvement per second, from the measurements alone."""

import numpy as np

from perwatt.tune.budget import TIME_MARGIN
from perwatt.tune.model.faults import MAX_RISK
from perwatt.tune.search.acquisition import constrained_improvement, costs_s
from perwatt.tune.search.shortlist import shortlist
from perwatt.tune.search.state import Choice, SearchState
from perwatt.tune.space import Points

SAFE_CHANCE = 0.85  # A setting at the edge of a limit may fail its proof, so the search also improves on a safer one.
STOP_BELOW = 0.1  # of min_gain: the search ends when no setting has this much expected improvement
FREE_CHANGES = 2  # Each further change from the incumbent halves a trial's score.
EARLY_RUNS = 4  # for each leading knob that needs no restart, before any that does
EARLY_IMPROVEMENT = 0.5  # of min_gain: what such an early run must be expected to gain


def best_expected_improvement(state: SearchState) -> Choice:
    """The best of all settings. The search does not stop until there have been as many runs as there are values."""
    history, surrogate = state.history, state.surrogate
    may_stop = len(history.runs) > sum(history.space.sizes) and surrogate.incumbent() is not None
    return _best(state, shortlist(surrogate), STOP_BELOW if may_stop else -np.inf)


def leading_live_knobs(state: SearchState) -> Choice:
    """Where the plan begins with knobs that need no restart, such as the clock, search those first."""
    history = state.history
    leading = int(np.argmax([*history.space.restarts, True]))
    if state.has_restarted or len(history.runs) > EARLY_RUNS * leading:
        return None
    points = shortlist(state.surrogate)
    return _best(state, points[(points[:, leading:] == 0).all(axis=1)], EARLY_IMPROVEMENT)


def _best(state: SearchState, points: Points, least_share_of_min_gain: float) -> Choice:
    surrogate = state.surrogate
    if state.simulator_suffices:
        return None
    incumbent = surrogate.incumbent(SAFE_CHANCE)
    if incumbent is None:
        incumbent = surrogate.incumbent()
    cost_s, risk = costs_s(state.budget, points), surrogate.faults.risk(points)
    improvement = constrained_improvement(surrogate, points, incumbent) * (1 - risk)
    allowed = (TIME_MARGIN * cost_s <= state.spare_s) & (risk < MAX_RISK)
    allowed &= improvement >= least_share_of_min_gain * surrogate.min_gain
    # The model is least certain where every knob is at an extreme, but such a trial can't tell its changes apart.
    changes = (points != surrogate.space.points([incumbent or {}])).sum(axis=1)
    return state.best_new(points, improvement * 0.5 ** np.maximum(changes - FREE_CHANGES, 0) / cost_s, allowed)
