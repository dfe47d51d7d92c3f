"""Trials that the plan or the user asks for, whatever the model expects of them."""

from perwatt.knobs.families import GPU, is_pace, restart_part
from perwatt.records.settings import without
from perwatt.tune.proof.sizing import proof_s
from perwatt.tune.search.state import Choice, SearchState

BOLD_CHANCE = 0.1  # Settings with this chance of keeping the limits may yet be brought within them by a flag.
MAX_COMPANION_RISK = 0.5


def planned_paces(state: SearchState) -> Choice:
    """The plan's paces. They need no restart, and one that breaks a limit shows what a looser limit would buy."""
    plan = state.history.plan
    paces = (settings for settings in plan.companions if all(map(is_pace, without(settings, *plan.with_pace))))
    return next(filter(state.can_try, paces), None)


def named_values_after_a_win(state: SearchState) -> Choice:
    """When a won study gets a larger budget, add each value that the user named and that had no run to the recipe."""
    history = state.history
    if not history.winner or not history.study.knobs:
        return None
    recipe, untried = history.winner.settings, history.space.untried(history.attempted)
    additions = ({**recipe, knob: value} for knob, values in untried.items() for value in values)
    # The user was told that this budget would reach these values, so they come before the headroom and the parts.
    within_s = state.budget.left_s - proof_s(state.surrogate, state.budget, recipe)
    return next((each for each in additions if state.is_new(each) and state.budget.fits(each, within_s)), None)


def planned_combinations(state: SearchState) -> Choice:
    """The plan's combinations. Their parts may be useless or harmful alone, so no model would lead to them.

    They run with the most promising pace and GPU settings, even those just past a limit, since a flag may make room.
    """
    history, surrogate = state.history, state.surrogate
    if state.simulator_suffices:
        return None
    for combination in history.plan.companions:
        # Among the few knobs that a user names, trying a single change alone is slower than following the model.
        if history.study.knobs and len(combination) == 1:
            continue
        # A fitted pace belongs with the settings that made room for it, so those stay too.
        whole = bool(history.plan.paces)
        if any(
            combination.items() <= run.settings.items()
            and (whole or restart_part(run.settings) == restart_part(combination))
            for run in history.runs
        ):
            continue
        bold = surrogate.incumbent(0.5 if whole else BOLD_CHANCE) or {}
        settings = {knob: value for knob, value in bold.items() if whole or GPU.owns(knob) or is_pace(knob)}
        settings |= combination
        if state.can_try(settings) and surrogate.faults.risk(history.space.points([settings]))[0] < MAX_COMPANION_RISK:
            return settings
    return None
