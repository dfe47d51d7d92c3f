"""The smallest recipe: undo each change in turn, and drop those that buy nothing."""

from typing import Any

from perwatt.records.settings import Settings, needs_restart, settings_key, without
from perwatt.tune.belief import Belief
from perwatt.tune.budget import SLACK, proof_s
from perwatt.tune.figures import lead
from perwatt.tune.lab import Lab
from perwatt.tune.space import Space

WORTH_KEEPING = 0.5  # of min_gain
SAME = 0.003  # in merit


def prune(lab: Lab, space: Space, leader: dict[str, Any]) -> dict[str, Any]:
    """A change whose undoing there is no time to measure stays. What is returned has been measured."""
    recipe, belief = leader, Belief(lab, space)
    singly = space.points(space.active(without(leader, knob)) for knob in leader)
    loss = dict(zip(leader, -belief.gain(singly, over=leader)[0], strict=True))
    spare = [knob for knob, holds in zip(leader, belief.holds(singly), strict=True) if holds > 0.5]
    spare = [knob for knob in spare if loss[knob] < WORTH_KEEPING * belief.min_gain]
    # One run may show that all the changes which look idle are. Then come those that need no restart.
    for knobs in (spare, *([knob] for knob in sorted(leader, key=lambda knob: (needs_restart(knob), loss[knob])))):
        undone = space.active(without(recipe, *knobs))
        if not undone or not set(knobs) & set(recipe):
            continue
        new = not lab.runs_of(undone) and space.valid(undone) and not belief.faults.banned(undone)
        if new and SLACK * lab.cost_s(undone) <= lab.left_s - proof_s(lab, belief, space, recipe) - lab.gate_s(recipe):
            lab.measure(undone, "prune")
            belief = Belief(lab, space)
        idle_cap = knobs == ["gpu.power-limit"] and all(run.idle_cap for run in lab.runs_of(recipe))
        sound = settings_key(undone) in map(settings_key, belief.candidates)
        if sound and (idle_cap or _twins(lab, recipe, undone) or _buys_nothing(space, belief, leader, recipe, undone)):
            recipe = undone
    return recipe


def _twins(lab: Lab, one: Settings, other: Settings) -> bool:
    """Their runs agree in every figure. At the very edge of a limit, the model may still tell them apart by chance."""
    first, second = (lab.runs_of(settings)[0].summary for settings in (one, other))
    leads = [lead(figure, first, second) for figure in (lab.goal, *(limit.figure for limit in lab.limits))]
    return all(abs(each) < SAME for each in leads if each is not None)


def _buys_nothing(space: Space, belief: Belief, leader: Settings, recipe: Settings, undone: Settings) -> bool:
    points = space.points([leader, recipe, undone])
    (whole, _, after), (_, held, holds) = belief.gain(points)[0], belief.holds(points)
    if holds < min(held, 0.9) - 0.15:
        return False
    # What a change buys counts only as far as it stands out of the noise, or luck would keep half of the idle ones.
    mean, sd = belief.gain(points[:2], over=undone)
    lost_in_all, lost_now = mean - sd
    # Several changes that each buy little must not take the gain with them.
    keeps_gain = belief.rescue or after >= min(whole, belief.min_gain)
    return bool(keeps_gain and lost_now < WORTH_KEEPING * belief.min_gain and lost_in_all < belief.min_gain)
