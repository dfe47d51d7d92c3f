"""What a trial of each setting is expected to gain, and what it would cost."""

import numpy as np
from numpy.typing import NDArray

from perwatt.records.settings import Settings
from perwatt.tune.budget import Budget
from perwatt.tune.model.gp import expected_improvement
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.space import Floats, Points

CHANGE_COST = 0.005  # in score, so that of two equal settings the one with fewer changes is tried


def constrained_improvement(surrogate: Surrogate, points: Points, incumbent: Settings | None) -> Floats:
    """The expected improvement times the chance of keeping the limits. Without an incumbent, that chance alone."""
    if incumbent is None:
        return surrogate.feasibility(points)
    mean, sd = surrogate.gain(points, over=incumbent)
    extra_changes = (points != 0).sum(axis=1) - len(incumbent)
    return expected_improvement(mean - CHANGE_COST * extra_changes, sd) * surrogate.feasibility(points)


def needs_no_restart(budget: Budget, points: Points) -> NDArray[np.bool_]:
    space, last = budget.history.space, budget.history.runs[-1].settings
    same_engine: NDArray[np.bool_] = (points == space.points([last]))[:, space.restarts].all(axis=1)
    return same_engine & budget.is_up(last)


def costs_s(budget: Budget, points: Points) -> Floats:
    """`Budget.cost_s` for many points at once."""
    space = budget.history.space
    compiled = np.unique(space.points(run.settings for run in budget.history.runs)[:, space.recompiles], axis=0)
    is_compiled = (points[:, None, space.recompiles] == compiled).all(axis=2).any(axis=1)
    start_s = np.select([needs_no_restart(budget, points), is_compiled], [0, budget.start_s({})], budget.cold_start_s)
    total_s: Floats = np.maximum(budget.run_s({}) + start_s, 1e-9)
    return total_s
