"""Proof: a recipe against the baseline on fresh pairs of runs, tested only at looks that were fixed beforehand."""

import math
from collections.abc import Sequence
from statistics import stdev
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.intervals import TAIL, Interval, can_show, mean_difference
from perwatt.analysis.score import from_share, score, score_of, to_gain
from perwatt.analysis.summary import pool
from perwatt.knobs.families import family_of
from perwatt.records.day import Day
from perwatt.records.errors import OutOfTime
from perwatt.records.metric import Metric
from perwatt.records.reasons import Gained, Missed, Reason, Rescued
from perwatt.records.settings import Settings, settings_key
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain
from perwatt.results.journal import Judged, Look, Measured, Outcome
from perwatt.tune.day import merged_summary, weighted
from perwatt.tune.limits import Limit
from perwatt.tune.losses import losses
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.budget import FEWEST_PAIRS, first_pairs, later_pairs, next_tail, pair_s, tail_of_look
from perwatt.tune.runner import TrialRunner

Pair = tuple[Measured, Measured]  # the baseline's run, and the recipe's
MOST_PAIRS = 200  # Longer runs tell more than further pairs.
FEWEST_TO_GIVE_UP = 3  # Two pairs may both be unlucky.


def open_look(runner: TrialRunner) -> Look | None:
    looks = runner.journal.all(Look)
    return looks[-1] if len(looks) > len(runner.journal.all(Judged)) else None


def promise_look(runner: TrialRunner, space: Space, recipe: dict[str, Any]) -> Look | None:
    """Fix the next test of this recipe, or return None where the budget has no room for one.

    Its size comes from the search and the budget, never from the pairs that it will test.
    """
    if earlier := judgements(runner, recipe):
        have, wanted, large = earlier[-1].pairs, later_pairs(earlier[-1].pairs), True
    else:
        have, (wanted, large) = 0, first_pairs(Surrogate(runner, space), recipe)
    first_start_s = 0 if runner.restarts(recipe) or runner.is_up(recipe, deployed=True) else runner.start_s
    affordable = math.floor((runner.left_s - first_start_s) / max(pair_s(runner, recipe), 1e-9))
    pairs = min(wanted, MOST_PAIRS, have + affordable)
    if pairs <= have or pairs < FEWEST_PAIRS:
        return None
    look = Look(settings=recipe, pairs=pairs, tail=next_tail(runner), paired=pairs > (3 if large else 2))
    runner.note(look)
    return look


def keep_look(runner: TrialRunner, space: Space, look: Look) -> None:
    """Run the look's remaining pairs and judge them. Giving up early is always allowed; winning early is not."""
    recipe = look.settings
    try:
        while len(pairs := pairs_of(runner, recipe)) < look.pairs and not _lost_already(runner, look, pairs):
            if Faults(runner, space).banned(recipe) or not _run_next(runner, recipe, len(pairs)):
                _record(runner, look, pairs, "faulty", Missed("crashed", runner.goal.name, runner.study.min_gain))
                return
    except OutOfTime:
        # The clock ended the look, not the metrics, so its one test may be made here.
        if len(pairs) < FEWEST_PAIRS or any(len(pairs) == judged.pairs for judged in judgements(runner, recipe)):
            raise
        look = replace(look, pairs=len(pairs), paired=look.paired and len(pairs) > FEWEST_PAIRS)
    _record(runner, look, pairs, *_judge(runner, look, pairs))


def judgements(runner: TrialRunner, recipe: Settings) -> list[Judged]:
    return [judged for judged in runner.journal.all(Judged) if settings_key(judged.settings) == settings_key(recipe)]


def pairs_of(runner: TrialRunner, recipe: Settings) -> list[Pair]:
    runs = _runs_for(runner, recipe)
    return [(b, a) if a.settings else (a, b) for a, b in zip(runs[::2], runs[1::2], strict=False)]


def pooled(runner: TrialRunner, pairs: list[Pair]) -> tuple[Summary, Summary]:
    def side(runs: Sequence[Measured]) -> Summary:
        files = {level: [run.levels[level].file if level else run.file for run in runs] for level in runner.every_level}
        return merged_summary(
            {level: pool(list(map(runner.journal.run, own))) for level, own in files.items()}, runner.day
        )

    before, after = map(side, zip(*pairs, strict=True))
    return before, after


def pairs_to_settle(runner: TrialRunner, judged: Judged) -> int:
    """The pairs, in all, at which a look would probably show the gain that has been seen so far."""
    gain = judged.effect
    pairs, number = later_pairs(judged.pairs), len(runner.journal.all(Look)) + 1
    while pairs < MOST_PAIRS and not can_show(abs(gain), judged.pair_sd, pairs, tail_of_look(number), paired=True):
        pairs, number = later_pairs(pairs), number + 1
    return min(pairs, MOST_PAIRS)


def _runs_for(runner: TrialRunner, recipe: Settings) -> list[Measured]:
    key = settings_key(recipe)
    return [run for run in runner.runs if run.against is not None and settings_key(run.against) == key]


def _run_next(runner: TrialRunner, recipe: dict[str, Any], pair: int) -> bool:
    runs = _runs_for(runner, recipe)
    second = len(runs) % 2
    seed = runs[-1].seed if second else max(run.seed for run in runner.runs) + 1
    side = recipe if (pair + second) % 2 else {}  # Each side goes first in turn, so that a drift favours neither.
    # Starts differ in speed, so two repeats on one start would be one piece of evidence counted twice.
    return runner.measure(side, "confirm", seed=seed, fresh=runner.restarts(recipe), against=recipe) is not None


def _scores(pairs: list[Pair], metric: Metric, day: Day | None = None) -> tuple[list[float], list[float]]:
    """With a `day`, of the metric weighted over its levels."""

    def of(run: Measured) -> float | None:
        if day is None:
            return score_of(run.summary, metric)
        amount = weighted(metric, day, {level: each.summary for level, each in run.levels.items()})
        return None if amount is None else score(metric, amount)

    both = [(of(first), of(second)) for first, second in pairs]
    whole = [(before, after) for before, after in both if before is not None and after is not None]
    return [before for before, _ in whole], [after for _, after in whole]


def _lead(runner: TrialRunner, pairs: list[Pair], metric: Metric, tail: float, paired: bool) -> Interval | None:
    before, after = _scores(pairs, metric, runner.day if metric == runner.goal else None)
    return mean_difference(before, after, tail, paired=paired) if len(before) >= FEWEST_PAIRS else None


def _wholly_past(limit: Limit, pairs: list[Pair]) -> bool:
    before, after = _scores(pairs, limit.metric)
    floors = list(map(limit.floor, before))
    return len(after) >= FEWEST_PAIRS and mean_difference(floors, after, TAIL, paired=True).high < 0


def _lost_already(runner: TrialRunner, look: Look, pairs: list[Pair]) -> bool:
    gained = _lead(runner, pairs, runner.goal, TAIL, True)
    if gained is None or len(pairs) < FEWEST_TO_GIVE_UP:
        return False
    has_slo = any(limit.slo_s is not None for limit in runner.all_limits)
    # Halfway, a recipe that is behind has little hope left.
    behind = gained.high < from_share(runner.goal, runner.study.min_gain) or (
        gained.estimate < 0 and 2 * len(pairs) >= look.pairs
    )
    return (behind and not has_slo) or any(_wholly_past(limit, pairs) for limit in runner.all_limits)


def _judge(runner: TrialRunner, look: Look, pairs: list[Pair]) -> tuple[Outcome, Reason]:
    goal, study = runner.goal, runner.study
    before, after = pooled(runner, pairs)
    if lost := losses([pair[1] for pair in pairs], [pair[0] for pair in pairs], study.tolerance):
        return "over-limit", lost
    if (gained := _lead(runner, pairs, goal, look.tail, look.paired)) is None:
        return "faulty", Missed("unmeasured", goal.name, study.min_gain)
    if all(pair[1].idle_pace for pair in pairs):
        return "faulty", Missed("unpaced", goal.name, study.min_gain)
    min_gain, whole = from_share(goal, study.min_gain), len(pairs) >= look.pairs
    rescued = runner.breaches(before, before)
    if not rescued and gained.estimate < min_gain and (gained.high < min_gain or len(pairs) >= FEWEST_TO_GIVE_UP):
        return "no-gain", Missed("too-small", goal.name, study.min_gain)
    if broken := [limit for limit in runner.all_limits if limit.broken(after, before)]:
        again = any(judged.outcome == "near-limit" for judged in judgements(runner, look.settings))
        final = again or not whole or any(_wholly_past(limit, pairs) for limit in broken)
        return "over-limit" if final else "near-limit", broken[0].breach(after, before)
    if not whole:
        return "no-gain", Missed("behind", goal.name, study.min_gain)
    shown = gained.low > 0 and gained.estimate >= min_gain
    if not rescued:
        return "improved" if shown else "unsure", Gained(goal.name, _gain(runner, look, gained))
    # Two equal settings may fall on either side of an SLO by chance, so the recipe must be shown to differ.
    better = _lead(runner, pairs, Metric.parse(rescued[0].metric), look.tail, look.paired)
    return "improved" if shown or (better and better.low > 0) else "unsure", Rescued(rescued[0])


def _gain(runner: TrialRunner, look: Look, gained: Interval) -> Gain:
    errors = runner.rig.facts.gain_errors
    return to_gain(runner.goal, gained, max((errors.get(family_of(knob).name, 1) for knob in look.settings), default=1))


def _record(runner: TrialRunner, look: Look, pairs: list[Pair], outcome: Outcome, reason: Reason) -> None:
    tested = Metric.parse(reason.baseline.metric) if isinstance(reason, Rescued) else runner.goal
    gained = _lead(runner, pairs, runner.goal, look.tail, look.paired)
    differences = [
        after - before
        for before, after in zip(*_scores(pairs, tested, runner.day if tested == runner.goal else None), strict=True)
    ]
    judged = Judged(
        settings=look.settings,
        outcome=outcome,
        reason=reason,
        pairs=len(pairs),
        budget_s=runner.study.budget_s,
        gain=_gain(runner, look, gained) if gained else None,
        effect=sum(differences) / max(1, len(differences)),
        pair_sd=stdev(differences) if len(differences) > 1 else 0.0,
    )
    runner.note(judged)
