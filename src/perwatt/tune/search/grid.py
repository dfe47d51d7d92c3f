"""Try every setting, where the whole grid fits the budget."""

from typing import Any

import numpy as np

from perwatt.records.settings import settings_key
from perwatt.tune.budget import Budget
from perwatt.tune.model.faults import MAX_RISK, Faults
from perwatt.tune.search.state import Choice, OtherLanes, SearchState

MAX_GRID_SIZE = 2000  # No budget holds more runs.


def whole_grid(state: SearchState) -> Choice:
    """The next setting of the grid, if there is time for all that are left."""
    history, space = state.history, state.history.space
    if state.relies_on_simulator or history.plan.paces or space.size > MAX_GRID_SIZE:
        return None
    # Listing a grid is slow, so a bound comes first. Much of a grid may be invalid, but hardly three quarters.
    fewest_runs = space.size / 4 / (1 + state.other_lanes.searching) - len(history.runs) - 10
    if fewest_runs * state.budget.run_s({}) > state.grid_s:
        return None
    grid, needed_s = remaining_grid(state.budget, state.surrogate.faults, state.other_lanes)
    return grid[0] if grid and needed_s <= state.grid_s else None


def remaining_grid(budget: Budget, faults: Faults, other_lanes: OtherLanes) -> tuple[list[dict[str, Any]], float]:
    """The rest of the grid, in the order with the fewest restarts, and the time that it would take."""
    points, cells = budget.history.space.grid
    planned = {settings_key(settings): rank for rank, settings in enumerate(budget.history.plan.companions)}
    risk, rank = faults.risk(points), np.array([planned.get(cell.key, len(planned)) for cell in cells])
    by_start: dict[str, list[dict[str, Any]]] = {}
    for index in np.lexsort(((points != 0).sum(axis=1), rank, risk.round(1))):
        cell = cells[index]
        taken = cell.key in faults.measured or other_lanes.have(cell.settings)
        if not taken and risk[index] < MAX_RISK and not faults.banned(cell.settings):
            by_start.setdefault(cell.restart_key, []).append(cell.settings)
    groups = sorted(by_start.values(), key=lambda group: not budget.is_up(group[0]))
    grid = [settings for group in groups for settings in group]
    restarts = sum(not budget.is_up(group[0]) for group in groups)
    return grid, (len(grid) * budget.run_s({}) + restarts * budget.cold_start_s) / (1 + other_lanes.searching)
