"""Which settings to try next: the whole grid where it fits, else those that promise the most per second."""

from typing import Any

import numpy as np

from perwatt.records.settings import Settings, settings_key
from perwatt.tune.belief import FAIR_CHANCE, Belief
from perwatt.tune.budget import FEWEST_PAIRS, SLACK, pair_s, reserve_s
from perwatt.tune.explore import explore
from perwatt.tune.faults import HOPELESS_RISK, Faults
from perwatt.tune.gp import chance_above
from perwatt.tune.lab import Lab
from perwatt.tune.space import Space

LARGEST_GRID = 2000
MOST_REPEATS = 3
REPEAT_TRIALS = 3  # The time of the search's last few trials goes to repeats, where the lead is in doubt.
GATE_SHARE = 0.03  # of the time left

Choice = dict[str, Any] | None


def search(lab: Lab, space: Space) -> None:
    """Try settings until only the time for the proof is left, or nothing is left to learn."""
    while (settings := next_trial(lab, space)) is not None:
        try_out(lab, settings)


def try_out(lab: Lab, settings: Settings) -> None:
    run = lab.measure(settings, "search")
    # The engine is up now. Where it writes slowly, only the recipe's text is checked.
    if run and not run.cut and lab.gate_s(settings) <= GATE_SHARE * lab.left_s:
        lab.gate(settings)


def next_trial(lab: Lab, space: Space) -> Choice:
    belief = Belief(lab, space)
    leader = belief.leader()
    spare_s = lab.left_s - reserve_s(lab, belief, space, leader)
    # Much of a grid may be idle or invalid, but hardly three quarters of it.
    if space.size <= LARGEST_GRID and (space.size / 4 / lab.lanes - len(lab.runs) - 10) * lab.run_s({}) <= spare_s:
        grid, grid_s = grid_left(lab, space, belief.faults)
        if grid and grid_s <= spare_s:
            return grid[0]
    if leader is None or lab.left_s < FEWEST_PAIRS * pair_s(lab, leader):
        spare_s = lab.left_s  # There is nothing that could be proved, so nothing to keep time for.
    repeat = _repeat(lab, space, belief, leader, spare_s)
    ending = spare_s < REPEAT_TRIALS * (lab.start_s + lab.run_s({})) and len(lab.runs) > 3 * REPEAT_TRIALS
    if repeat is not None and ending:
        return repeat
    return explore(lab, space, belief, spare_s) or repeat


def grid_left(lab: Lab, space: Space, faults: Faults) -> tuple[list[dict[str, Any]], float]:
    """The rest of the grid, in the order with the fewest restarts, and the time that it would take."""
    points, cells = space.grid
    risk, first = faults.risk(points), {settings_key(guess): n for n, guess in enumerate(lab.plan.companions)}
    rank = np.array([first.get(cell.key, len(first)) for cell in cells])
    starts: dict[str, list[dict[str, Any]]] = {}
    for place in np.lexsort(((points != 0).sum(axis=1), rank, risk.round(1))):
        cell = cells[place]
        taken = cell.key in faults.measured or lab.elsewhere(cell.settings)
        if not taken and risk[place] < HOPELESS_RISK and not faults.banned(cell.settings):
            starts.setdefault(cell.start, []).append(cell.settings)
    groups = sorted(starts.values(), key=lambda group: not lab.is_up(group[0]))
    grid = [settings for group in groups for settings in group]
    restarts = len(groups) - (bool(grid) and lab.is_up(grid[0]))
    return grid, (len(grid) * lab.run_s({}) + restarts * lab.start_s) / lab.lanes


def _repeat(lab: Lab, space: Space, belief: Belief, leader: Choice, spare_s: float) -> Choice:
    """A setting to measure again, since noise may have put the wrong one ahead."""
    if not belief.candidates:
        return None
    points = space.points(belief.candidates)
    holds = belief.holds(points, belief.doubt)
    mean, sd = belief.gain(points, over=leader)
    overtakes = holds * (1 if belief.rescue and not leader else chance_above(mean, sd * belief.doubt, belief.min_gain))
    doubted: list[dict[str, Any]] = [
        belief.candidates[place] for place in np.argsort(-overtakes)[:2] if overtakes[place] >= FAIR_CHANCE
    ]
    if leader:
        own = space.points([leader])
        mean, sd = belief.gain(own)
        gains = 1.0 if belief.rescue else chance_above(mean, sd * belief.doubt)[0]
        if doubted or gains * belief.holds(own, belief.doubt)[0] < 0.95:
            doubted.insert(0, leader)
    doubted += [{}] if doubted else []  # Every gain and tolerance is measured from the baseline.
    affordable = [s for s in doubted if len(lab.runs_of(s)) < MOST_REPEATS and SLACK * lab.cost_s(s) <= spare_s]
    if not affordable:
        return None
    return min(affordable, key=lambda settings: (len(lab.runs_of(settings)), lab.cost_s(settings)))
