"""Which settings to try next: the whole grid where it fits, else those that promise the most per second."""

from typing import Any

import numpy as np

from perwatt.knobs.families import restart_part
from perwatt.records.settings import Settings, settings_key
from perwatt.results.journal import Spared
from perwatt.tune.model.faults import HOPELESS_RISK, Faults
from perwatt.tune.model.gp import chance_above
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import FAIR_CHANCE, Surrogate
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.cutoff import hopeless
from perwatt.tune.search.explore import Choice, explore, is_new, on_the_first_engine
from perwatt.tune.search.guide import Guide

LARGEST_GRID = 2000  # No budget holds more runs.
MOST_REPEATS = 3  # What so many runs leave open is for the proof to settle.
SURE = 0.95  # A leader with this chance of winning needs no repeat.
REPEAT_TRIALS = 3  # The time of the search's last few trials goes to repeats, where the lead is in doubt.
GATE_SHARE = 0.03  # of the time left


def try_out(runner: TrialRunner, settings: Settings) -> None:
    run = runner.measure(settings, "search", hopeless=hopeless if settings else None)
    # The engine is up now. Where it writes slowly, only the recipe's text is checked.
    if run and not run.cut and runner.gate_s(settings) <= GATE_SHARE * runner.left_s:
        runner.gate(settings)


def next_trial(surrogate: Surrogate, for_grid_s: float, spare_s: float, guide: Guide | None = None) -> Choice:
    """The grid's next cell if all of them fit `for_grid_s`, else a trial that fits `spare_s`, if any is worth it."""
    runner = surrogate.runner
    guided = guide and guide.choose(surrogate, spare_s)
    # What the user named is measured whatever the simulator thinks of it.
    spares = guide is not None and guide.sure and not runner.study.knobs
    if not spares and (cell := _next_cell(surrogate, for_grid_s)):
        return cell
    if owed := _named_but_untried(surrogate, spare_s):
        return owed
    repeat = _repeat(surrogate, spare_s)
    ending = spare_s < REPEAT_TRIALS * runner.trial_s and len(runner.runs) > 3 * REPEAT_TRIALS
    if repeat is not None and ending:
        return repeat
    # The simulator's word alone ends no study: one start puts it to the test.
    spares = spares and any(restart_part(attempt.settings) for attempt in runner.journal.attempts())
    choice = guided or (None if spares else explore(surrogate, spare_s))
    if not (choice and runner.is_up(choice)):
        choice = on_the_first_engine(surrogate, spare_s) or choice
    if spares and not choice and runner.trial_s < spare_s:
        _note_spared(runner, surrogate.space)
    return choice or repeat


def _named_but_untried(surrogate: Surrogate, spare_s: float) -> Choice:
    """A larger budget after a win goes first to the user's values that had no run, each beside the recipe."""
    runner, space = surrogate.runner, surrogate.space
    if not (won := runner.winner) or not runner.study.knobs:
        return None
    untried = space.untried(attempt.settings for attempt in runner.journal.attempts())
    beside = ({**won.settings, knob: value} for knob, values in untried.items() for value in values)
    return next(
        (settings for settings in beside if is_new(surrogate, settings) and runner.fits(settings, spare_s)), None
    )


def _note_spared(runner: TrialRunner, space: Space) -> None:
    untried = space.untried(attempt.settings for attempt in runner.journal.attempts())
    knobs = [knob for knob, values in untried.items() if len(values) == len(space.values[knob]) - 1]
    if knobs and knobs not in [spared.knobs for spared in runner.journal.all(Spared)]:
        runner.note(Spared(knobs=knobs))


def _next_cell(surrogate: Surrogate, for_grid_s: float) -> Choice:
    runner, space = surrogate.runner, surrogate.space
    # Listing a grid is slow. Much of it may be idle or invalid, but hardly three quarters.
    fewest_runs = space.size / 4 / runner.lanes - len(runner.runs) - 10
    if space.size <= LARGEST_GRID and fewest_runs * runner.run_s({}) <= for_grid_s:
        grid, grid_s = grid_left(runner, space, surrogate.faults)
        if grid and grid_s <= for_grid_s:
            return grid[0]
    return None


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
    restarts = sum(not runner.is_up(group[0]) for group in groups)
    return grid, (len(grid) * runner.run_s({}) + restarts * runner.start_s) / runner.lanes


def _repeat(surrogate: Surrogate, spare_s: float) -> Choice:
    """A setting to measure again, since noise may have put the wrong one ahead."""
    if not surrogate.candidates:
        return None
    runner, space, leader = surrogate.runner, surrogate.space, surrogate.leader()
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
        if doubted or gains * surrogate.holds(own, surrogate.doubt)[0] < SURE:
            doubted.insert(0, leader)
    doubted += [{}] if doubted else []  # Every gain and tolerance is measured from the baseline.
    affordable = [s for s in doubted if len(runner.runs_of(s)) < MOST_REPEATS and runner.fits(s, spare_s)]
    return min(affordable, key=lambda settings: (len(runner.runs_of(settings)), runner.cost_s(settings)), default=None)
