"""How many pairs a confirmation takes, and how much of the budget the search must leave for it."""

import math
from typing import Any

from perwatt.analysis.intervals import can_show
from perwatt.records.settings import Settings, needs_restart, restart_part, settings_key, without
from perwatt.tune.journal import Look
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.space import Space
from perwatt.tune.search.surrogate import Surrogate

FALSE_WINS = 0.05  # at most, over all the looks of a study
FEWEST_PAIRS = 2
USUAL_PAIRS = 4
MOST_FIRST_PAIRS = 12
GROWTH = 1.5  # from one look to the next
LARGE_GAIN = 0.35  # in merit: about 40% more throughput, or 30% less latency
HOPED_GAIN = 0.1  # what to keep time for while there is no leader
CAUTION = 1.7  # times the noise. A search takes some of it for knobs' effects, and a second look is much weaker.
MOST_KEPT = 0.5  # of the budget
SLACK = 1.05  # on estimates of time


def tail_of_look(number: int) -> float:
    """2.5% for a study's first look, which makes its interval a 95% one. The tails of all looks sum to 5%."""
    return FALSE_WINS / (number * (number + 1))


def next_tail(runner: TrialRunner) -> float:
    return tail_of_look(len(runner.journal.all(Look)) + 1)


def pair_s(runner: TrialRunner, recipe: Settings) -> float:
    return SLACK * (runner.run_s({}) + runner.run_s(recipe) + 2 * runner.start_s * bool(restart_part(recipe)))


def first_pairs(runner: TrialRunner, surrogate: Surrogate, space: Space, recipe: Settings) -> tuple[int, bool]:
    """The pairs for a recipe's first look, and whether its gain is large enough to leave the pairing aside."""
    mean, sd = surrogate.gain(space.points([recipe]))
    gain = LARGE_GAIN if surrogate.rescue else float(mean[0] - sd[0])  # A leader's gain is likely overstated.
    return pairs_for(runner, surrogate, gain, bool(restart_part(recipe)))


def pairs_for(runner: TrialRunner, surrogate: Surrogate, gain: float, restarts: bool) -> tuple[int, bool]:
    pair_sd, tail = (
        CAUTION * math.sqrt(2) * (surrogate.goal.noise_sd if restarts else surrogate.goal.run_sd),
        next_tail(runner),
    )
    if restarts and gain >= LARGE_GAIN and can_show(gain, pair_sd, FEWEST_PAIRS, tail, paired=False):
        return FEWEST_PAIRS, True
    enough = (n for n in range(USUAL_PAIRS, MOST_FIRST_PAIRS) if can_show(gain, pair_sd, n, tail, paired=True))
    return next(enough, MOST_FIRST_PAIRS), gain >= LARGE_GAIN


def later_pairs(pairs: int) -> int:
    return math.ceil(pairs * GROWTH)


def proof_s(runner: TrialRunner, surrogate: Surrogate, space: Space, recipe: Settings | None) -> float:
    """The time to keep for confirming this recipe, or one that is yet to be found."""
    if recipe is None:
        restarts = bool(space.restarts.any())
        pairs, each_s = (
            pairs_for(runner, surrogate, HOPED_GAIN, restarts)[0],
            2 * SLACK * (runner.run_s({}) + runner.start_s * restarts),
        )
    else:
        pairs, each_s = first_pairs(runner, surrogate, space, recipe)[0], pair_s(runner, recipe)
    return each_s * max(FEWEST_PAIRS, min(pairs, math.floor(MOST_KEPT * runner.study.budget_s / max(each_s, 1e-9))))


def reserve_s(runner: TrialRunner, surrogate: Surrogate, space: Space, leader: Settings | None) -> float:
    """The time that the search leaves: for the proof, and for undoing each change and measuring it alone."""
    parts_s = 0.0
    if leader and len(leader) > 1:
        tried = {run.key for run in runner.runs}
        for knob, value in leader.items():
            parts = {settings_key(without(leader, knob)), settings_key({knob: value})}
            parts_s += len(parts - tried) * (runner.run_s({}) + runner.start_s * needs_restart(knob))
    one_s, gate_s = proof_s(runner, surrogate, space, leader), runner.gate_s(leader or {})
    # A leader that is close to a limit may fail, and the next one will need a proof of its own.
    if spare := _fallback(runner, surrogate, leader):
        second_s = _fallback_s(runner, surrogate, space, spare)
    else:
        second_s = one_s * (1 - float(surrogate.holds(space.points([leader]))[0] if leader else 1.0) ** 2)
    proofs_s = max(one_s, min(one_s + second_s, MOST_KEPT * runner.study.budget_s))
    return proofs_s + (gate_s and gate_s + runner.start_s) + min(parts_s, 0.15 * runner.study.budget_s)


def next_to_prove(runner: TrialRunner, surrogate: Surrogate, space: Space) -> dict[str, Any] | None:
    """The leader, unless its proof would be the last, and a safer setting is the better bet for that."""
    leader = surrogate.leader()
    if leader is None or (spare := _fallback(runner, surrogate, leader)) is None:
        return leader
    if (
        proof_s(runner, surrogate, space, leader) + _fallback_s(runner, surrogate, space, spare)
        <= SLACK**2 * runner.left_s
    ):
        return leader
    points = space.points([leader, spare])
    # The chance counts twice: it is that of one limit only, and a failure would leave the study with nothing.
    bold, safe = surrogate.gain(points)[0] * surrogate.holds(points, in_proof=True) ** 2
    return leader if bold > safe and not surrogate.rescue else spare


def _fallback(runner: TrialRunner, surrogate: Surrogate, leader: Settings | None) -> dict[str, Any] | None:
    if runner.winner:
        return None  # There is a recipe to fall back on already.
    safe = surrogate.leader(safe=True)
    return None if safe == leader else safe


def _fallback_s(runner: TrialRunner, surrogate: Surrogate, space: Space, spare: Settings) -> float:
    """A later look has a smaller tail, and so needs more pairs."""
    return GROWTH * proof_s(runner, surrogate, space, spare) + runner.start_s
