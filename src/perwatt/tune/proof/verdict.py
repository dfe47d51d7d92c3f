"""What the study has shown, and where that is too little, the budget that would settle it."""

from collections.abc import Mapping

from perwatt.records.reasons import Conclusion, Infeasible, NoGain, Proved, Unproved, Untried
from perwatt.records.settings import Settings, settings_key
from perwatt.records.tune_result import Trial, Verdict
from perwatt.results.journal import Judged
from perwatt.tune.budget import TIME_MARGIN, Budget
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.confirm import MAX_PAIRS, judgements, open_test, pairs_of, pairs_to_settle
from perwatt.tune.proof.sizing import first_pairs, pair_s, reserve_s
from perwatt.tune.proof.too_short import too_short_to_judge


def conclude(surrogate: Surrogate, budget: Budget, trials: Mapping[str, Trial]) -> tuple[Verdict, Conclusion]:
    history = surrogate.history
    if won := history.winner:
        return "improved", Proved(won.reason, won.pairs)
    if history.baseline_too_short and (too_short := too_short_to_judge(history)):
        return "inconclusive", too_short
    out_of_time = budget.left_s < TIME_MARGIN * budget.trial_s
    if unsettled := _unproved(surrogate, budget) or (untried(surrogate, budget, trials) if out_of_time else None):
        return "inconclusive", unsettled
    if too_short := too_short_to_judge(history):
        return "inconclusive", too_short
    bad_output: list[Settings] = [trial.settings for trial in trials.values() if trial.status == "bad-output"]
    if surrogate.baseline_breaks_slo:
        baseline = trials[settings_key({})].summary or history.baseline
        return "infeasible", Infeasible(
            len(trials) - 1, next(iter(history.breaches(baseline, baseline)), None), bad_output
        )
    return "no-change", NoGain(len(trials) - 1, history.study.min_gain, bad_output)


def passed_over(surrogate: Surrogate, budget: Budget) -> Unproved | None:
    """A setting that may beat the recipe within the limits, and that has had no proof."""
    history, leader = surrogate.history, surrogate.leader()
    if history.winner is None or leader is None or judgements(history, leader):
        return None
    mean, sd = surrogate.gain_of(leader, over=history.winner.settings)
    if mean - sd < surrogate.min_gain:
        return None
    return Unproved(
        leader, mean, 0, None, 0, budget.suggested_s(reserve_s(surrogate, budget, leader) + budget.cold_start_s)
    )


def _unproved(surrogate: Surrogate, budget: Budget) -> Unproved | None:
    history = surrogate.history
    test, last = open_test(history), history.last(Judged)
    recipe = test.settings if test else last.settings if last and last.outcome == "unsure" else surrogate.leader()
    if recipe is None:
        return None
    if judged := judgements(history, recipe):
        have, reason, pairs, other_s = judged[-1].pairs, judged[-1].reason, pairs_to_settle(history, judged[-1]), 0.0
    elif test:
        have, reason, pairs, other_s = 0, None, test.pairs, 0.0
    else:
        have, reason, pairs, other_s = 0, None, first_pairs(surrogate, recipe)[0], reserve_s(surrogate, budget, recipe)
    done = len(pairs_of(history, recipe))
    budget_s = budget.suggested_s(max(pairs - done, 1) * pair_s(budget, recipe) + other_s + budget.cold_start_s)
    return Unproved(recipe, surrogate.gain_of(recipe)[0], have, reason, pairs, budget_s if done < MAX_PAIRS else None)


def untried(surrogate: Surrogate, budget: Budget, trials: Mapping[str, Trial]) -> Untried | None:
    """What should have had a trial and did not: any value that the user named, or any knob of the catalogue."""
    history, space = surrogate.history, surrogate.space
    missed: list[Settings] = []
    for knob, values in space.untried([trial.settings for trial in trials.values()]).items():
        singles = [{knob: value} for value in values]
        planned = [
            one for one in singles if any(one.items() <= companion.items() for companion in history.plan.companions)
        ]
        left = [one for one in singles if one in planned or space.worth_trying(one)]
        if history.study.knobs:
            missed += left
        elif len(values) == len(space.values[knob]) - 1:
            missed += left[:1]
    if not missed:
        return None
    return Untried(missed, budget.suggested_s(len(missed) * budget.trial_s + reserve_s(surrogate, budget, None)))
