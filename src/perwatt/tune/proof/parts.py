"""Why the recipe is what it is: its changes alone and together, what each knob did, and what a limit blocked."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.score import lead
from perwatt.knobs.families import PACE, POWER_LIMIT, is_client_priority
from perwatt.records.metric import THROUGHPUT
from perwatt.records.reasons import Blocked, Contrast
from perwatt.records.settings import Settings, settings_key, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Trial
from perwatt.tune.budget import Budget
from perwatt.tune.history import History
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.space import Space

Trials = Mapping[str, Trial]  # by the key of their settings


def without_priorities(recipe: Settings) -> dict[str, Any]:
    """The recipe as it works when the clients do not send their priorities."""
    return without(recipe, *filter(is_client_priority, recipe))


def changes_of(space: Space, recipe: Settings) -> list[dict[str, Any]]:
    """The recipe's changes. Knobs that only work together count as one change, unless they are the whole recipe."""
    groups = [set(recipe) - set(space.undo(recipe, knob)) for knob in recipe]
    whole = {tuple(sorted(group)) for group in groups if not any(group < other for other in groups)}
    is_one_pace = all(map(PACE.owns, recipe))
    apart = sorted(whole) if len(whole) > 1 or is_one_pace else [(knob,) for knob in recipe]
    return [{knob: recipe[knob] for knob in group} for group in apart]


def next_part(history: History, budget: Budget) -> dict[str, Any] | None:
    """The next run that explains the winner: each change alone, and then the recipe without each change."""
    if history.winner is None:
        return None
    recipe, space, faults = history.winner.settings, history.space, Faults(history)
    for parts in (
        [without_priorities(recipe), *changes_of(space, recipe)],
        [space.undo(recipe, knob) for knob in recipe],
    ):
        if untried := list(filter(faults.open_to_try, parts)):
            cheapest = min(untried, key=budget.cost_s)
            return cheapest if budget.fits(cheapest, budget.left_s) else None
    return None


def combinations(surrogate: Surrogate, trials: Trials, recipe: Settings) -> Iterator[tuple[Trial, list[Trial]]]:
    """The recipe with its parts, then each of the plan's combinations that was measured both whole and in parts."""

    def trial(settings: Settings) -> Trial:
        return trials.get(settings_key(settings)) or Trial(
            settings=dict(settings), status="ok", reason=None, summary=None
        )

    if len(changes_of(surrogate.space, recipe)) > 1:
        yield trial(recipe), list(map(trial, changes_of(surrogate.space, recipe)))
    for companion in surrogate.history.plan.companions:
        whole, parts = trial(companion), list(map(trial, changes_of(surrogate.space, companion)))
        if len(parts) > 1 and all(each.summary for each in (whole, *parts)) and companion != recipe:
            yield replace(whole, settings=companion), parts


def contrasts(surrogate: Surrogate, trials: Trials, baseline: Trial, best: Trial) -> Iterator[Contrast]:
    """For each knob that was tried, the two trials that best show its effect."""
    space, recipe = surrogate.space, best.settings
    for knob in (knob for knob in space.knobs if knob not in surrogate.history.plan.with_pace):
        having = [trial for trial in trials.values() if knob in trial.settings]
        if knob in recipe:
            if not (undone := space.undo(recipe, knob)):  # The confirmation measured just this.
                yield Contrast(knob, best, baseline, confirmed=True)
                continue
            # If the recipe was never run without this knob, use any two trials that differ only in it.
            like = [trial for trial in having if trial.settings[knob] == recipe[knob]]
            having = [trial for trial in like if trial.settings == recipe or settings_key(undone) not in trials]
        elif knob == POWER_LIMIT and having:
            if not (binding := [trial for trial in having if not _idle_cap(surrogate, trial)]):
                yield Contrast(knob, min(having, key=lambda trial: trial.settings[POWER_LIMIT]), idle_cap=True)
            having = binding
        if having:
            yield _nearest(surrogate, trials, knob, having, recipe)


def blocked(surrogate: Surrogate, trials: Trials, recipe: Settings) -> list[Blocked]:
    """The settings that would have beaten the recipe but for a limit, the nearest to passing first."""
    history, baseline = surrogate.history, trials[settings_key({})].summary
    found = []
    for key, trial in trials.items():
        gained = lead(history.goal, trials[settings_key(recipe)].summary, trial.summary)
        sound = trial.status in ("ok", "over-limit") and key not in surrogate.faults.lossy
        if not (baseline and trial.summary and sound) or gained is None or trial.settings in ({}, recipe):
            continue
        breaches = history.breaches(trial.summary, baseline)
        rescues = surrogate.baseline_breaks_slo and not recipe and all(breach.slo_s is None for breach in breaches)
        if breaches and (rescues or gained >= surrogate.min_gain) and not _idle_cap(surrogate, trial):
            slack = min(limit.slack(trial.summary, baseline) or 0.0 for limit in history.searched_limits)
            found.append((slack, Blocked(trial, gained, breaches, rescues, _needs(history, trial.summary, baseline))))
    return [each for _, each in sorted(found, key=lambda pair: (not pair[1].rescues, -pair[0]))]


def _needs(history: History, summary: Summary, baseline: Summary) -> dict[str, float]:
    """The SLOs that would allow this trial. A metric that used half its tolerance may be past it on other requests."""
    needs: dict[str, float] = {}
    for limit in history.all_limits:
        if limit.metric == THROUGHPUT:
            if limit.broken(summary, baseline):
                return {}
        elif replace(limit, tolerance=limit.tolerance / 2).broken(summary, baseline):
            name = replace(limit.metric, level="").name
            needs[name] = max(needs.get(name, 0.0), limit.metric.value(summary) or 0.0)
    return needs


def _nearest(surrogate: Surrogate, trials: Trials, knob: str, having: list[Trial], recipe: Settings) -> Contrast:
    """Among the pairs of trials that differ in the fewest other knobs, the one in which this knob does best."""
    ranked = []
    for trial in having:
        rest = [without(trial.settings, knob), surrogate.space.undo(trial.settings, knob)]
        # A planned combination that is wholly in the trial, and not at all in the recipe, is judged as one change.
        for companion in surrogate.history.plan.companions:
            if (
                knob in companion
                and companion.items() <= trial.settings.items()
                and not companion.keys() & recipe.keys()
            ):
                rest.append(without(trial.settings, *companion))
        for other in trials.values():
            gained = lead(surrogate.history.goal, other.summary, trial.summary)
            if knob not in other.settings and gained is not None and other.status != "cut-short":
                also = [] if other.settings in rest else _differing(rest[0], other.settings)
                rank = len(also), trial.status != "ok", len(_differing(other.settings, recipe)), -gained
                ranked.append((rank, Contrast(knob, trial, other, also)))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else Contrast(knob, having[0])


def _idle_cap(surrogate: Surrogate, trial: Trial) -> bool:
    return trial.status == "ok" and surrogate.history.cap_is_idle(trial.settings)


def _differing(one: Settings, other: Settings) -> list[str]:
    return sorted(knob for knob in {*one, *other} if one.get(knob) != other.get(knob))
