"""The study's verdict, in the word that scripts read and a sentence or two for people."""

import math
from collections.abc import Mapping

from perwatt.records.settings import format_settings, settings_key
from perwatt.records.tune_result import Trial, Verdict
from perwatt.report.phrases import goal_figure, percent
from perwatt.tune.journal import Judged
from perwatt.tune.merit import in_words
from perwatt.tune.proof.budget import SLACK, first_pairs, pair_s, reserve_s
from perwatt.tune.proof.confirm import MOST_PAIRS, judgements, open_look, pairs_of, pairs_to_settle
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.space import Space
from perwatt.tune.search.surrogate import Surrogate


def verdict_of(
    runner: TrialRunner, space: Space, surrogate: Surrogate, trials: Mapping[str, Trial]
) -> tuple[Verdict, str]:
    if won := runner.winner:
        return "improved", f"{won.reason} This is from {won.pairs} fresh pairs of runs, on which every limit held."
    if undecided := _undecided(runner, space, surrogate) or _untried(runner, space, surrogate, trials):
        return "inconclusive", undecided
    count = len(trials) - 1
    tried = f"None of the {count} settings tried" if count > 1 else "The one setting tried never"
    if surrogate.rescue:
        baseline = trials[settings_key({})].summary or runner.baseline
        breaches = [x.breach(baseline, baseline) for x in runner.limits if x.broken(baseline, baseline)]
        reason = f"{tried} met the SLOs within the other limits." if count else "There was no setting to try."
        return "infeasible", reason + (f" Under the baseline, {breaches[0]}." if breaches else "")
    if not count:
        return "no-change", "There was no setting to try. Name a knob with --knob KNOB=A,B."
    worth = f"improved {goal_figure(runner.goal)} by {percent(runner.study.min_gain)} within the limits"
    return "no-change", f"{tried} {worth}."


def budget_advice(runner: TrialRunner, more_s: float) -> str:
    minutes = math.ceil(1.2 * (runner.spent_s + more_s) / 60)
    minutes = max(minutes, math.floor(runner.study.budget_s / 60) + 1)
    return f"--budget {minutes}m" if minutes < 180 else f"--budget {math.ceil(minutes / 60)}h"


def passed_over(runner: TrialRunner, space: Space, surrogate: Surrogate) -> list[str]:
    """A setting that may beat the recipe within the limits, and that has had no proof."""
    won, leader = runner.winner, surrogate.leader()
    if won is None or leader is None or judgements(runner, leader):
        return []
    mean, sd = surrogate.gain(space.points([leader]), over=won.settings)
    if mean[0] - sd[0] < surrogate.min_gain:
        return []
    advice = budget_advice(runner, reserve_s(runner, surrogate, space, leader) + runner.start_s)
    return [
        f"{format_settings(leader)} has {goal_figure(runner.goal)} about {in_words(runner.goal, float(mean[0]))} "
        f"than the recipe in the search, but may not keep the limits, so the safer one was proved. "
        f"To try it too, repeat the command with {advice}."
    ]


def _undecided(runner: TrialRunner, space: Space, surrogate: Surrogate) -> str | None:
    look, last = open_look(runner), runner.journal.all(Judged)[-1:]
    recipe = look.settings if look else last[0].settings if last and last[0].outcome == "unsure" else surrogate.leader()
    if recipe is None:
        return None
    done, name = len(pairs_of(runner, recipe)), format_settings(recipe)
    if judged := judgements(runner, recipe):
        seen = f"{name} is not proved after {judged[-1].pairs} fresh pairs of runs: {judged[-1].reason.rstrip('.')}."
        pairs, other_s = pairs_to_settle(runner, judged[-1]), 0.0
    else:
        gained = in_words(runner.goal, float(surrogate.gain(space.points([recipe]))[0][0]))
        seen = (
            f"{name} leads ({goal_figure(runner.goal)} about {gained}), but the budget ended before it was confirmed."
        )
        pairs = look.pairs if look else first_pairs(runner, surrogate, space, recipe)[0]
        other_s = 0.0 if look else reserve_s(runner, surrogate, space, recipe)
    if done >= MOST_PAIRS:
        return f"{seen} Longer runs would tell more than more pairs: give a larger --duration, in a new folder."
    more_s = (max(pairs - done, 1) * pair_s(runner, recipe)) + other_s + runner.start_s
    return f"{seen} About {pairs} pairs should settle it: repeat the command with {budget_advice(runner, more_s)}."


def _untried(runner: TrialRunner, space: Space, surrogate: Surrogate, trials: Mapping[str, Trial]) -> str | None:
    """Each value that the user named should have had a try, and each knob that the catalogue picked."""
    if runner.left_s >= SLACK * (runner.start_s + runner.run_s({})):
        return None
    points, missed = space.points(trial.settings for trial in trials.values()), []
    for place, (knob, values) in enumerate(space.values.items()):
        seen = set(points[:, place].tolist()) - {0}
        left = [{knob: value} for index, value in enumerate(values) if index and index not in seen]
        left = [
            one
            for one in left
            if space.worth_trying(one) or any(one.items() <= c.items() for c in runner.plan.companions)
        ]
        missed += left if runner.study.knobs else [] if seen else left[:1]
    if not missed:
        return None
    more_s = len(missed) * (runner.start_s + runner.run_s({})) + reserve_s(runner, surrogate, space, None)
    names = ", ".join(map(format_settings, missed[:3])) + (f" and {len(missed) - 3} more" if missed[3:] else "")
    return f"The budget ended before {names} could be tried. Repeat the command with {budget_advice(runner, more_s)}."
