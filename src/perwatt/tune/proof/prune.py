"""Pruning: undo each of the leader's changes in turn, and drop those that buy nothing."""

from typing import Any

from perwatt.analysis.score import lead
from perwatt.knobs.families import POWER_LIMIT, needs_restart
from perwatt.records.settings import Settings, settings_key
from perwatt.tune.budget import TIME_MARGIN, Budget
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.sizing import proof_s
from perwatt.tune.proof.unproved import SAME_SCORE, is_worse, makes_room

WORTH_KEEPING = 0.5  # of min_gain: a change that buys less is dropped
SIGNIFICANT_SDS = 2  # What a change buys counts only beyond this many standard deviations.
MAX_SHARE_AT_STAKE = 1 / 3  # of the recipe's gain. A change that may well carry more stays.
MAX_RUNS = 3  # of the recipe with a change, and of the recipe without it
SAFE_ENOUGH = 0.9  # Above this chance of keeping the limits, a higher chance is no reason to keep a change.
MAX_ADDED_RISK = 0.15  # A change stays if the chance of keeping the limits falls by more without it.


def removal_order(surrogate: Surrogate, leader: Settings) -> list[list[str]]:
    """The groups of knobs to undo: all that look useless at once, and then each by itself, cheapest first."""
    undone = surrogate.space.points(surrogate.space.undo(leader, knob) for knob in leader)
    loss = dict(zip(leader, -surrogate.gain(undone, over=leader)[0], strict=True))
    unneeded = [knob for knob, chance in zip(leader, surrogate.feasibility(undone), strict=True) if chance > 0.5]
    useless = [knob for knob in unneeded if loss[knob] < WORTH_KEEPING * surrogate.min_gain]
    return [useless, *([knob] for knob in sorted(leader, key=lambda knob: (needs_restart(knob), loss[knob])))]


def pruning_trial(surrogate: Surrogate, budget: Budget, recipe: Settings, knobs: list[str]) -> dict[str, Any] | None:
    """The recipe without these knobs, if it has yet to be measured and the proof can spare the time."""
    undone = surrogate.space.undo(recipe, *knobs)
    if not undone or not surrogate.faults.open_to_try(undone):
        return None
    return undone if budget.fits(undone, _spare_s(surrogate, budget, recipe)) else None


def pruning_repeat(surrogate: Surrogate, budget: Budget, recipe: Settings, knobs: list[str]) -> dict[str, Any] | None:
    """While noise leaves a change in doubt: the recipe with or without it, whichever has had fewer runs."""
    history, undone = surrogate.history, surrogate.space.undo(recipe, *knobs)
    if history.facts.simulated or undone not in surrogate.candidates or is_worse(surrogate, recipe, undone):
        return None
    side = min([undone, dict(recipe)], key=lambda settings: len(history.runs_of(settings)))
    fits = TIME_MARGIN * budget.trial_s <= _spare_s(surrogate, budget, recipe)
    return side if fits and len(history.runs_of(side)) < MAX_RUNS else None


def pruned(surrogate: Surrogate, leader: Settings, recipe: dict[str, Any], knobs: list[str]) -> dict[str, Any]:
    """The recipe without these knobs if that was measured and is as good, and otherwise the recipe unchanged."""
    history, undone = surrogate.history, surrogate.space.undo(recipe, *knobs)
    if settings_key(undone) not in map(settings_key, surrogate.candidates) or makes_room(history, recipe, undone):
        return recipe
    idle_cap = knobs == [POWER_LIMIT] and history.cap_is_idle(recipe)
    as_good = idle_cap or _buys_nothing(surrogate, leader, recipe, undone) or _same_results(history, recipe, undone)
    return undone if as_good else recipe


def _spare_s(surrogate: Surrogate, budget: Budget, recipe: Settings) -> float:
    return budget.left_s - proof_s(surrogate, budget, recipe) - budget.gate_s(recipe)


def _same_results(history: History, one: Settings, other: Settings) -> bool:
    """Their runs agree in every metric. At the very edge of a limit, the model may still tell them apart by chance."""
    first, second = (history.runs_of(settings)[0].summary for settings in (one, other))
    metrics = history.goal, *(limit.metric for limit in history.searched_limits)
    return all(abs(lead(metric, first, second) or 0.0) < SAME_SCORE for metric in metrics)


def _buys_nothing(surrogate: Surrogate, leader: Settings, recipe: Settings, undone: Settings) -> bool:
    points, min_gain = surrogate.space.points([leader, recipe, undone]), surrogate.min_gain
    leader_gain, recipe_gain, undone_gain = surrogate.gain(points)[0]
    _, recipe_chance, undone_chance = surrogate.feasibility(points)
    if undone_chance < min(recipe_chance, SAFE_ENOUGH) - MAX_ADDED_RISK:
        return False
    # Only a loss that stands out of the noise counts, or luck would keep half of the useless changes.
    mean, sd = surrogate.gain(points[:2], over=undone)
    total_loss, this_loss = mean - SIGNIFICANT_SDS * sd
    # Neither several small changes nor one that noise leaves in doubt may take the gain with them.
    small_share = recipe_gain - undone_gain < max(min_gain, MAX_SHARE_AT_STAKE * recipe_gain)
    keeps_gain = surrogate.baseline_breaks_slo or (undone_gain >= min(leader_gain, min_gain) and small_share)
    return bool(keeps_gain and this_loss < WORTH_KEEPING * min_gain and total_loss < min_gain)
