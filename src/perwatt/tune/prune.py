"""The smallest recipe: undo each change in turn, and drop those that buy nothing."""

from typing import Any

from perwatt.records.settings import needs_restart, settings_key
from perwatt.tune.belief import Belief
from perwatt.tune.budget import SLACK, proof_s
from perwatt.tune.lab import Lab
from perwatt.tune.space import Space

WORTH_KEEPING = 0.5  # of min_gain


def prune(lab: Lab, space: Space, leader: dict[str, Any]) -> dict[str, Any]:
    """A change whose undoing there is no time to measure stays. What is returned has been measured."""
    recipe, belief = leader, Belief(lab, space)
    # Knobs that need no restart go first, while the leader's engine may still be up.
    for knob in sorted(leader, key=needs_restart):
        undone = {name: value for name, value in recipe.items() if name != knob}
        if knob not in recipe or not space.active(undone):
            continue
        undone = space.active(undone)
        new = not lab.runs_of(undone) and space.valid(undone) and not belief.faults.banned(undone)
        if new and SLACK * lab.cost_s(undone) <= lab.left_s - proof_s(lab, belief, space, recipe) - lab.gate_s(recipe):
            lab.measure(undone, "prune")
            belief = Belief(lab, space)
        if settings_key(undone) in map(settings_key, belief.candidates) and (
            _is_idle(lab, space, recipe, knob) or _buys_nothing(space, belief, leader, recipe, undone)
        ):
            recipe = undone
    return recipe


def _is_idle(lab: Lab, space: Space, recipe: dict[str, Any], knob: str) -> bool:
    idle_cap = knob == "gpu.power-limit" and all(run.idle_cap for run in lab.runs_of(recipe))
    return idle_cap or knob not in space.active(recipe)


def _buys_nothing(
    space: Space, belief: Belief, leader: dict[str, Any], recipe: dict[str, Any], undone: dict[str, Any]
) -> bool:
    points = space.points([leader, recipe, undone])
    (whole, before, after), (_, held, holds) = belief.gain(points)[0], belief.holds(points)
    if holds < min(held, 0.9) - 0.15:
        return False
    # Several changes that each buy little must not take the gain with them.
    keeps_gain = belief.rescue or after >= min(whole, belief.min_gain)
    return bool(keeps_gain and before - after < WORTH_KEEPING * belief.min_gain and whole - after < belief.min_gain)
