"""The proof: a recipe against the baseline on fresh pairs of runs.

It is a group sequential test. The size of each interim test is written to the journal before any of its runs.
"""

import math
from collections.abc import Sequence
from statistics import stdev
from typing import Any, NamedTuple

from msgspec.structs import replace

from perwatt.analysis.intervals import TAIL, Interval, can_show, mean_difference
from perwatt.analysis.score import from_share, score, score_of, to_gain
from perwatt.analysis.summary import pool
from perwatt.knobs.families import family_of
from perwatt.records.day import Day
from perwatt.records.metric import Metric
from perwatt.records.reasons import Gained, Missed, Reason, Rescued
from perwatt.records.settings import Settings, settings_key
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain
from perwatt.results.journal import InterimTest, Judged, Measured, Outcome
from perwatt.tune.budget import Budget
from perwatt.tune.day import merged_summary, weighted
from perwatt.tune.history import History
from perwatt.tune.limits import Limit
from perwatt.tune.losses import losses
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.assumed_acceptance import acceptance_reach
from perwatt.tune.proof.sizing import (
    MIN_PAIRS,
    first_pairs,
    later_pairs,
    next_tail,
    pair_s,
    proof_restarts,
    tail_of_test,
)
from perwatt.tune.proof.tails import erratic_tail
from perwatt.tune.proof.too_short import too_short_side

Pair = tuple[Measured, Measured]  # the baseline's run, and the recipe's
MAX_PAIRS = 200  # Longer runs tell more than further pairs.
MIN_PAIRS_TO_GIVE_UP = 3  # Two pairs may both be unlucky.


class ProofRun(NamedTuple):
    settings: Settings
    seed: int
    fresh_start: bool


def open_test(history: History) -> InterimTest | None:
    """The test that was planned and has not been judged, if there is one."""
    tests = history.all(InterimTest)
    return tests[-1] if len(tests) > len(history.all(Judged)) else None


def plan_interim_test(history: History, budget: Budget, recipe: dict[str, Any]) -> InterimTest | None:
    """Fix the next test of this recipe, or return None where the budget has no room for one.

    Its size comes from the search and the budget, never from the pairs that it will test.
    """
    if earlier := judgements(history, recipe):
        have, wanted, large = earlier[-1].pairs, later_pairs(earlier[-1].pairs), True
    else:
        have, (wanted, large) = 0, first_pairs(Surrogate(history), recipe)
    first_start_s = 0 if proof_restarts(recipe) or budget.is_up(recipe, deployed=True) else budget.cold_start_s
    affordable = math.floor((budget.left_s - first_start_s) / max(pair_s(budget, recipe), 1e-9))
    pairs = min(wanted, MAX_PAIRS, have + affordable)
    if pairs <= have or pairs < MIN_PAIRS:
        return None
    return InterimTest(settings=recipe, pairs=pairs, tail=next_tail(history), paired=pairs > (3 if large else 2))


def next_proof_run(history: History, test: InterimTest) -> ProofRun | None:
    """The next run of this test, or None once it can be judged."""
    recipe = test.settings
    if not _needs_more_pairs(history, test) or Faults(history).banned(recipe):
        return None
    runs = _runs_for(history, recipe)
    pair, second = divmod(len(runs), 2)
    seed = runs[-1].seed if second else max(run.seed for run in history.runs) + 1
    side = recipe if (pair + second) % 2 else {}  # Each side goes first in turn, so that a drift favours neither.
    # Starts differ in speed, so two runs on one start would be one piece of evidence counted twice.
    return ProofRun(side, seed, fresh_start=proof_restarts(recipe))


def judge(history: History, test: InterimTest) -> Judged:
    """The outcome of a test that has no further run. A test may fail early, but it never wins early."""
    pairs = pairs_of(history, test.settings)
    if _needs_more_pairs(history, test):
        return _judged(history, test, pairs, "faulty", Missed("crashed", history.goal.name, history.study.min_gain))
    return _judged(history, test, pairs, *_outcome(history, test, pairs))


def shortened_test(history: History, test: InterimTest) -> InterimTest | None:
    """The test on the pairs that there are, once the budget has run out. It is None if there are too few new ones.

    This is still a valid test, because the clock chose its size and the measurements did not.
    """
    pairs = len(pairs_of(history, test.settings))
    if pairs < MIN_PAIRS or any(pairs == judged.pairs for judged in judgements(history, test.settings)):
        return None
    return replace(test, pairs=pairs, paired=test.paired and pairs > MIN_PAIRS)


def judgements(history: History, recipe: Settings) -> list[Judged]:
    return [judged for judged in history.all(Judged) if settings_key(judged.settings) == settings_key(recipe)]


def pairs_of(history: History, recipe: Settings) -> list[Pair]:
    runs = _runs_for(history, recipe)
    return [(b, a) if a.settings else (a, b) for a, b in zip(runs[::2], runs[1::2], strict=False)]


def pooled(history: History, pairs: list[Pair]) -> tuple[Summary, Summary]:
    """The baseline's summary and the recipe's, each over the requests of all its runs."""

    def side(runs: Sequence[Measured]) -> Summary:
        files = {
            level: [run.levels[level].file if level else run.file for run in runs] for level in history.every_level
        }
        return merged_summary(
            {level: pool(list(map(history.read_run, own))) for level, own in files.items()}, history.day
        )

    before, after = map(side, zip(*pairs, strict=True))
    return before, after


def pairs_to_settle(history: History, judged: Judged) -> int:
    """The total number of pairs at which a test would probably show the gain that has been seen so far."""
    gain = judged.effect
    pairs, number = later_pairs(judged.pairs), len(history.all(InterimTest)) + 1
    while pairs < MAX_PAIRS and not can_show(abs(gain), judged.pair_sd, pairs, tail_of_test(number), paired=True):
        pairs, number = later_pairs(pairs), number + 1
    return min(pairs, MAX_PAIRS)


def _runs_for(history: History, recipe: Settings) -> list[Measured]:
    key = settings_key(recipe)
    return [run for run in history.runs if run.against is not None and settings_key(run.against) == key]


def _needs_more_pairs(history: History, test: InterimTest) -> bool:
    pairs = pairs_of(history, test.settings)
    return len(pairs) < test.pairs and not _futile(history, test, pairs)


def _scores(pairs: list[Pair], metric: Metric, day: Day | None = None) -> tuple[list[float], list[float]]:
    """The scores of the baseline and of the recipe. With a `day`, the metric is weighted over its levels."""

    def of(run: Measured) -> float | None:
        if day is None:
            return score_of(run.summary, metric)
        amount = weighted(metric, day, {level: each.summary for level, each in run.levels.items()})
        return None if amount is None else score(metric, amount)

    both = [(of(first), of(second)) for first, second in pairs]
    complete = [(before, after) for before, after in both if before is not None and after is not None]
    return [before for before, _ in complete], [after for _, after in complete]


def _gain_interval(history: History, pairs: list[Pair], metric: Metric, tail: float, paired: bool) -> Interval | None:
    before, after = _scores(pairs, metric, history.day if metric == history.goal else None)
    return mean_difference(before, after, tail, paired=paired) if len(before) >= MIN_PAIRS else None


def _wholly_past(limit: Limit, pairs: list[Pair]) -> bool:
    before, after = _scores(pairs, limit.metric)
    floors = list(map(limit.floor, before))
    return len(after) >= MIN_PAIRS and mean_difference(floors, after, TAIL, paired=True).high < 0


def _futile(history: History, test: InterimTest, pairs: list[Pair]) -> bool:
    gained = _gain_interval(history, pairs, history.goal, TAIL, True)
    if gained is None or len(pairs) < MIN_PAIRS_TO_GIVE_UP:
        return False
    has_slo = any(limit.slo_s is not None for limit in history.all_limits)
    # Halfway, a recipe that is behind has little hope left.
    behind = gained.high < from_share(history.goal, history.study.min_gain) or (
        gained.estimate < 0 and 2 * len(pairs) >= test.pairs
    )
    return (behind and not has_slo) or any(_wholly_past(limit, pairs) for limit in history.all_limits)


def _outcome(history: History, test: InterimTest, pairs: list[Pair]) -> tuple[Outcome, Reason]:
    goal, study = history.goal, history.study
    before, after = pooled(history, pairs)
    if lost := losses([pair[1] for pair in pairs], [pair[0] for pair in pairs], study.tolerance):
        return "over-limit", lost
    if too_short := too_short_side(history, pairs, before, after):
        return "faulty", too_short
    if (gained := _gain_interval(history, pairs, goal, test.tail, test.paired)) is None:
        return "faulty", Missed("unmeasured", goal.name, study.min_gain)
    if all(pair[1].idle_pace for pair in pairs):
        return "faulty", Missed("unpaced", goal.name, study.min_gain)
    min_gain, complete = from_share(goal, study.min_gain), len(pairs) >= test.pairs
    baseline_breaches = history.breaches(before, before)
    if (
        not baseline_breaches
        and gained.estimate < min_gain
        and (gained.high < min_gain or len(pairs) >= MIN_PAIRS_TO_GIVE_UP)
    ):
        return "no-gain", Missed("too-small", goal.name, study.min_gain)
    if broken := [limit for limit in history.all_limits if limit.broken(after, before)]:
        again = any(judged.outcome == "near-limit" for judged in judgements(history, test.settings))
        final = again or not complete or any(_wholly_past(limit, pairs) for limit in broken)
        return "over-limit" if final else "near-limit", broken[0].breach(after, before)
    if not complete:
        return "no-gain", Missed("behind", goal.name, study.min_gain)
    shown = gained.low > 0 and gained.estimate >= min_gain
    if erratic := erratic_tail(history, pairs, before, after):
        return "unsure", erratic
    on_goal = Gained(goal.name, _gain(history, test, pairs, gained))
    if not baseline_breaches:
        return "improved" if shown else "unsure", on_goal
    # Two equal settings may fall on either side of an SLO by chance, so the recipe must be shown to differ.
    better = _gain_interval(history, pairs, Metric.parse(baseline_breaches[0].metric), test.tail, test.paired)
    return "improved" if shown or (better and better.low > 0) else "unsure", Rescued(baseline_breaches[0], on_goal)


def _gain(history: History, test: InterimTest, pairs: list[Pair], gained: Interval) -> Gain:
    errors = history.facts.gain_errors
    error = max((errors.get(family_of(knob).name, 1) for knob in test.settings), default=1)
    return to_gain(history.goal, gained, error, acceptance_reach(history, pairs[0][1].file))


def _judged(history: History, test: InterimTest, pairs: list[Pair], outcome: Outcome, reason: Reason) -> Judged:
    gained = _gain_interval(history, pairs, history.goal, test.tail, test.paired)
    effect, pair_sd = _effect(history, pairs, history.goal)
    if isinstance(reason, Rescued):
        # Either metric can win, so the next test is sized by the one that is closer to doing so.
        on_slo, slo_sd = _effect(history, pairs, Metric.parse(reason.baseline.metric))
        if effect < from_share(history.goal, history.study.min_gain) or on_slo * pair_sd > effect * slo_sd:
            effect, pair_sd = on_slo, slo_sd
    return Judged(
        settings=test.settings,
        outcome=outcome,
        reason=reason,
        pairs=len(pairs),
        budget_s=history.budget_s,
        gain=_gain(history, test, pairs, gained) if gained else None,
        effect=effect,
        pair_sd=pair_sd,
    )


def _effect(history: History, pairs: list[Pair], metric: Metric) -> tuple[float, float]:
    """The mean and standard deviation of the pairs' differences in score."""
    before, after = _scores(pairs, metric, history.day if metric == history.goal else None)
    differences = [second - first for first, second in zip(before, after, strict=True)]
    return sum(differences) / max(1, len(differences)), stdev(differences) if len(differences) > 1 else 0.0
