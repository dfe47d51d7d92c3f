"""Choose by expected improvement per second, from the measurements alone."""

import numpy as np

from perwatt.records.settings import Settings
from perwatt.tune.budget import TIME_MARGIN
from perwatt.tune.model.faults import MAX_RISK
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.search.acquisition import constrained_improvement, costs_s
from perwatt.tune.search.shortlist import shortlist
from perwatt.tune.search.state import Choice, SearchState
from perwatt.tune.space import Floats, Points, Space

INCUMBENT_CHANCES = (0.85, 0.5)  # A setting at the edge of a limit may fail its proof, so a safer one is preferred.
STOP_BELOW = 0.1  # of min_gain: the search ends when no setting has this much expected improvement
FREE_CHANGES = 2  # Each further change from the incumbent halves a trial's score.
EARLY_RUNS = 4  # for each leading knob that needs no restart, before any that does
NOVEL_DISTANCE = 12.0  # times the noise: a setting that could differ this much from the nearest trial is half novel
NEIGHBOUR_BONUS = 2.0  # times min_gain: the least improvement that is assumed for a neighbour of the incumbent
UNCHANGED_KNOB_SHARE = 0.25  # of NEIGHBOUR_BONUS, along a knob that the incumbent leaves at its default
NEIGHBOUR_DECAY = 0.5  # The bonus is multiplied by this for each run that had the neighbour's value.
PLAN_WEIGHT = 1.5  # how much the plan's order of knobs and values counts. It fades as runs come in.


def best_expected_improvement(state: SearchState) -> Choice:
    return _explore(state, False)


def leading_live_knobs(state: SearchState) -> Choice:
    return _explore(state, True)


def _explore(state: SearchState, early: bool) -> Choice:
    history, space, surrogate = state.history, state.history.space, state.surrogate
    if state.simulator_suffices:
        return None
    leading = int(np.argmax([*space.restarts, True]))
    if early and not (leading and not state.has_restarted and len(history.runs) <= EARLY_RUNS * leading):
        return None
    points, incumbent = shortlist(surrogate), surrogate.incumbent(INCUMBENT_CHANCES)
    cost_s, risk = costs_s(state.budget, points), surrogate.faults.risk(points)
    improvement = constrained_improvement(surrogate, points, incumbent)
    weighted = (
        improvement * _novelty(surrogate, points) * _simplicity(space, points, incumbent or {}, len(history.runs))
    )
    bonus = NEIGHBOUR_BONUS * surrogate.min_gain * _neighbours(surrogate, points, incumbent or {})
    allowed = (TIME_MARGIN * cost_s <= state.spare_s) & (risk < MAX_RISK)
    if early:
        allowed &= (points[:, leading:] == 0).all(axis=1)
        allowed &= np.maximum(improvement, bonus) * (1 - risk) > surrogate.min_gain / 2
    # Do not stop on low expected improvement until there have been as many runs as there are values.
    elif len(history.runs) > sum(space.sizes) and incumbent is not None:
        allowed &= np.maximum(improvement, bonus) * (1 - risk) > STOP_BELOW * surrogate.min_gain
    return state.best_new(points, np.maximum(weighted, bonus) * (1 - risk) / cost_s, allowed)


def _novelty(surrogate: Surrogate, points: Points) -> Floats:
    """From 0 to 1. It is near zero for a setting that differs from a trial only in knobs that seem not to matter.

    A promising trial has many such copies. Each would be tried, though none would tell anything new.
    """
    space = surrogate.space
    tried = np.unique(space.points(run.settings for run in surrogate.history.runs), axis=0)
    nearest = surrogate.goal.distance(points, tried).min(axis=1)
    has_new_value = np.any([~np.isin(points[:, knob], tried[:, knob]) for knob in range(len(space.knobs))], axis=0)
    return np.where(has_new_value, 1.0, nearest**2 / (nearest**2 + (NOVEL_DISTANCE * surrogate.goal.noise_sd) ** 2))


def _neighbours(surrogate: Surrogate, points: Points, incumbent: Settings) -> Floats:
    """Up to 1 where one number of the incumbent has moved one step. A cliff may hide a gain there from any model."""
    own = surrogate.space.points([incumbent])[0]
    tried = surrogate.space.points(run.settings for run in surrogate.history.runs)
    one_change, shares = (points != own).sum(axis=1) == 1, np.zeros(len(points))
    for knob, positions in enumerate(surrogate.space.positions):
        steps = np.abs(positions - positions[own[knob]]) * max(np.isfinite(positions).sum() - 1, 2)
        importance = surrogate.goal.weights[knob] / surrogate.goal.weights.max() if own[knob] else UNCHANGED_KNOB_SHARE
        unexplored = NEIGHBOUR_DECAY ** np.bincount(tried[:, knob], minlength=len(positions))
        shares += one_change * (importance * unexplored * np.isclose(steps, 1))[points[:, knob]]
    return shares


def _simplicity(space: Space, points: Points, incumbent: Settings, runs: int) -> Floats:
    """The model is least certain where every knob is at an extreme, but such a trial can't tell the changes apart."""
    moved = points != space.points([incumbent])
    plan_rank = np.sum(points - 1 + 0.5 * np.arange(len(space.knobs)), axis=1, where=moved & (points > 0))
    steps = np.maximum(moved.sum(axis=1) - FREE_CHANGES, 0)
    weight: Floats = 0.5**steps * np.exp(-PLAN_WEIGHT * plan_rank / (runs + 1))
    return weight
