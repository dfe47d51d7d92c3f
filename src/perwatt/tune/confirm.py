"""Proof: a recipe against the baseline on fresh pairs of runs, tested only at looks that were fixed beforehand."""

import math
from statistics import stdev
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.intervals import TAIL, Interval, can_show, mean_difference
from perwatt.analysis.summary import pool
from perwatt.records.errors import OutOfTime
from perwatt.records.settings import Settings, format_settings, restart_part, settings_key
from perwatt.records.summary import Summary
from perwatt.report.words import gain_line, goal_figure, percent
from perwatt.tune.belief import Belief
from perwatt.tune.budget import FEWEST_PAIRS, first_pairs, later_pairs, next_tail, pair_s, tail_of_look
from perwatt.tune.faults import Faults
from perwatt.tune.figures import from_share, merit_of, to_gain
from perwatt.tune.journal import Judged, Look, Measured, Outcome
from perwatt.tune.lab import Lab
from perwatt.tune.limits import Limit
from perwatt.tune.losses import losses
from perwatt.tune.space import Space

Pair = tuple[Measured, Measured]  # the baseline's run, and the recipe's
MOST_PAIRS = 200


def open_look(lab: Lab) -> Look | None:
    looks = lab.journal.all(Look)
    return looks[-1] if len(looks) > len(lab.journal.all(Judged)) else None


def promise_look(lab: Lab, space: Space, recipe: dict[str, Any]) -> Look | None:
    """Fix the next test of this recipe, or return None where the budget has no room for one.

    Its size comes from the search and the budget, never from the pairs that it will test.
    """
    if earlier := judgements(lab, recipe):
        have, wanted, large = earlier[-1].pairs, later_pairs(earlier[-1].pairs), True
    else:
        have, (wanted, large) = 0, first_pairs(lab, Belief(lab, space), space, recipe)
    first_start_s = 0 if restart_part(recipe) or lab.is_up(recipe) else lab.start_s
    pairs = min(wanted, MOST_PAIRS, have + math.floor((lab.left_s - first_start_s) / max(pair_s(lab, recipe), 1e-9)))
    if pairs <= have or pairs < FEWEST_PAIRS:
        return None
    look = Look(settings=recipe, pairs=pairs, tail=next_tail(lab), paired=pairs > (3 if large else 2))
    lab.note(look)
    lab.say(f"Confirming {format_settings(recipe)} against the baseline on {pairs} fresh pairs of runs.")
    return look


def keep_look(lab: Lab, space: Space, look: Look) -> Judged:
    """Run the look's remaining pairs and judge them. Giving up early is always allowed; winning early is not."""
    recipe = look.settings
    try:
        while len(pairs := pairs_of(lab, recipe)) < look.pairs and not _lost_already(lab, look, pairs):
            if Faults(lab, space).banned(recipe) or not _run_next(lab, recipe, len(pairs)):
                return _record(lab, look, pairs, "faulty", "it crashed while it was being confirmed")
    except OutOfTime:
        # The clock ended the look, not the figures, so its one test may be made here.
        if len(pairs) < FEWEST_PAIRS or any(len(pairs) == judged.pairs for judged in judgements(lab, recipe)):
            raise
        look = replace(look, pairs=len(pairs), paired=look.paired and len(pairs) > FEWEST_PAIRS)
    return _judge(lab, look, pairs)


def judgements(lab: Lab, recipe: Settings) -> list[Judged]:
    return [judged for judged in lab.journal.all(Judged) if settings_key(judged.settings) == settings_key(recipe)]


def pairs_of(lab: Lab, recipe: Settings) -> list[Pair]:
    runs = _runs_for(lab, recipe)
    return [(b, a) if a.settings else (a, b) for a, b in zip(runs[::2], runs[1::2], strict=False)]


def pooled(lab: Lab, pairs: list[Pair]) -> tuple[Summary, Summary]:
    before, after = (pool([lab.journal.run(pair[side]) for pair in pairs]) for side in (0, 1))
    return before, after


def pairs_to_settle(lab: Lab, judged: Judged) -> int:
    """The pairs, in all, at which a look would probably show the gain that has been seen so far."""
    gain = judged.effect
    pairs, number = later_pairs(judged.pairs), len(lab.journal.all(Look)) + 1
    while pairs < MOST_PAIRS and not can_show(abs(gain), judged.pair_sd, pairs, tail_of_look(number), paired=True):
        pairs, number = later_pairs(pairs), number + 1
    return min(pairs, MOST_PAIRS)


def _runs_for(lab: Lab, recipe: Settings) -> list[Measured]:
    key = settings_key(recipe)
    return [run for run in lab.runs if run.against is not None and settings_key(run.against) == key]


def _run_next(lab: Lab, recipe: dict[str, Any], pair: int) -> bool:
    runs = _runs_for(lab, recipe)
    second = len(runs) % 2
    seed = runs[-1].seed if second else max(run.seed for run in lab.runs) + 1
    side = recipe if (pair + second) % 2 else {}  # Each side goes first in turn, so that a drift favours neither.
    # Starts differ in speed, so two repeats on one start would be one piece of evidence counted twice.
    return lab.measure(side, "confirm", seed=seed, fresh=bool(restart_part(recipe)), against=recipe) is not None


def _merits(pairs: list[Pair], figure: str) -> tuple[list[float], list[float]]:
    both = [(merit_of(first.summary, figure), merit_of(second.summary, figure)) for first, second in pairs]
    whole = [(before, after) for before, after in both if before is not None and after is not None]
    return [before for before, _ in whole], [after for _, after in whole]


def _lead(pairs: list[Pair], figure: str, tail: float, paired: bool) -> Interval | None:
    before, after = _merits(pairs, figure)
    return mean_difference(before, after, tail, paired=paired) if len(before) >= FEWEST_PAIRS else None


def _wholly_past(limit: Limit, pairs: list[Pair]) -> bool:
    before, after = _merits(pairs, limit.figure)
    floors = [limit.floor(merit) for merit in before]
    return len(after) >= FEWEST_PAIRS and mean_difference(floors, after, TAIL, paired=True).high < 0


def _lost_already(lab: Lab, look: Look, pairs: list[Pair]) -> bool:
    gained = _lead(pairs, lab.goal, TAIL, True)
    if gained is None or len(pairs) < 3:
        return False
    has_slo = any(limit.slo_s is not None for limit in lab.limits)
    # Halfway, a recipe that is behind has little hope left.
    behind = gained.high < from_share(lab.goal, lab.study.min_gain) or (
        gained.estimate < 0 and 2 * len(pairs) >= look.pairs
    )
    return (behind and not has_slo) or any(_wholly_past(limit, pairs) for limit in lab.limits)


def _judge(lab: Lab, look: Look, pairs: list[Pair]) -> Judged:
    before, after = pooled(lab, pairs)
    gained = _lead(pairs, lab.goal, look.tail, look.paired)
    if lost := losses([pair[1] for pair in pairs], [pair[0] for pair in pairs], lab.study.tolerance):
        return _record(lab, look, pairs, "over-limit", lost)
    if gained is None:
        return _record(lab, look, pairs, "faulty", f"too few of its runs gave a {goal_figure(lab.goal)}")
    min_gain, whole = from_share(lab.goal, lab.study.min_gain), len(pairs) >= look.pairs
    rescued = [limit for limit in lab.limits if limit.slo_s is not None and limit.broken(before, before)]
    if not rescued and gained.estimate < min_gain and (gained.high < min_gain or len(pairs) >= 3):
        return _record(lab, look, pairs, "no-gain", f"on fresh runs it gained less than {percent(lab.study.min_gain)}")
    if broken := [limit for limit in lab.limits if limit.broken(after, before)]:
        again = any(judged.outcome == "near-limit" for judged in judgements(lab, look.settings))
        final = again or not whole or any(_wholly_past(limit, pairs) for limit in broken)
        return _record(lab, look, pairs, "over-limit" if final else "near-limit", broken[0].breach(after, before))
    if not whole:
        return _record(lab, look, pairs, "no-gain", "it fell behind on fresh runs")
    shown = gained.low > 0 and gained.estimate >= min_gain
    if rescued:
        return _judge_rescue(lab, look, pairs, rescued, before, shown)
    return _record(lab, look, pairs, "improved" if shown else "unsure", gain_line(to_gain(lab.goal, gained), lab.goal))


def _judge_rescue(
    lab: Lab, look: Look, pairs: list[Pair], rescued: list[Limit], before: Summary, shown: bool
) -> Judged:
    """Two equal settings may fall on either side of an SLO by chance, so the recipe must be shown to differ."""
    worst = min(rescued, key=lambda limit: limit.slack(before, before) or 0.0)
    gained = _lead(pairs, worst.figure, look.tail, look.paired)
    reason = f"The recipe meets every SLO. Under the baseline, {worst.breach(before, before)}."
    differs = shown or (gained is not None and gained.low > 0)
    return _record(lab, look, pairs, "improved" if differs else "unsure", reason, worst.figure)


def _record(
    lab: Lab, look: Look, pairs: list[Pair], outcome: Outcome, reason: str, tested: str | None = None
) -> Judged:
    gained = _lead(pairs, lab.goal, look.tail, look.paired)
    differences = [after - before for before, after in zip(*_merits(pairs, tested or lab.goal), strict=True)]
    judged = Judged(
        settings=look.settings,
        outcome=outcome,
        reason=reason,
        pairs=len(pairs),
        budget_s=lab.study.budget_s,
        gain=to_gain(lab.goal, gained) if gained else None,
        effect=sum(differences) / max(1, len(differences)),
        pair_sd=stdev(differences) if len(differences) > 1 else 0.0,
    )
    lab.note(judged)
    lab.say(f"After {len(pairs)} pairs, {outcome}: {reason}")
    return judged
