"""How many pairs of runs a proof takes, and how much of the budget the search must leave for it."""

import math
from typing import Any

from perwatt.analysis.intervals import can_show
from perwatt.knobs.families import needs_restart, restart_part
from perwatt.knobs.pace import server_pace_s
from perwatt.records.settings import Settings, settings_key, without
from perwatt.results.journal import InterimTest
from perwatt.tune.budget import TIME_MARGIN, Budget
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.headroom import headroom_s

FALSE_WIN_RATE = 0.05  # at most, over all the interim tests of a study
MIN_PAIRS = 2  # An interval needs two.
USUAL_PAIRS = 4  # With fewer, Student's t is so wide that a further pair pays for itself.
PAIRS_WITH_LEVELS = 3  # Where each side is a run at every level of load, a pair costs more and is less noisy.
MAX_FIRST_PAIRS = 12  # Beyond this, it is cheaper to see how the first test goes.
GROWTH = 1.5  # of the pairs, from one test to the next
LARGE_GAIN = 0.35  # in score: about 40% more throughput, or 30% less latency
ASSUMED_GAIN = 0.1  # While there is no leader, time is kept to prove a gain of this size.
NOISE_MARGIN = 1.7  # The search mistakes some noise for the effects of knobs, and a second test is much weaker.
MAX_PROOF_SHARE = 0.5  # of the budget. A proof is worth nothing if the search had no time to find a leader.
MAX_PARTS_SHARE = 0.15  # of the budget. Measuring the parts only explains the recipe.


def tail_of_test(number: int) -> float:
    """The tail is 2.5% for a study's first test, which gives a 95% interval. The tails of all tests sum to 5%."""
    return FALSE_WIN_RATE / (number * (number + 1))


def next_tail(history: History) -> float:
    return tail_of_test(len(history.all(InterimTest)) + 1)


def proof_restarts(recipe: Settings) -> bool:
    """Whether the recipe, as it is deployed, needs another start than the user's own server."""
    return bool(restart_part(recipe)) or server_pace_s(recipe) is not None


def pair_s(budget: Budget, recipe: Settings) -> float:
    runs_s = budget.run_s({}, in_proof=True) + budget.run_s(recipe, in_proof=True)
    return TIME_MARGIN * (runs_s + (budget.start_s({}) + budget.start_s(recipe) if proof_restarts(recipe) else 0))


def first_pairs(surrogate: Surrogate, recipe: Settings) -> tuple[int, bool]:
    """The pairs for a recipe's first test, and whether its gain is large enough for an unpaired test."""
    mean, sd = surrogate.gain_of(recipe)
    gain = LARGE_GAIN if surrogate.baseline_breaks_slo else mean - sd  # A leader's gain is likely overstated.
    return _pairs_for(surrogate, gain, proof_restarts(recipe)), gain >= LARGE_GAIN


def later_pairs(pairs: int) -> int:
    return math.ceil(pairs * GROWTH)


def proof_s(surrogate: Surrogate, budget: Budget, recipe: Settings | None) -> float:
    """The time to keep for proving this recipe, or one that is yet to be found."""
    if recipe is None:
        restarts = bool(surrogate.space.restarts.any())
        pairs = _pairs_for(surrogate, ASSUMED_GAIN, restarts)
        each_s = 2 * TIME_MARGIN * (budget.run_s({}, in_proof=True) + (budget.start_s({}) if restarts else 0))
    else:
        pairs, each_s = first_pairs(surrogate, recipe)[0], pair_s(budget, recipe)
    affordable = math.floor(MAX_PROOF_SHARE * surrogate.history.budget_s / max(each_s, 1e-9))
    return each_s * max(MIN_PAIRS, min(pairs, affordable))


def reserve_s(surrogate: Surrogate, budget: Budget, leader: Settings | None) -> float:
    """The time that the search leaves for the gate, the proof, the headroom and the recipe's parts."""
    budget_s, parts_s = surrogate.history.budget_s, 0.0
    if leader and len(leader) > 1:
        for knob, value in leader.items():
            parts = {settings_key(without(leader, knob)), settings_key({knob: value})} - surrogate.faults.measured
            parts_s += len(parts) * (budget.trial_s if needs_restart(knob) else budget.run_s({}))
    first_s, gate_s, second_s = proof_s(surrogate, budget, leader), budget.gate_s(leader or {}), 0.0
    # A leader that is close to a limit may fail, and the next one will need a proof of its own.
    if fallback := _fallback(surrogate, leader):
        second_s = _fallback_s(surrogate, budget, fallback)
    elif leader:
        second_s = first_s * (1 - float(surrogate.feasibility(surrogate.space.points([leader]))[0]) ** 2)
    proofs_s = max(first_s, min(first_s + second_s, MAX_PROOF_SHARE * budget_s))
    after_s = headroom_s(budget) + min(parts_s, MAX_PARTS_SHARE * budget_s)
    return proofs_s + (gate_s + budget.cold_start_s if gate_s else 0) + after_s


def search_time_s(surrogate: Surrogate, budget: Budget) -> tuple[float, float]:
    """The time that the search may take for a whole grid, and for its next trial."""
    leader = surrogate.leader()
    spare_s = budget.left_s - reserve_s(surrogate, budget, leader)
    # While nothing could be proved, there is nothing to keep time for.
    provable = _is_provable(budget, leader) or _is_provable(budget, _fallback(surrogate, leader))
    return spare_s, spare_s if provable else budget.left_s


def next_to_prove(surrogate: Surrogate, budget: Budget) -> dict[str, Any] | None:
    """The leader, unless there is time for only one more proof and a safer setting is the better bet."""
    leader = surrogate.leader()
    if leader is None or (fallback := _fallback(surrogate, leader)) is None:
        return leader
    if proof_s(surrogate, budget, leader) + _fallback_s(surrogate, budget, fallback) <= TIME_MARGIN**2 * budget.left_s:
        return leader
    if not _is_provable(budget, leader):
        return fallback
    points = surrogate.space.points([leader, fallback])
    # The chance is squared, because it covers one limit only and a failure would leave the study with nothing.
    bold, safe = surrogate.gain(points)[0] * surrogate.feasibility(points, in_proof=True) ** 2
    return leader if bold > safe and not surrogate.baseline_breaks_slo else fallback


def _is_provable(budget: Budget, recipe: Settings | None) -> bool:
    return recipe is not None and budget.left_s >= MIN_PAIRS * pair_s(budget, recipe)


def _pairs_for(surrogate: Surrogate, gain: float, restarts: bool) -> int:
    pair_sd = NOISE_MARGIN * math.sqrt(2) * (surrogate.goal.noise_sd if restarts else surrogate.goal.run_sd)
    tail = next_tail(surrogate.history)
    if restarts and gain >= LARGE_GAIN and can_show(gain, pair_sd, MIN_PAIRS, tail, paired=False):
        return MIN_PAIRS
    usual = USUAL_PAIRS if surrogate.history.day is None else PAIRS_WITH_LEVELS
    enough = (n for n in range(usual, MAX_FIRST_PAIRS) if can_show(gain, pair_sd, n, tail, paired=True))
    return next(enough, MAX_FIRST_PAIRS)


def _fallback(surrogate: Surrogate, leader: Settings | None) -> dict[str, Any] | None:
    """A safer setting to prove if the leader fails. A study that has won already needs none."""
    safe = None if surrogate.history.winner else surrogate.leader(safe=True)
    return None if safe == leader else safe


def _fallback_s(surrogate: Surrogate, budget: Budget, fallback: Settings) -> float:
    """A later test has a smaller tail, and so needs more pairs."""
    return GROWTH * proof_s(surrogate, budget, fallback) + budget.cold_start_s
