"""The study's verdict, in the word that scripts read and a sentence or two for people."""

import math
from collections.abc import Mapping

from perwatt.records.settings import format_settings, settings_key
from perwatt.records.tune_result import Trial, Verdict
from perwatt.report.words import goal_figure, percent
from perwatt.tune.belief import Belief
from perwatt.tune.budget import SLACK, first_pairs, pair_s, reserve_s
from perwatt.tune.confirm import MOST_PAIRS, judgements, open_look, pairs_of, pairs_to_settle
from perwatt.tune.figures import in_words
from perwatt.tune.journal import Judged
from perwatt.tune.lab import Lab
from perwatt.tune.space import Space


def verdict_of(lab: Lab, space: Space, belief: Belief, trials: Mapping[str, Trial]) -> tuple[Verdict, str]:
    if won := lab.winner:
        return "improved", f"{won.reason} This is from {won.pairs} fresh pairs of runs, on which every limit held."
    if undecided := _undecided(lab, space, belief) or _untried(lab, space, belief, trials):
        return "inconclusive", undecided
    count = len(trials) - 1
    tried = f"None of the {count} settings tried" if count > 1 else "The one setting tried never"
    if belief.rescue:
        baseline = trials[settings_key({})].summary or lab.baseline
        breaches = [x.breach(baseline, baseline) for x in lab.limits if x.broken(baseline, baseline)]
        reason = f"{tried} met the SLOs within the other limits." if count else "There was no setting to try."
        return "infeasible", reason + (f" Under the baseline, {breaches[0]}." if breaches else "")
    if not count:
        return "no-change", "There was no setting to try. Name a knob with --knob KNOB=A,B."
    worth = f"improved {goal_figure(lab.goal)} by {percent(lab.study.min_gain)} within the limits"
    return "no-change", f"{tried} {worth}."


def budget_advice(lab: Lab, more_s: float) -> str:
    minutes = math.ceil(1.2 * (lab.spent_s + more_s) / 60)
    minutes = max(minutes, math.floor(lab.study.budget_s / 60) + 1)
    return f"--budget {minutes}m" if minutes < 180 else f"--budget {math.ceil(minutes / 60)}h"


def passed_over(lab: Lab, space: Space, belief: Belief) -> list[str]:
    """A setting that may beat the recipe within the limits, and that has had no proof."""
    won, leader = lab.winner, belief.leader()
    if won is None or leader is None or judgements(lab, leader):
        return []
    mean, sd = belief.gain(space.points([leader]), over=won.settings)
    if mean[0] - sd[0] < belief.min_gain:
        return []
    advice = budget_advice(lab, reserve_s(lab, belief, space, leader) + lab.start_s)
    return [
        f"{format_settings(leader)} has {goal_figure(lab.goal)} about {in_words(lab.goal, float(mean[0]))} than the "
        f"recipe in the search, but may not keep the limits, so the safer one was proved. "
        f"To try it too, repeat the command with {advice}."
    ]


def _undecided(lab: Lab, space: Space, belief: Belief) -> str | None:
    look, last = open_look(lab), lab.journal.all(Judged)[-1:]
    recipe = look.settings if look else last[0].settings if last and last[0].outcome == "unsure" else belief.leader()
    if recipe is None:
        return None
    done, name = len(pairs_of(lab, recipe)), format_settings(recipe)
    if judged := judgements(lab, recipe):
        seen = f"{name} is not proved after {judged[-1].pairs} fresh pairs of runs: {judged[-1].reason.rstrip('.')}."
        pairs, other_s = pairs_to_settle(lab, judged[-1]), 0.0
    else:
        gained = in_words(lab.goal, float(belief.gain(space.points([recipe]))[0][0]))
        seen = f"{name} leads ({goal_figure(lab.goal)} about {gained}), but the budget ended before it was confirmed."
        pairs = look.pairs if look else first_pairs(lab, belief, space, recipe)[0]
        other_s = 0.0 if look else reserve_s(lab, belief, space, recipe)
    if done >= MOST_PAIRS:
        return f"{seen} Longer runs would tell more than more pairs: give a larger --duration, in a new folder."
    more_s = (max(pairs - done, 1) * pair_s(lab, recipe)) + other_s + lab.start_s
    return f"{seen} About {pairs} pairs should settle it: repeat the command with {budget_advice(lab, more_s)}."


def _untried(lab: Lab, space: Space, belief: Belief, trials: Mapping[str, Trial]) -> str | None:
    """Each value that the user named should have had a try, and each knob that the catalogue picked."""
    if lab.left_s >= SLACK * (lab.start_s + lab.run_s({})):
        return None
    points, missed = space.points(trial.settings for trial in trials.values()), []
    for place, (knob, values) in enumerate(space.values.items()):
        seen = set(points[:, place].tolist()) - {0}
        left = [{knob: value} for index, value in enumerate(values) if index and index not in seen]
        left = [
            one for one in left if space.worth_trying(one) or any(one.items() <= c.items() for c in lab.plan.companions)
        ]
        missed += left if lab.study.knobs else [] if seen else left[:1]
    if not missed:
        return None
    more_s = len(missed) * (lab.start_s + lab.run_s({})) + reserve_s(lab, belief, space, None)
    names = ", ".join(map(format_settings, missed[:3])) + (f" and {len(missed) - 3} more" if missed[3:] else "")
    return f"The budget ended before {names} could be tried. Repeat the command with {budget_advice(lab, more_s)}."
