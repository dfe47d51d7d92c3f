"""The next new setting, where the grid does not fit: the one that promises the most per second."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perwatt.knobs.families import GPU, is_pace, restart_part
from perwatt.records.settings import Settings, without
from perwatt.tune.model.faults import HOPELESS_RISK
from perwatt.tune.model.gp import Floats, Points, expected_excess
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.runner import SLACK, TrialRunner
from perwatt.tune.search.screen import screening
from perwatt.tune.search.shortlist import shortlist

NOTHING_TO_LEARN = 0.1  # an expected gain of this share of min_gain
CHANGE_COST = 0.005  # in score: of two equal settings, the one with fewer changes is tried
STRIDE = 2  # Each change beyond so many from the best setting halves a trial's promise.
SAFE = 0.85  # A setting at the very edge of a limit may fail its proof, so it is not the one to beat.
BOLD = 0.1  # the least chance of keeping the limits at which a flag might bring a setting within them
EARLY_RUNS = 4  # for each leading knob that needs no restart, before any that does
TWIN = 12.0  # times the noise: a setting that could differ so much from the nearest trial is half new
NEXT_DOOR = 2.0  # times min_gain: the least that a neighbour of the best setting promises
UNCHANGED = 0.25  # of that, along a knob that the best setting leaves alone
SEEN_BEFORE = 0.5  # of that, for each run that has had the neighbour's value and shown no cliff
PLAN_WEIGHT = 1.5  # how far the plan's order of knobs and values counts; it fades as runs come in

Choice = dict[str, Any] | None


def explore(surrogate: Surrogate, spare_s: float) -> Choice:
    runner, space = surrogate.runner, surrogate.space
    points, best = shortlist(surrogate), _best_known(surrogate)
    cost_s, _ = trial_costs_s(runner, space, points)
    risk = surrogate.faults.risk(points)
    promise = _promise(surrogate, points, best) * (1 - risk)
    novelty = _novelty(surrogate, points)
    worth = promise * novelty * _plausible(space, points, best or {}, len(runner.runs))
    nearby = NEXT_DOOR * surrogate.min_gain * _next_door(surrogate, points, best or {}) * (1 - risk)
    promise, score = np.maximum(promise, nearby), np.maximum(worth, nearby) / np.maximum(cost_s, 1e-9)
    allowed = (SLACK * cost_s <= spare_s) & (risk < HOPELESS_RISK)

    def top(among: Any) -> Choice:
        (places,) = np.nonzero(allowed & among)
        ranked = map(space.settings, points[places[np.argsort(-score[places], kind="stable")]])
        return next((settings for settings in ranked if is_new(surrogate, settings)), None)

    # Where the plan's best knobs need no restart, they come first, while the baseline's engine is still up.
    leading = int(np.argmax([*space.restarts, True]))
    early = (
        leading
        and not any(restart_part(run.settings) for run in runner.runs)
        and len(runner.runs) <= EARLY_RUNS * leading
    )
    if early and (cheap := top((points[:, leading:] == 0).all(axis=1) & (promise > surrogate.min_gain / 2))):
        return cheap
    # Until there has been a run for each value, the model's calm means little.
    calm = len(runner.runs) > sum(space.sizes) and best is not None
    if guess := _first_guess(surrogate, spare_s):
        return guess
    same_live = (points == _clear_winners(surrogate, best or {}))[:, ~space.restarts].all(axis=1)
    gaps = map(space.settings, screening(surrogate, points[allowed & same_live & (risk == 0)]))
    if filler := next((settings for settings in gaps if is_new(surrogate, settings)), None):
        return filler
    return top(promise > (NOTHING_TO_LEARN * surrogate.min_gain if calm else -1.0))


def trial_costs_s(runner: TrialRunner, space: Space, points: Points) -> tuple[Floats, Any]:
    """What each point would take, and whether the engine that is up will do for it."""
    last, tried = runner.runs[-1].settings, space.points(run.settings for run in runner.runs)
    is_up = (points == space.points([last]))[:, space.restarts].all(axis=1) & runner.is_up(last)
    built = np.unique(tried[:, space.recompiles], axis=0)
    compiled = (points[:, None, space.recompiles] == built).all(axis=2).any(axis=1)
    return runner.run_s({}) + np.select([is_up, compiled], [0, runner.starts.of({})], runner.start_s), is_up


def is_new(surrogate: Surrogate, settings: Settings) -> bool:
    return (
        surrogate.space.active(settings) == settings
        and surrogate.faults.open_to_try(settings)
        and not surrogate.runner.elsewhere(settings)
    )


def on_the_first_engine(surrogate: Surrogate, spare_s: float) -> Choice:
    """Each knob that needs no restart gets a try before the baseline's engine is given up."""
    runner, space = surrogate.runner, surrogate.space
    if any(restart_part(attempt.settings) for attempt in runner.journal.attempts()) or not runner.is_up({}):
        return None
    for knob, values in space.untried(attempt.settings for attempt in runner.journal.attempts()).items():
        settings = {knob: values[0]} if len(values) == len(space.values[knob]) - 1 else {}
        if settings and not restart_part(settings) and runner.fits(settings, spare_s) and is_new(surrogate, settings):
            return settings
    return None


def _first_guess(surrogate: Surrogate, spare_s: float) -> Choice:
    """The plan's own moves. Their parts may be useless or bad alone, so no model would lead there.

    They run on the most promising pace and settings of the GPUs, even just past a limit: a flag may make room.
    """
    runner, space = surrogate.runner, surrogate.space
    for guess in runner.plan.companions:
        if any(
            restart_part(run.settings) == restart_part(guess) and guess.items() <= run.settings.items()
            for run in runner.runs
        ):
            continue
        bold = _best_known(surrogate, [BOLD]) or {}
        settings = {knob: value for knob, value in bold.items() if GPU.owns(knob) or is_pace(knob)} | guess
        safe = runner.fits(settings, spare_s) and surrogate.faults.risk(space.points([settings]))[0] < 0.5
        if safe and is_new(surrogate, settings):
            return settings
    return None


def _clear_winners(surrogate: Surrogate, best: Settings) -> Points:
    """The best setting's point, less the changes whose gain may be luck."""
    gains = {knob: surrogate.gain_of(best, over=without(best, knob)) for knob in best}
    return surrogate.space.points([{knob: best[knob] for knob, (mean, sd) in gains.items() if mean > 2 * sd}])


def _best_known(surrogate: Surrogate, chances: Sequence[float] = (SAFE, 0.5)) -> Choice:
    """The best setting that keeps the limits with the first of these chances that any has."""
    known = [{}, *surrogate.candidates]
    points = surrogate.space.points(known)
    gain, holds = surrogate.gain(points)[0], surrogate.holds(points)
    for chance in chances:
        if (holds >= chance).any():
            return known[int(np.argmax(np.where(holds >= chance, gain, -np.inf)))]
    return None  # The baseline breaks an SLO, and so does all else.


def _promise(surrogate: Surrogate, points: Points, best: Choice) -> Floats:
    """The expected gain over the best setting; without one, the chance of keeping the limits."""
    if best is None:
        return surrogate.holds(points)
    mean, sd = surrogate.gain(points, over=best)
    extra_changes = (points != 0).sum(axis=1) - len(best)
    return expected_excess(mean - CHANGE_COST * extra_changes, sd) * surrogate.holds(points)


def _novelty(surrogate: Surrogate, points: Points) -> Floats:
    """Near zero for a setting that differs from a trial only in knobs that seem not to matter.

    Such twins of a promising trial are many, and would each be tried, though a run of one tells nothing new.
    """
    runner, space = surrogate.runner, surrogate.space
    tried = np.unique(space.points(run.settings for run in runner.runs), axis=0)
    nearest = surrogate.goal.distance(points, tried).min(axis=1)
    new_value = np.any([~np.isin(points[:, knob], tried[:, knob]) for knob in range(len(space.knobs))], axis=0)
    novelty: Floats = np.where(new_value, 1.0, nearest**2 / (nearest**2 + (TWIN * surrogate.goal.noise_sd) ** 2))
    return novelty


def _next_door(surrogate: Surrogate, points: Points, best: Settings) -> Floats:
    """1 where one number of the best setting has moved one place. A cliff may hide a gain there from any model."""
    own = surrogate.space.points([best])[0]
    tried = surrogate.space.points(run.settings for run in surrogate.runner.runs)
    single, found = (points != own).sum(axis=1) == 1, np.zeros(len(points))
    for knob, places in enumerate(surrogate.space.places):
        steps = np.abs(places - places[own[knob]]) * max(np.isfinite(places).sum() - 1, 2)
        matters = surrogate.goal.weights[knob] / surrogate.goal.weights.max() if own[knob] else UNCHANGED
        unexplored = SEEN_BEFORE ** np.bincount(tried[:, knob], minlength=len(places))
        found += single * (matters * unexplored * np.isclose(steps, 1))[points[:, knob]]
    return found


def _plausible(space: Space, points: Points, best: Settings, runs: int) -> Floats:
    """The model is most curious where every knob is at an extreme, but such a trial can't tell the changes apart."""
    moved = points != space.points([best])
    far_down_the_plan = np.sum(points - 1 + 0.5 * np.arange(len(space.knobs)), axis=1, where=moved & (points > 0))
    steps = np.maximum(moved.sum(axis=1) - STRIDE, 0)
    weight: Floats = 0.5**steps * np.exp(-PLAN_WEIGHT * far_down_the_plan / (runs + 1))
    return weight
