"""Why the recipe is what it is: its changes alone and together, a verdict on each knob, and what a limit blocked."""

import math
from collections.abc import Mapping
from typing import Any

from perwatt.records.settings import Settings, format_settings, format_value, settings_key, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Interaction, KnobVerdict, Trial, Verdict
from perwatt.records.units import format_seconds
from perwatt.report.phrases import change, goal_figure
from perwatt.tune.limits import TAILS
from perwatt.tune.merit import from_share, in_words, lead, to_share, value
from perwatt.tune.proof.budget import SLACK
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.faults import Faults
from perwatt.tune.search.space import Space
from perwatt.tune.trials import IDLE_CAP

Trials = Mapping[str, Trial]
NOTABLE = 0.05  # a change in a class's figure that is worth a word


def unsent(recipe: Settings) -> dict[str, Any]:
    """The recipe as it works when the clients do not keep their part."""
    return without(recipe, *(knob for knob in recipe if knob.startswith("client.") and knob.endswith(".priority")))


def moves(space: Space, recipe: Settings) -> list[dict[str, Any]]:
    """The recipe's changes, with companions that do nothing apart as one. Where they are all of it, each by itself."""
    groups = [set(recipe) - set(space.active(without(recipe, knob))) for knob in recipe]
    whole = {tuple(sorted(group)) for group in groups if not any(group < other for other in groups)}
    apart = sorted(whole) if len(whole) > 1 else [(knob,) for knob in recipe]
    return [{knob: recipe[knob] for knob in group} for group in apart]


def measure_parts(runner: TrialRunner, space: Space, recipe: Settings) -> None:
    """Each change alone, and the recipe without each, as far as the budget goes."""
    for parts in ([unsent(recipe), *moves(space, recipe)], [space.active(without(recipe, knob)) for knob in recipe]):
        while parts := [
            p for p in parts if space.valid(p) and not runner.runs_of(p) and not Faults(runner, space).banned(p)
        ]:
            cheapest = min(parts, key=runner.cost_s)
            if SLACK * runner.cost_s(cheapest) > runner.left_s:
                return
            runner.measure(cheapest, "explain")


def interactions(runner: TrialRunner, space: Space, trials: Trials, recipe: Settings) -> list[Interaction]:
    """The recipe's changes, then each of the plan's guesses that was measured both whole and in parts."""
    found = [_interaction(runner, space, trials, recipe)] if len(recipe) > 1 and _summary(trials, {}) else []
    for guess in runner.plan.companions:
        parts = moves(space, guess)
        measured = all(_summary(trials, settings) for settings in ({}, guess, *parts))
        if len(parts) > 1 and measured and settings_key(guess) != settings_key(recipe):
            found.append(_interaction(runner, space, trials, guess))
    return found


def _interaction(runner: TrialRunner, space: Space, trials: Trials, changes: Settings) -> Interaction:
    baseline, alone, parts = _summary(trials, {}), {}, []
    for move in moves(space, changes):
        gained = _lead(runner.goal, baseline, _summary(trials, move))
        alone[" + ".join(move)] = None if gained is None else to_share(runner.goal, gained)
        parts.append(f"{format_settings(move)} alone: {_outcome(trials, move, runner.goal, gained)}")
    # Like with like: the confirmation sent other requests than the parts got.
    both = _lead(runner.goal, baseline, _summary(trials, changes))
    parts.append(f"{'both' if len(parts) == 2 else 'all'}: {_outcome(trials, changes, runner.goal, both)}")
    text = f"{'; '.join(parts)} ({goal_figure(runner.goal)}, in the search)."
    return Interaction(knobs=list(changes), alone=alone, together=both and to_share(runner.goal, both), text=text)


def knob_verdicts(
    runner: TrialRunner,
    space: Space,
    trials: Trials,
    recipe: Settings,
    confirmed: tuple[Trial, Trial],
    verdict: Verdict,
) -> list[KnobVerdict]:
    verdicts, dropped = [], "not proved" if verdict == "inconclusive" else "left out"
    for knob in space.knobs:
        if knob in recipe and not space.active(without(recipe, knob)):  # The confirmation measured just this.
            pair = {settings_key(trial.settings): trial for trial in confirmed}
            verdicts.append(
                _knob_verdict(runner, space, pair, knob, [confirmed[1]], recipe, "in confirmation", dropped)
            )
            continue
        having = [trial for trial in trials.values() if knob in trial.settings]
        if knob in recipe:
            # Without a run of the recipe that lacks it, any two trials that differ in it alone say more.
            undone = settings_key(space.active(without(recipe, knob))) in trials
            having = [t for t in having if t.settings == recipe or (not undone and t.settings[knob] == recipe[knob])]
        if having:
            verdicts.append(_knob_verdict(runner, space, trials, knob, having, recipe, "in the search", dropped))
    return sorted(verdicts, key=lambda one: not one.kept)


def _knob_verdict(
    runner: TrialRunner,
    space: Space,
    trials: Trials,
    knob: str,
    having: list[Trial],
    recipe: Settings,
    source: str,
    dropped: str,
) -> KnobVerdict:
    """From the two trials that differ most nearly in this knob alone, and of those, the best for it."""
    if knob == "gpu.power-limit" and knob not in recipe:
        if not (binding := [trial for trial in having if trial.reason != IDLE_CAP]):
            lowest = min(trial.settings[knob] for trial in having)
            return KnobVerdict(knob=knob, kept=False, text=f"{knob}={lowest}, {dropped}: {IDLE_CAP}.")
        having = binding
    comparisons = []
    for trial in having:
        rest = [without(trial.settings, knob), space.active(without(trial.settings, knob))]
        rest += [
            without(trial.settings, *guess) for guess in runner.plan.companions if _whole(guess, knob, trial, recipe)
        ]
        for other in trials.values():
            gained = _lead(runner.goal, other.summary, trial.summary)
            if knob not in other.settings and gained is not None and other.status != "cut-short":
                apart = 0 if other.settings in rest else len(_differing(rest[0], other.settings))
                comparisons.append(
                    ((apart, trial.status != "ok", len(_differing(other.settings, recipe)), -gained), trial, other)
                )
    if not comparisons:
        reason = (having[0].reason or "").partition("\n")[0]
        text = f"{format_settings({knob: having[0].settings[knob]})}: {having[0].status}. {reason}"
        return KnobVerdict(knob=knob, kept=knob in recipe, text=text.strip())
    (apart, *_), trial, other = min(comparisons, key=lambda comparison: comparison[0])
    assert trial.summary and other.summary
    classes, notable = _class_changes(other.summary, trial.summary, runner.goal)
    effect = (
        f"{goal_figure(runner.goal)} {in_words(runner.goal, lead(runner.goal, other.summary, trial.summary))} {source}"
    )
    if apart:
        others = ", ".join(_differing(without(trial.settings, knob), other.settings))
        where = f"with {others} changed too"
    elif trial.settings == recipe:
        where = "against the recipe without it"
    else:
        companions = without(trial.settings, knob, *other.settings)
        places = [f"with {format_settings(companions)}"] * bool(companions)
        where = ", ".join(places + [f"added to {format_settings(other.settings)}"] * bool(other.settings)) or "alone"
    text = f"{knob}={format_value(trial.settings[knob])}, {'kept' if knob in recipe else dropped}: {where}, {effect}"
    text += f" ({', '.join(notable)})." if notable else "."
    if trial.reason and knob not in recipe:
        reason = trial.reason.splitlines()[0].rstrip(".")
        text += f" In that trial {reason}." if trial.status == "ok" else f" That trial is {trial.status}: {reason}."
    elif knob in recipe and other.settings and other.reason:
        text += f" Without it, {other.reason.splitlines()[0].rstrip('.')}."
    return KnobVerdict(knob=knob, kept=knob in recipe, text=text, classes=classes)


def _whole(guess: Settings, knob: str, trial: Trial, recipe: Settings) -> bool:
    """Whether the trial holds all of a guess that the knob is part of, and the recipe none: it is then judged whole."""
    tried = all(trial.settings.get(name) == chosen for name, chosen in guess.items())
    return knob in guess and tried and not guess.keys() & recipe.keys()


def _class_changes(before: Summary, after: Summary, goal: str) -> tuple[dict[str, dict[str, float | None]], list[str]]:
    classes: dict[str, dict[str, float | None]] = {}
    notable = []
    for name, was in before.classes.items():
        pairs = {tail: (value(before, f"{name}.{tail}"), value(after, f"{name}.{tail}")) for tail in TAILS}
        pairs["throughput"] = was.output_tokens_per_s, after.classes[name].output_tokens_per_s
        classes[name] = {
            figure: new / old - 1 if old and new is not None else None for figure, (old, new) in pairs.items()
        }
        notable += [
            f"{goal_figure(f'{name}.{tail}')} {change(*pairs[tail])}"
            for tail in TAILS
            if abs(classes[name][tail] or 0) >= NOTABLE and f"{name}.{tail}" != goal
        ]
    return classes, notable


def blocked(runner: TrialRunner, faults: Faults, trials: Trials, recipe: Settings, rescue: bool) -> list[str]:
    """What relaxing a limit would buy: the best setting that one blocked, and the one that was nearest to passing."""
    baseline, chosen = _summary(trials, {}), _summary(trials, recipe)
    options = []
    for key, trial in trials.items():
        gained = _lead(runner.goal, chosen, trial.summary)
        if (
            trial.status not in ("ok", "over-limit")
            or trial.reason == IDLE_CAP
            or key in faults.lossy
            or key == settings_key(recipe)
        ):
            continue
        if baseline is None or trial.summary is None or gained is None or not trial.settings:
            continue
        broken = [limit for limit in runner.limits if limit.broken(trial.summary, baseline)]
        rescues = rescue and not recipe and all(limit.slo_s is None for limit in broken)
        if broken and (rescues or gained >= from_share(runner.goal, runner.study.min_gain)):
            slack = min(limit.slack(trial.summary, baseline) or 0.0 for limit in broken)
            options.append((rescues, gained, slack, _relaxing(runner, trial, baseline, gained, bool(recipe), rescues)))
    if not options:
        return []
    best, nearest = max(options, key=lambda option: option[:2]), max(options, key=lambda option: option[::2][:2])
    return list(dict.fromkeys([nearest[3], best[3]]))


def _relaxing(
    runner: TrialRunner, trial: Trial, baseline: Summary, gained: float, has_recipe: bool, rescues: bool
) -> str:
    summary = trial.summary
    assert summary
    broken = [limit for limit in runner.limits if limit.broken(summary, baseline)]
    needs = [
        f"an SLO of {format_seconds(1.01 * (value(summary, limit.figure) or 0))} for {goal_figure(limit.figure)}"
        for limit in broken
        if limit.slo_s is not None
    ]
    if worse := [-to_share(x.figure, lead(x.figure, baseline, summary) or 0) for x in broken if x.slo_s is None]:
        needs.append(f"a tolerance of {math.ceil(100 * max(worse))}%")
    over = "the recipe" if has_recipe else "the baseline"
    buys = (
        "meets every SLO" if rescues else f"has {goal_figure(runner.goal)} {in_words(runner.goal, gained)} than {over}"
    )
    worst = min(broken, key=lambda limit: limit.slack(summary, baseline) or 0.0)
    return (
        f"{format_settings(trial.settings)} {buys}, but {worst.breach(summary, baseline)}. "
        f"It would take {' and '.join(needs)}. These figures are from the search, and not confirmed."
    )


def _summary(trials: Trials, settings: Settings) -> Summary | None:
    trial = trials.get(settings_key(settings))
    return trial.summary if trial else None


def _lead(goal: str, before: Summary | None, after: Summary | None) -> float | None:
    return lead(goal, before, after) if before and after else None


def _outcome(trials: Trials, settings: Settings, goal: str, gained: float | None) -> str:
    trial = trials.get(settings_key(settings))
    status = trial.status if trial and trial.status not in ("ok", "over-limit") else None
    if gained is None:
        return status or "not measured"
    return in_words(goal, gained) + (f" ({status})" if status else "")


def _differing(one: Settings, other: Settings) -> list[str]:
    return sorted(knob for knob in {*one, *other} if one.get(knob) != other.get(knob))
