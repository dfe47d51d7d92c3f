"""Where no flag stands out of the noise, trials that change several flags at once.

Small effects add up, so each such run counts as one for every value in it. Changing one knob at a time would give most
values a single run, and bad luck in that one would hide a gain of twice the noise for good.
"""

import numpy as np

from perwatt.knobs.families import restart_part
from perwatt.tune.model.gp import Floats, Points
from perwatt.tune.model.surrogate import CLIFF_SD, Surrogate

QUIET = 0.012  # With less noise than this, one run shows a gain that is worth having.
STANDS_OUT = 0.18  # in score: a setting that gains or loses more gives the search something to follow
EVEN_STARTS = 2  # for each value, before any is favoured
STARTS_EACH = 3  # for each value at least: they halve the noise
MOST_STARTS = 4  # for each value on average. The search must also get to what helps only in combination.
PROVABLE = 0.04  # in score: about the least gain that a proof can show under such noise
SETTLED = 1.2  # deviations between a value's gain and that, beyond which it needs no more starts


def screening(surrogate: Surrogate, points: Points) -> Points:
    """The points, those first that tell most of the values in doubt. None of them where there is no call for that."""
    runner, space = surrogate.runner, surrogate.space
    # Runs on one start share its luck.
    starts = space.points({run.start: run.settings for run in runner.runs}.values())
    values = [(knob, place) for knob in np.flatnonzero(space.restarts) for place in np.unique(points[:, knob]) if place]
    if not values or len(starts) >= MOST_STARTS * max(space.sizes[knob] for knob, _ in values):
        return points[:0]
    if not _all_in_the_noise(surrogate, starts):
        return points[:0]
    knobs, places = np.array(values).T
    gain, sd = surrogate.gain(np.eye(len(space.knobs), dtype=np.intp)[knobs] * places[:, None])
    clear_by = np.abs(gain - PROVABLE) / sd
    fewest = (points[:, None] == starts)[:, :, space.restarts].sum(axis=1).min()
    if fewest >= STARTS_EACH and clear_by.min() > SETTLED:
        return points[:0]
    doubt = np.exp(-0.5 * clear_by**2) if fewest >= EVEN_STARTS else np.ones(len(values))
    learnt = _learnt(starts[:, knobs] == places, points[:, knobs] == places, surrogate.goal.noise_sd)
    return points[np.argsort(-learnt @ doubt, kind="stable")]


def _learnt(done: Points, trials: Points, noise_sd: float) -> Floats:
    """By how much each trial would cut the variance of each value's effect. A row marks the values of a start."""
    before, each = (np.column_stack([np.ones(len(rows)), rows]) for rows in (done, trials))
    prior = np.diag([0.0] + [CLIFF_SD**-2] * done.shape[1])
    together = each @ np.linalg.inv(before.T @ before / noise_sd**2 + prior)
    cut: Floats = together[:, 1:] ** 2 / ((together * each).sum(axis=1, keepdims=True) + noise_sd**2)
    return cut


def _all_in_the_noise(surrogate: Surrogate, starts: Points) -> bool:
    runner = surrogate.runner
    if runner.rig.facts.simulated or surrogate.rescue or surrogate.goal.noise_sd < QUIET:
        return False
    effects = surrogate.gain(starts)[0] - surrogate.gain(starts * ~surrogate.space.restarts)[0]
    restarted = [run for run in runner.runs if restart_part(run.settings)]
    slacks = [limit.slack(run.summary, runner.baseline) or 0.0 for run in restarted for limit in runner.limits]
    return bool(np.abs(effects).max() < STANDS_OUT and min(slacks, default=0.0) > -STANDS_OUT)
