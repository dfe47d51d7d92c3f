"""Choose among the settings that the simulator has forecast, with those forecasts as the model's prior mean."""

import numpy as np

from perwatt.tune.budget import TIME_MARGIN
from perwatt.tune.model.faults import MAX_RISK
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.search.acquisition import constrained_improvement, costs_s, needs_no_restart
from perwatt.tune.search.state import Choice, SearchState

GAIN_FOR_A_START = 0.5  # of min_gain: the smallest predicted gain that is worth a restart
IMPROVEMENT_FOR_A_RUN = 0.25  # of min_gain: the smallest expected improvement that is worth a run
MIN_FEASIBILITY = 0.2


def best_forecast(state: SearchState) -> Choice:
    """The forecast setting with the highest expected improvement per second, if any is worth a trial."""
    history, forecasts = state.history, state.forecasts
    if forecasts is None:
        return None
    surrogate, points = Surrogate(history, forecasts), forecasts.points
    incumbent, tried = surrogate.incumbent(), history.space.points(r.settings for r in history.runs)
    improvement = constrained_improvement(surrogate, points, incumbent)
    worth_a_run = improvement >= IMPROVEMENT_FOR_A_RUN * surrogate.min_gain
    worth_a_start = surrogate.gain(points, over=incumbent)[0] >= GAIN_FOR_A_START * surrogate.min_gain
    worth_a_start |= surrogate.baseline_breaks_slo
    for knob, unmodelled in enumerate(forecasts.unmodelled):
        worth_a_start |= unmodelled[points[:, knob]] & ~np.isin(points[:, knob], tried[:, knob])
    if history.study.knobs:  # The user's knobs will get starts in any case, and are best tried beside what has helped.
        worth_a_start |= worth_a_run
    risk, cost_s = surrogate.faults.risk(points), costs_s(state.budget, points)
    allowed = np.where(needs_no_restart(state.budget, points), worth_a_run, worth_a_start)
    allowed &= (surrogate.feasibility(points) >= MIN_FEASIBILITY) & (risk < MAX_RISK)
    allowed &= TIME_MARGIN * cost_s <= state.spare_s
    return state.best_new(points, improvement * (1 - risk) / cost_s, allowed)
