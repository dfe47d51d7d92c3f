"""The smallest recipe: undo each change in turn, and drop those that buy nothing."""

from typing import Any

from perwatt.analysis.score import lead
from perwatt.knobs.families import POWER_LIMIT, needs_restart
from perwatt.records.settings import Settings, settings_key
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.budget import proof_s
from perwatt.tune.runner import TrialRunner

WORTH_KEEPING = 0.5  # of min_gain
STANDS_OUT = 2  # deviations
MOST_AT_STAKE = 1 / 3  # of the recipe's gain: a change that may well carry more stays
SAME = 0.003  # in score
SAFE_ENOUGH = 0.9  # Above this chance of keeping the limits, more of it is no reason to keep a change.
RISKIER = 0.15  # by so much less of that chance, a recipe is worse without the change


def prune(surrogate: Surrogate, leader: dict[str, Any]) -> dict[str, Any]:
    """A change whose undoing there is no time to measure stays. What is returned has been measured."""
    recipe, runner, space = leader, surrogate.runner, surrogate.space
    singly = space.points(space.undo(leader, knob) for knob in leader)
    loss = dict(zip(leader, -surrogate.gain(singly, over=leader)[0], strict=True))
    spare = [knob for knob, holds in zip(leader, surrogate.holds(singly), strict=True) if holds > 0.5]
    spare = [knob for knob in spare if loss[knob] < WORTH_KEEPING * surrogate.min_gain]
    # One run may show that all the changes which look idle are. Then come those that need no restart.
    for knobs in (spare, *([knob] for knob in sorted(leader, key=lambda knob: (needs_restart(knob), loss[knob])))):
        undone = space.undo(recipe, *knobs)
        if not undone or not set(knobs) & set(recipe):
            continue
        spare_s = runner.left_s - proof_s(surrogate, recipe) - runner.gate_s(recipe)
        if surrogate.faults.open_to_try(undone) and runner.fits(undone, spare_s):
            runner.measure(undone, "prune")
            surrogate = Surrogate(runner, space)
        idle_cap = knobs == [POWER_LIMIT] and runner.cap_is_idle(recipe)
        idle = idle_cap or _buys_nothing(surrogate, leader, recipe, undone)
        if settings_key(undone) in map(settings_key, surrogate.candidates) and (idle or _twins(runner, recipe, undone)):
            recipe = undone
    return recipe


def _twins(runner: TrialRunner, one: Settings, other: Settings) -> bool:
    """Their runs agree in every metric. At the very edge of a limit, the model may still tell them apart by chance."""
    first, second = (runner.runs_of(settings)[0].summary for settings in (one, other))
    leads = [lead(metric, first, second) for metric in (runner.goal, *(limit.metric for limit in runner.limits))]
    return all(abs(each) < SAME for each in leads if each is not None)


def _buys_nothing(surrogate: Surrogate, leader: Settings, recipe: Settings, undone: Settings) -> bool:
    points = surrogate.space.points([leader, recipe, undone])
    (whole, now, after), (_, held, holds) = surrogate.gain(points)[0], surrogate.holds(points)
    if holds < min(held, SAFE_ENOUGH) - RISKIER:
        return False
    # What a change buys counts only as far as it stands out of the noise, or luck would keep half of the idle ones.
    mean, sd = surrogate.gain(points[:2], over=undone)
    lost_in_all, lost_now = mean - STANDS_OUT * sd
    # Several changes that each buy little must not take the gain with them, nor must one that noise leaves in doubt.
    small_share = now - after < max(surrogate.min_gain, MOST_AT_STAKE * now)
    keeps_gain = surrogate.rescue or (after >= min(whole, surrogate.min_gain) and small_share)
    return bool(keeps_gain and lost_now < WORTH_KEEPING * surrogate.min_gain and lost_in_all < surrogate.min_gain)
