"""How long a study will take, which is shown before it starts."""

import math

from perwatt.tune.budget import Budget
from perwatt.tune.model.faults import Faults
from perwatt.tune.proof.sizing import MIN_PAIRS, USUAL_PAIRS
from perwatt.tune.search.grid import MAX_GRID_SIZE, remaining_grid
from perwatt.tune.search.state import OtherLanes
from perwatt.tune.wording.outlook import Outlook


def estimate(budget: Budget, other_lanes: OtherLanes) -> Outlook:
    history, space = budget.history, budget.history.space
    start_s, run_s = budget.cold_start_s if space.restarts.any() else 0.0, budget.run_s({})
    count, whole_s = space.size, math.inf
    pair_s = 2 * (start_s + budget.run_s({}, in_proof=True))
    if space.size <= MAX_GRID_SIZE and not history.runs and not history.plan.paces:
        grid, grid_s = remaining_grid(budget, Faults(history), other_lanes)
        count, whole_s = len(grid), budget.trial_s + grid_s + USUAL_PAIRS * pair_s
    least_s = budget.trial_s + start_s + run_s + MIN_PAIRS * pair_s
    return Outlook(
        simulated=history.facts.simulated,
        budget_s=history.budget_s,
        spent_s=budget.spent_s,
        runs=len(history.runs),
        run_s=run_s,
        start_s=start_s,
        settings=count,
        whole_s=whole_s if whole_s <= budget.left_s else None,
        least_s=least_s if least_s > budget.left_s else None,
    )
