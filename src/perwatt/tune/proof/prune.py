"""The smallest recipe: undo each change in turn, and drop those that buy nothing."""

from typing import Any

from perwatt.records.settings import Settings, needs_restart, settings_key, without
from perwatt.tune.merit import lead
from perwatt.tune.proof.budget import SLACK, proof_s
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.space import Space
from perwatt.tune.search.surrogate import Surrogate

WORTH_KEEPING = 0.5  # of min_gain
SAME = 0.003  # in merit


def prune(runner: TrialRunner, space: Space, leader: dict[str, Any]) -> dict[str, Any]:
    """A change whose undoing there is no time to measure stays. What is returned has been measured."""
    recipe, surrogate = leader, Surrogate(runner, space)
    singly = space.points(space.active(without(leader, knob)) for knob in leader)
    loss = dict(zip(leader, -surrogate.gain(singly, over=leader)[0], strict=True))
    spare = [knob for knob, holds in zip(leader, surrogate.holds(singly), strict=True) if holds > 0.5]
    spare = [knob for knob in spare if loss[knob] < WORTH_KEEPING * surrogate.min_gain]
    # One run may show that all the changes which look idle are. Then come those that need no restart.
    for knobs in (spare, *([knob] for knob in sorted(leader, key=lambda knob: (needs_restart(knob), loss[knob])))):
        undone = space.active(without(recipe, *knobs))
        if not undone or not set(knobs) & set(recipe):
            continue
        new = not runner.runs_of(undone) and space.valid(undone) and not surrogate.faults.banned(undone)
        if new and SLACK * runner.cost_s(undone) <= runner.left_s - proof_s(
            runner, surrogate, space, recipe
        ) - runner.gate_s(recipe):
            runner.measure(undone, "prune")
            surrogate = Surrogate(runner, space)
        idle_cap = knobs == ["gpu.power-limit"] and all(run.idle_cap for run in runner.runs_of(recipe))
        sound = settings_key(undone) in map(settings_key, surrogate.candidates)
        if sound and (
            idle_cap or _twins(runner, recipe, undone) or _buys_nothing(space, surrogate, leader, recipe, undone)
        ):
            recipe = undone
    return recipe


def _twins(runner: TrialRunner, one: Settings, other: Settings) -> bool:
    """Their runs agree in every figure. At the very edge of a limit, the model may still tell them apart by chance."""
    first, second = (runner.runs_of(settings)[0].summary for settings in (one, other))
    leads = [lead(figure, first, second) for figure in (runner.goal, *(limit.figure for limit in runner.limits))]
    return all(abs(each) < SAME for each in leads if each is not None)


def _buys_nothing(space: Space, surrogate: Surrogate, leader: Settings, recipe: Settings, undone: Settings) -> bool:
    points = space.points([leader, recipe, undone])
    (whole, _, after), (_, held, holds) = surrogate.gain(points)[0], surrogate.holds(points)
    if holds < min(held, 0.9) - 0.15:
        return False
    # What a change buys counts only as far as it stands out of the noise, or luck would keep half of the idle ones.
    mean, sd = surrogate.gain(points[:2], over=undone)
    lost_in_all, lost_now = mean - sd
    # Several changes that each buy little must not take the gain with them.
    keeps_gain = surrogate.rescue or after >= min(whole, surrogate.min_gain)
    return bool(keeps_gain and lost_now < WORTH_KEEPING * surrogate.min_gain and lost_in_all < surrogate.min_gain)
