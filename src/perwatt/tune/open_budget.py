"""Simulated time is nearly free, so a simulated study that was given no budget goes on until its verdict is settled."""

from perwatt.records.reasons import Unproved, Untried
from perwatt.records.study import DEFAULT_BUDGET_S
from perwatt.results.journal import Ended, Journal
from perwatt.tune.budget import Budget
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.verdict import conclude
from perwatt.tune.trials import trials_of

MAX_REAL_S = 300.0


def opening_budget_s(journal: Journal) -> float:
    """The default, or on a resume the budget that the study had grown to."""
    ended = journal.last(Ended)
    return ended.budget_s if ended and ended.budget_s > DEFAULT_BUDGET_S else _doubled_to(journal.spent_s)


def grown_budget_s(budget: Budget, real_s: float) -> float | None:
    """A larger budget, unless the verdict is settled or it would take too long. `real_s` is the time taken so far."""
    history, needed_s = budget.history, 0.0
    if history.runs:
        surrogate = Surrogate(history)
        _, conclusion = conclude(surrogate, budget, trials_of(surrogate))
        if not isinstance(conclusion, Unproved | Untried) or conclusion.budget_s is None:
            return None
        needed_s = conclusion.budget_s
    grown_s = _doubled_to(max(needed_s, history.budget_s + 1))
    return grown_s if real_s * grown_s <= MAX_REAL_S * budget.spent_s else None


def _doubled_to(needed_s: float) -> float:
    budget_s = DEFAULT_BUDGET_S
    while budget_s < needed_s:
        budget_s *= 2
    return budget_s
