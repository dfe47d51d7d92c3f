"""Where no flag stands out of the noise, trials that change several flags at once.

Small effects add up, so each such run counts as one for every value in it. Changing one knob at a time would give most
values a single run, and bad luck in that one would hide a gain of twice the noise for good.
"""

import numpy as np

from perwatt.knobs.families import restart_part
from perwatt.tune.model.gp import Points
from perwatt.tune.model.surrogate import Surrogate

QUIET = 0.012  # With less noise than this, one run shows a gain that is worth having.
STANDS_OUT = 0.18  # in merit: a setting that gains or loses more gives the search something to follow
EVEN_STARTS = 2  # for each value, before any is favoured
STARTS_EACH = 3  # for each value at least: they halve the noise
PROVABLE = 0.04  # in merit: about the least gain that a proof can show under such noise
SETTLED = 1.2  # deviations between a value's gain and that, beyond which it needs no more starts


def screening(surrogate: Surrogate, points: Points) -> Points:
    """The points, those first that tell most of the values in doubt. None of them where there is no call for that."""
    runner, space = surrogate.runner, surrogate.space
    # Runs on one start share its luck.
    starts = space.points({run.start: run.settings for run in runner.runs}.values())
    values = [{space.knobs[k]: space.values[space.knobs[k]][place]}
              for k in np.flatnonzero(space.restarts) for place in np.unique(points[:, k]) if place]  # fmt: skip
    if not values or not _all_in_the_noise(surrogate, starts):
        return points[:0]
    alone = space.points(values)
    gain, sd = surrogate.gain(alone)
    clear_by = np.abs(gain - PROVABLE) / sd
    fewest = (points[:, None] == starts)[:, :, space.restarts].sum(axis=1).min()
    if fewest >= STARTS_EACH and clear_by.min() > SETTLED:
        return points[:0]
    doubt = np.exp(-0.5 * clear_by**2) if fewest >= EVEN_STARTS else np.ones(len(alone))
    return points[np.argsort(-doubt @ surrogate.goal.learnt(alone, space.points([{}]), points), kind="stable")]


def _all_in_the_noise(surrogate: Surrogate, starts: Points) -> bool:
    runner = surrogate.runner
    if runner.rig.facts.simulated or surrogate.rescue or surrogate.goal.noise_sd < QUIET:
        return False
    effects = surrogate.gain(starts)[0] - surrogate.gain(starts * ~surrogate.space.restarts)[0]
    restarted = [run for run in runner.runs if restart_part(run.settings)]
    slacks = [limit.slack(run.summary, runner.baseline) or 0.0 for run in restarted for limit in runner.limits]
    return bool(np.abs(effects).max() < STANDS_OUT and min(slacks, default=0.0) > -STANDS_OUT)
