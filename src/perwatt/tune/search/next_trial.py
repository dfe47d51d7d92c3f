"""Which settings to try next: the whole grid where it fits, else those that promise the most per second."""

from typing import Any

import numpy as np

from perwatt.records.settings import Settings, settings_key
from perwatt.tune.proof.budget import FEWEST_PAIRS, SLACK, pair_s, reserve_s
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.explore import explore
from perwatt.tune.search.faults import HOPELESS_RISK, Faults
from perwatt.tune.search.gp import chance_above
from perwatt.tune.search.space import Space
from perwatt.tune.search.surrogate import FAIR_CHANCE, Surrogate

LARGEST_GRID = 2000
MOST_REPEATS = 3
REPEAT_TRIALS = 3  # The time of the search's last few trials goes to repeats, where the lead is in doubt.
GATE_SHARE = 0.03  # of the time left

Choice = dict[str, Any] | None


def search(runner: TrialRunner, space: Space) -> None:
    """Try settings until only the time for the proof is left, or nothing is left to learn."""
    while (settings := next_trial(runner, space)) is not None:
        try_out(runner, settings)


def try_out(runner: TrialRunner, settings: Settings) -> None:
    run = runner.measure(settings, "search")
    # The engine is up now. Where it writes slowly, only the recipe's text is checked.
    if run and not run.cut and runner.gate_s(settings) <= GATE_SHARE * runner.left_s:
        runner.gate(settings)


def next_trial(runner: TrialRunner, space: Space) -> Choice:
    surrogate = Surrogate(runner, space)
    leader = surrogate.leader()
    spare_s = runner.left_s - reserve_s(runner, surrogate, space, leader)
    # Much of a grid may be idle or invalid, but hardly three quarters of it.
    if (
        space.size <= LARGEST_GRID
        and (space.size / 4 / runner.lanes - len(runner.runs) - 10) * runner.run_s({}) <= spare_s
    ):
        grid, grid_s = grid_left(runner, space, surrogate.faults)
        if grid and grid_s <= spare_s:
            return grid[0]
    if leader is None or runner.left_s < FEWEST_PAIRS * pair_s(runner, leader):
        spare_s = runner.left_s  # There is nothing that could be proved, so nothing to keep time for.
    repeat = _repeat(runner, space, surrogate, leader, spare_s)
    ending = spare_s < REPEAT_TRIALS * (runner.start_s + runner.run_s({})) and len(runner.runs) > 3 * REPEAT_TRIALS
    if repeat is not None and ending:
        return repeat
    return explore(runner, space, surrogate, spare_s) or repeat


def grid_left(runner: TrialRunner, space: Space, faults: Faults) -> tuple[list[dict[str, Any]], float]:
    """The rest of the grid, in the order with the fewest restarts, and the time that it would take."""
    points, cells = space.grid
    risk, first = faults.risk(points), {settings_key(guess): n for n, guess in enumerate(runner.plan.companions)}
    rank = np.array([first.get(cell.key, len(first)) for cell in cells])
    starts: dict[str, list[dict[str, Any]]] = {}
    for place in np.lexsort(((points != 0).sum(axis=1), rank, risk.round(1))):
        cell = cells[place]
        taken = cell.key in faults.measured or runner.elsewhere(cell.settings)
        if not taken and risk[place] < HOPELESS_RISK and not faults.banned(cell.settings):
            starts.setdefault(cell.start, []).append(cell.settings)
    groups = sorted(starts.values(), key=lambda group: not runner.is_up(group[0]))
    grid = [settings for group in groups for settings in group]
    restarts = len(groups) - (bool(grid) and runner.is_up(grid[0]))
    return grid, (len(grid) * runner.run_s({}) + restarts * runner.start_s) / runner.lanes


def _repeat(runner: TrialRunner, space: Space, surrogate: Surrogate, leader: Choice, spare_s: float) -> Choice:
    """A setting to measure again, since noise may have put the wrong one ahead."""
    if not surrogate.candidates:
        return None
    points = space.points(surrogate.candidates)
    holds = surrogate.holds(points, surrogate.doubt)
    mean, sd = surrogate.gain(points, over=leader)
    overtakes = holds * (
        1 if surrogate.rescue and not leader else chance_above(mean, sd * surrogate.doubt, surrogate.min_gain)
    )
    doubted: list[dict[str, Any]] = [
        surrogate.candidates[place] for place in np.argsort(-overtakes)[:2] if overtakes[place] >= FAIR_CHANCE
    ]
    if leader:
        own = space.points([leader])
        mean, sd = surrogate.gain(own)
        gains = 1.0 if surrogate.rescue else chance_above(mean, sd * surrogate.doubt)[0]
        if doubted or gains * surrogate.holds(own, surrogate.doubt)[0] < 0.95:
            doubted.insert(0, leader)
    doubted += [{}] if doubted else []  # Every gain and tolerance is measured from the baseline.
    affordable = [s for s in doubted if len(runner.runs_of(s)) < MOST_REPEATS and SLACK * runner.cost_s(s) <= spare_s]
    if not affordable:
        return None
    return min(affordable, key=lambda settings: (len(runner.runs_of(settings)), runner.cost_s(settings)))
