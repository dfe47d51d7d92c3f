"""What the study has shown, and where that is too little, the budget that would settle it."""

from collections.abc import Mapping

from perwatt.records.reasons import Conclusion, Infeasible, NoGain, Proved, Unproved, Untried
from perwatt.records.settings import Settings, settings_key
from perwatt.records.tune_result import Trial, Verdict
from perwatt.results.journal import Judged
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.budget import first_pairs, pair_s, reserve_s
from perwatt.tune.proof.confirm import MOST_PAIRS, judgements, open_look, pairs_of, pairs_to_settle
from perwatt.tune.runner import SLACK


def conclude(surrogate: Surrogate, trials: Mapping[str, Trial]) -> tuple[Verdict, Conclusion]:
    runner = surrogate.runner
    if won := runner.winner:
        return "improved", Proved(won.reason, won.pairs)
    out_of_time = runner.left_s < SLACK * runner.trial_s
    if unsettled := _unproved(surrogate) or (untried(surrogate, trials) if out_of_time else None):
        return "inconclusive", unsettled
    bad_output: list[Settings] = [trial.settings for trial in trials.values() if trial.status == "bad-output"]
    if surrogate.rescue:
        baseline = trials[settings_key({})].summary or runner.baseline
        return "infeasible", Infeasible(
            len(trials) - 1, next(iter(runner.breaches(baseline, baseline)), None), bad_output
        )
    return "no-change", NoGain(len(trials) - 1, runner.study.min_gain, bad_output)


def passed_over(surrogate: Surrogate) -> Unproved | None:
    """A setting that may beat the recipe within the limits, and that has had no proof."""
    runner, leader = surrogate.runner, surrogate.leader()
    if runner.winner is None or leader is None or judgements(runner, leader):
        return None
    mean, sd = surrogate.gain_of(leader, over=runner.winner.settings)
    if mean - sd < surrogate.min_gain:
        return None
    return Unproved(leader, mean, 0, None, 0, runner.budget_for(reserve_s(surrogate, leader) + runner.start_s))


def _unproved(surrogate: Surrogate) -> Unproved | None:
    runner = surrogate.runner
    look, last = open_look(runner), runner.journal.last(Judged)
    recipe = look.settings if look else last.settings if last and last.outcome == "unsure" else surrogate.leader()
    if recipe is None:
        return None
    if judged := judgements(runner, recipe):
        have, reason, pairs, other_s = judged[-1].pairs, judged[-1].reason, pairs_to_settle(runner, judged[-1]), 0.0
    elif look:
        have, reason, pairs, other_s = 0, None, look.pairs, 0.0
    else:
        have, reason, pairs, other_s = 0, None, first_pairs(surrogate, recipe)[0], reserve_s(surrogate, recipe)
    done = len(pairs_of(runner, recipe))
    budget_s = runner.budget_for(max(pairs - done, 1) * pair_s(runner, recipe) + other_s + runner.start_s)
    return Unproved(recipe, surrogate.gain_of(recipe)[0], have, reason, pairs, budget_s if done < MOST_PAIRS else None)


def untried(surrogate: Surrogate, trials: Mapping[str, Trial]) -> Untried | None:
    """Each value that the user named should have had a try, and each knob that the catalogue picked."""
    runner, space = surrogate.runner, surrogate.space
    missed: list[Settings] = []
    for knob, values in space.untried([trial.settings for trial in trials.values()]).items():
        singles = [{knob: value} for value in values]
        guessed = [one for one in singles if any(one.items() <= guess.items() for guess in runner.plan.companions)]
        left = [one for one in singles if one in guessed or space.worth_trying(one)]
        if runner.study.knobs:
            missed += left
        elif len(values) == len(space.values[knob]) - 1:
            missed += left[:1]
    if not missed:
        return None
    return Untried(missed, runner.budget_for(len(missed) * runner.trial_s + reserve_s(surrogate, None)))
