"""Which settings to try next. It is a pure function of what has been measured and of the time that is left."""

from collections.abc import Callable

from perwatt.tune.budget import Budget
from perwatt.tune.history import History
from perwatt.tune.model.prior import Forecasts
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.sizing import search_time_s
from perwatt.tune.search.explore import best_expected_improvement, leading_live_knobs
from perwatt.tune.search.flat import flat_latency_trial
from perwatt.tune.search.grid import whole_grid
from perwatt.tune.search.guided import best_forecast
from perwatt.tune.search.planned import named_values_after_a_win, planned_combinations, planned_paces
from perwatt.tune.search.repeat import repeat_contender, repeat_when_time_is_short
from perwatt.tune.search.screen import screen_flags
from perwatt.tune.search.state import ALONE, Choice, OtherLanes, SearchState

# The ways to choose a trial, in the order in which they are asked. The first that returns settings decides.
STRATEGIES: list[Callable[[SearchState], Choice]] = [
    planned_paces,
    flat_latency_trial,
    whole_grid,
    named_values_after_a_win,
    repeat_when_time_is_short,
    best_forecast,
    leading_live_knobs,
    planned_combinations,
    screen_flags,
    best_expected_improvement,
    repeat_contender,
]


def propose(
    history: History, budget: Budget, forecasts: Forecasts | None = None, other_lanes: OtherLanes = ALONE
) -> Choice:
    """The next trial, or None once only the time for the proof is left, or nothing is left to learn."""
    state = _state(history, budget, forecasts, other_lanes)
    return next((settings for strategy in STRATEGIES if (settings := strategy(state)) is not None), None)


def skipped_on_forecast(history: History, budget: Budget, forecasts: Forecasts | None) -> list[str]:
    """Once the search has ended: the knobs that had time for a trial, but in which the simulator saw no gain."""
    state = _state(history, budget, forecasts, ALONE)
    return history.untried_knobs() if state.simulator_suffices and budget.trial_s < state.spare_s else []


def _state(history: History, budget: Budget, forecasts: Forecasts | None, other_lanes: OtherLanes) -> SearchState:
    surrogate = Surrogate(history)
    return SearchState(history, budget, surrogate, forecasts, other_lanes, *search_time_s(surrogate, budget))
