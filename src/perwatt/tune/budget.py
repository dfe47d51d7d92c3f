"""How many pairs a confirmation takes, and how much of the budget the search must leave for it."""

import math
from typing import Any

from perwatt.analysis.intervals import can_show
from perwatt.records.settings import Settings, needs_restart, restart_part, settings_key, without
from perwatt.tune.belief import Belief
from perwatt.tune.journal import Look
from perwatt.tune.lab import Lab
from perwatt.tune.space import Space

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


def next_tail(lab: Lab) -> float:
    return tail_of_look(len(lab.journal.all(Look)) + 1)


def pair_s(lab: Lab, recipe: Settings) -> float:
    return SLACK * (lab.run_s({}) + lab.run_s(recipe) + 2 * lab.start_s * bool(restart_part(recipe)))


def first_pairs(lab: Lab, belief: Belief, space: Space, recipe: Settings) -> tuple[int, bool]:
    """The pairs for a recipe's first look, and whether its gain is large enough to leave the pairing aside."""
    mean, sd = belief.gain(space.points([recipe]))
    gain = LARGE_GAIN if belief.rescue else float(mean[0] - sd[0])  # A leader's gain is likely overstated.
    return pairs_for(lab, belief, gain, bool(restart_part(recipe)))


def pairs_for(lab: Lab, belief: Belief, gain: float, restarts: bool) -> tuple[int, bool]:
    pair_sd, tail = CAUTION * math.sqrt(2) * (belief.goal.noise_sd if restarts else belief.goal.run_sd), next_tail(lab)
    if restarts and gain >= LARGE_GAIN and can_show(gain, pair_sd, FEWEST_PAIRS, tail, paired=False):
        return FEWEST_PAIRS, True
    enough = (n for n in range(USUAL_PAIRS, MOST_FIRST_PAIRS) if can_show(gain, pair_sd, n, tail, paired=True))
    return next(enough, MOST_FIRST_PAIRS), gain >= LARGE_GAIN


def later_pairs(pairs: int) -> int:
    return math.ceil(pairs * GROWTH)


def proof_s(lab: Lab, belief: Belief, space: Space, recipe: Settings | None) -> float:
    """The time to keep for confirming this recipe, or one that is yet to be found."""
    if recipe is None:
        restarts = bool(space.restarts.any())
        pairs, each_s = (
            pairs_for(lab, belief, HOPED_GAIN, restarts)[0],
            2 * SLACK * (lab.run_s({}) + lab.start_s * restarts),
        )
    else:
        pairs, each_s = first_pairs(lab, belief, space, recipe)[0], pair_s(lab, recipe)
    return each_s * max(FEWEST_PAIRS, min(pairs, math.floor(MOST_KEPT * lab.study.budget_s / max(each_s, 1e-9))))


def reserve_s(lab: Lab, belief: Belief, space: Space, leader: Settings | None) -> float:
    """The time that the search leaves: for the proof, and for undoing each change and measuring it alone."""
    parts_s = 0.0
    if leader and len(leader) > 1:
        tried = {run.key for run in lab.runs}
        for knob, value in leader.items():
            parts = {settings_key(without(leader, knob)), settings_key({knob: value})}
            parts_s += len(parts - tried) * (lab.run_s({}) + lab.start_s * needs_restart(knob))
    one_s, gate_s = proof_s(lab, belief, space, leader), lab.gate_s(leader or {})
    # A leader that is close to a limit may fail, and the next one will need a proof of its own.
    if spare := _fallback(lab, belief, leader):
        second_s = _fallback_s(lab, belief, space, spare)
    else:
        second_s = one_s * (1 - float(belief.holds(space.points([leader]))[0] if leader else 1.0) ** 2)
    proofs_s = max(one_s, min(one_s + second_s, MOST_KEPT * lab.study.budget_s))
    return proofs_s + (gate_s and gate_s + lab.start_s) + min(parts_s, 0.15 * lab.study.budget_s)


def next_to_prove(lab: Lab, belief: Belief, space: Space) -> dict[str, Any] | None:
    """The leader, unless its proof would be the last, and a safer setting is the better bet for that."""
    leader = belief.leader()
    if leader is None or (spare := _fallback(lab, belief, leader)) is None:
        return leader
    if proof_s(lab, belief, space, leader) + _fallback_s(lab, belief, space, spare) <= SLACK**2 * lab.left_s:
        return leader
    points = space.points([leader, spare])
    # The chance counts twice: it is that of one limit only, and a failure would leave the study with nothing.
    bold, safe = belief.gain(points)[0] * belief.holds(points, in_proof=True) ** 2
    return leader if bold > safe and not belief.rescue else spare


def _fallback(lab: Lab, belief: Belief, leader: Settings | None) -> dict[str, Any] | None:
    if lab.winner:
        return None  # There is a recipe to fall back on already.
    safe = belief.leader(safe=True)
    return None if safe == leader else safe


def _fallback_s(lab: Lab, belief: Belief, space: Space, spare: Settings) -> float:
    """A later look has a smaller tail, and so needs more pairs."""
    return GROWTH * proof_s(lab, belief, space, spare) + lab.start_s
