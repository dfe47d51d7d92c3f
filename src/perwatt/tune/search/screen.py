"""Where no flag stands out of the noise, trials that change every flag at once.

Small effects add up, so each such run counts as one for every value in it. Changing one knob at a time would give most
values a single run, and bad luck in that one would hide a gain of twice the noise for good.
"""

import numpy as np

from perwatt.knobs.families import restart_part
from perwatt.tune.model.gp import Points
from perwatt.tune.model.surrogate import Surrogate

QUIET = 0.012  # With less noise than this, one run shows a gain that is worth having.
STANDS_OUT = 0.18  # in merit: a setting that gains or loses more gives the search something to follow
STARTS_EACH = 3  # for each value: they halve the noise


def screening(surrogate: Surrogate, points: Points) -> Points:
    """The points in the order in which they would fill the gaps, or none where there is no call for that."""
    runner, space = surrogate.runner, surrogate.space
    # Runs on one start share its luck.
    starts = space.points({run.start: run.settings for run in runner.runs}.values())
    shared = (points[:, None] == starts)[:, :, space.restarts]
    if shared.sum(axis=1).min(initial=STARTS_EACH) >= STARTS_EACH or not _all_in_the_noise(surrogate, starts):
        return points[:0]
    # The square keeps two values from always coming together, which would leave them impossible to tell apart.
    overlap = shared.sum(axis=2)
    return points[np.argsort((overlap**2 + 2 * overlap).sum(axis=1), kind="stable")]


def _all_in_the_noise(surrogate: Surrogate, starts: Points) -> bool:
    runner = surrogate.runner
    if runner.rig.facts.simulated or surrogate.rescue or surrogate.goal.noise_sd < QUIET:
        return False
    effects = surrogate.gain(starts)[0] - surrogate.gain(starts * ~surrogate.space.restarts)[0]
    restarted = [run for run in runner.runs if restart_part(run.settings)]
    slacks = [limit.slack(run.summary, runner.baseline) or 0.0 for run in restarted for limit in runner.limits]
    return bool(np.abs(effects).max() < STANDS_OUT and min(slacks, default=0.0) > -STANDS_OUT)
