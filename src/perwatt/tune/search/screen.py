"""A screening design, for studies in which no flag stands out of the noise: each trial changes several flags at once.

Small effects add up, so such a run counts as one for every value in it. Changing one knob at a time would give most
values a single run, and bad luck in that run would hide a gain of twice the noise for good.
"""

import numpy as np

from perwatt.knobs.families import restart_part
from perwatt.records.settings import without
from perwatt.tune.budget import TIME_MARGIN
from perwatt.tune.model.prior import VALUE_SD
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.search.acquisition import costs_s
from perwatt.tune.search.shortlist import shortlist
from perwatt.tune.search.state import Choice, SearchState
from perwatt.tune.space import Floats, Points

MIN_NOISE_SD = 0.012  # With less noise than this, one run shows any gain that is worth having.
LARGE_EFFECT = 0.18  # in score. A setting that gains or loses more gives the search something to follow.
EVEN_STARTS = 2  # Each value gets this many starts before any is favoured.
MIN_STARTS = 3  # for each value, which nearly halves the noise
MAX_STARTS = 4  # for each value on average. The search must also reach what helps only in combination.
PROVABLE_GAIN = 0.04  # in score: about the smallest gain that a proof can show under such noise
SETTLED_SDS = 1.2  # A value needs no more starts once its gain is this many deviations from PROVABLE_GAIN.


def screen_flags(state: SearchState) -> Choice:
    """The setting that most reduces the variance of the effects that are still in doubt."""
    surrogate, space = state.surrogate, state.history.space
    # Runs on one start share its noise, so each start counts once.
    starts = space.points({run.start: run.settings for run in state.history.runs}.values())
    if state.simulator_suffices or not _all_effects_are_small(surrogate, starts):
        return None
    points = shortlist(surrogate)
    points = points[(points == _clear_gains(surrogate))[:, ~space.restarts].all(axis=1)]
    affordable = TIME_MARGIN * costs_s(state.budget, points) <= state.spare_s
    points = points[affordable & (surrogate.faults.risk(points) == 0)]
    values = [(knob, index) for knob in np.flatnonzero(space.restarts) for index in np.unique(points[:, knob]) if index]
    if not values or len(starts) >= MAX_STARTS * max(space.sizes[knob] for knob, _ in values):
        return None
    knobs, indices = np.array(values).T
    gain, sd = surrogate.gain(np.eye(len(space.knobs), dtype=np.intp)[knobs] * indices[:, None])
    z = np.abs(gain - PROVABLE_GAIN) / sd
    fewest_starts = (points[:, None] == starts)[:, :, space.restarts].sum(axis=1).min()
    if fewest_starts >= MIN_STARTS and z.min() > SETTLED_SDS:
        return None
    weights = np.exp(-0.5 * z**2) if fewest_starts >= EVEN_STARTS else np.ones(len(values))
    reduction = _variance_reduction(starts[:, knobs] == indices, points[:, knobs] == indices, surrogate.goal.noise_sd)
    return state.best_new(points, reduction @ weights, np.ones(len(points), dtype=bool))


def _variance_reduction(done: Points, trials: Points, noise_sd: float) -> Floats:
    """How much each trial would reduce the variance of each value's effect. A row marks the values of one start."""
    design, rows = (np.column_stack([np.ones(len(marks)), marks]) for marks in (done, trials))
    prior_precision = np.diag([0.0] + [VALUE_SD**-2] * done.shape[1])
    covariance = rows @ np.linalg.inv(design.T @ design / noise_sd**2 + prior_precision)
    reduction: Floats = covariance[:, 1:] ** 2 / ((covariance * rows).sum(axis=1, keepdims=True) + noise_sd**2)
    return reduction


def _clear_gains(surrogate: Surrogate) -> Points:
    """The incumbent's point, without the changes whose gain may be luck."""
    incumbent = surrogate.incumbent() or {}
    gains = {knob: surrogate.gain_of(incumbent, over=without(incumbent, knob)) for knob in incumbent}
    return surrogate.space.points([{knob: incumbent[knob] for knob, (mean, sd) in gains.items() if mean > 2 * sd}])


def _all_effects_are_small(surrogate: Surrogate, starts: Points) -> bool:
    history = surrogate.history
    if history.facts.simulated or surrogate.baseline_breaks_slo or surrogate.goal.noise_sd < MIN_NOISE_SD:
        return False
    effects = surrogate.gain(starts)[0] - surrogate.gain(starts * ~surrogate.space.restarts)[0]
    restarted = [run.summary for run in history.runs if restart_part(run.settings)]
    slacks = [limit.slack(each, history.baseline) or 0.0 for each in restarted for limit in history.searched_limits]
    return bool(np.abs(effects).max() < LARGE_EFFECT and min(slacks, default=0.0) > -LARGE_EFFECT)
