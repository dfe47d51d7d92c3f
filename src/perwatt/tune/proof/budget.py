"""How many pairs a confirmation takes, and how much of the budget the search must leave for it."""

import math
from typing import Any

from perwatt.analysis.intervals import can_show
from perwatt.knobs.families import needs_restart
from perwatt.records.settings import Settings, settings_key, without
from perwatt.results.journal import Look
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.headroom import headroom_s
from perwatt.tune.runner import SLACK, TrialRunner

FALSE_WINS = 0.05  # at most, over all the looks of a study
FEWEST_PAIRS = 2  # an interval needs two
USUAL_PAIRS = 4  # With fewer, Student's t is so wide that a further pair pays for itself.
LEVELLED_PAIRS = 3  # Where a side is a run at each level, a pair costs more and is less noisy.
MOST_FIRST_PAIRS = 12  # Beyond this, it is cheaper to see how the first look goes.
GROWTH = 1.5  # from one look to the next
LARGE_GAIN = 0.35  # in score: about 40% more throughput, or 30% less latency
HOPED_GAIN = 0.1  # what to keep time for while there is no leader
CAUTION = 1.7  # times the noise. A search takes some of it for knobs' effects, and a second look is much weaker.
MOST_FOR_PROOFS = 0.5  # of the budget: a proof is worth nothing if the search has had no time to find a leader
MOST_FOR_PARTS = 0.15  # of the budget: they only explain


def tail_of_look(number: int) -> float:
    """2.5% for a study's first look, which makes its interval a 95% one. The tails of all looks sum to 5%."""
    return FALSE_WINS / (number * (number + 1))


def next_tail(runner: TrialRunner) -> float:
    return tail_of_look(len(runner.journal.all(Look)) + 1)


def pair_s(runner: TrialRunner, recipe: Settings) -> float:
    runs_s = runner.run_s({}, in_proof=True) + runner.run_s(recipe, in_proof=True)
    return SLACK * (runs_s + (runner.starts.of({}) + runner.starts.of(recipe) if runner.restarts(recipe) else 0))


def first_pairs(surrogate: Surrogate, recipe: Settings) -> tuple[int, bool]:
    """The pairs for a recipe's first look, and whether its gain is large enough to leave the pairing aside."""
    mean, sd = surrogate.gain_of(recipe)
    gain = LARGE_GAIN if surrogate.rescue else mean - sd  # A leader's gain is likely overstated.
    return _pairs_for(surrogate, gain, surrogate.runner.restarts(recipe)), gain >= LARGE_GAIN


def later_pairs(pairs: int) -> int:
    return math.ceil(pairs * GROWTH)


def proof_s(surrogate: Surrogate, recipe: Settings | None) -> float:
    """The time to keep for confirming this recipe, or one that is yet to be found."""
    runner = surrogate.runner
    if recipe is None:
        restarts = bool(surrogate.space.restarts.any())
        pairs = _pairs_for(surrogate, HOPED_GAIN, restarts)
        each_s = 2 * SLACK * (runner.run_s({}, in_proof=True) + (runner.starts.of({}) if restarts else 0))
    else:
        pairs, each_s = first_pairs(surrogate, recipe)[0], pair_s(runner, recipe)
    affordable = math.floor(MOST_FOR_PROOFS * runner.study.budget_s / max(each_s, 1e-9))
    return each_s * max(FEWEST_PAIRS, min(pairs, affordable))


def reserve_s(surrogate: Surrogate, leader: Settings | None) -> float:
    """The time that the search leaves: for the proof, and for undoing each change and measuring it alone."""
    runner, parts_s = surrogate.runner, 0.0
    if leader and len(leader) > 1:
        for knob, value in leader.items():
            parts = {settings_key(without(leader, knob)), settings_key({knob: value})} - surrogate.faults.measured
            parts_s += len(parts) * (runner.trial_s if needs_restart(knob) else runner.run_s({}))
    one_s, gate_s = proof_s(surrogate, leader), runner.gate_s(leader or {})
    # A leader that is close to a limit may fail, and the next one will need a proof of its own.
    if spare := _fallback(surrogate, leader):
        second_s = _fallback_s(surrogate, spare)
    else:
        second_s = one_s * (1 - float(surrogate.holds(surrogate.space.points([leader]))[0]) ** 2) if leader else 0.0
    proofs_s = max(one_s, min(one_s + second_s, MOST_FOR_PROOFS * runner.study.budget_s))
    after_s = headroom_s(runner) + min(parts_s, MOST_FOR_PARTS * runner.study.budget_s)
    return proofs_s + (gate_s + runner.start_s if gate_s else 0) + after_s


def search_time_s(surrogate: Surrogate) -> tuple[float, float]:
    """The time that the search may take: for a whole grid, and for its next trial."""
    runner, leader = surrogate.runner, surrogate.leader()
    spare_s = runner.left_s - reserve_s(surrogate, leader)
    # Where there is nothing that could be proved, there is nothing to keep time for.
    provable = leader is not None and runner.left_s >= FEWEST_PAIRS * pair_s(runner, leader)
    return spare_s, spare_s if provable else runner.left_s


def next_to_prove(surrogate: Surrogate) -> dict[str, Any] | None:
    """The leader, unless its proof would be the last, and a safer setting is the better bet for that."""
    leader = surrogate.leader()
    if leader is None or (spare := _fallback(surrogate, leader)) is None:
        return leader
    if proof_s(surrogate, leader) + _fallback_s(surrogate, spare) <= SLACK**2 * surrogate.runner.left_s:
        return leader
    points = surrogate.space.points([leader, spare])
    # The chance counts twice: it is that of one limit only, and a failure would leave the study with nothing.
    bold, safe = surrogate.gain(points)[0] * surrogate.holds(points, in_proof=True) ** 2
    return leader if bold > safe and not surrogate.rescue else spare


def _pairs_for(surrogate: Surrogate, gain: float, restarts: bool) -> int:
    pair_sd = CAUTION * math.sqrt(2) * (surrogate.goal.noise_sd if restarts else surrogate.goal.run_sd)
    tail = next_tail(surrogate.runner)
    if restarts and gain >= LARGE_GAIN and can_show(gain, pair_sd, FEWEST_PAIRS, tail, paired=False):
        return FEWEST_PAIRS
    usual = USUAL_PAIRS if surrogate.runner.day is None else LEVELLED_PAIRS
    enough = (n for n in range(usual, MOST_FIRST_PAIRS) if can_show(gain, pair_sd, n, tail, paired=True))
    return next(enough, MOST_FIRST_PAIRS)


def _fallback(surrogate: Surrogate, leader: Settings | None) -> dict[str, Any] | None:
    if surrogate.runner.winner:
        return None  # There is a recipe to fall back on already.
    safe = surrogate.leader(safe=True)
    return None if safe == leader else safe


def _fallback_s(surrogate: Surrogate, spare: Settings) -> float:
    """A later look has a smaller tail, and so needs more pairs."""
    return GROWTH * proof_s(surrogate, spare) + surrogate.runner.start_s
