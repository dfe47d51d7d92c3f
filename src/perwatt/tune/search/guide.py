"""Keeps the simulator fitted to the runs, and decides which settings it forecasts. It never touches the real rig."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.score import lead
from perwatt.records.settings import Settings, settings_key, without_defaults
from perwatt.tune.budget import Budget
from perwatt.tune.history import History
from perwatt.tune.model.gp import OWN_ERROR
from perwatt.tune.model.prior import Forecasts
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.search.acquisition import constrained_improvement, needs_no_restart
from perwatt.tune.search.simulator import FittedSimulator
from perwatt.tune.space import Floats

CPU_SHARE = 0.1  # The forecasts before a trial may take this share of a start and a run.
PRIOR_LOG_ODDS = 1.5  # that the simulator is of use, before any trial
REFIT_ERROR = 0.12  # in score, which is three times the noise of a difference between two runs
MAX_REFITS, REFIT_RUNS = 3, 3  # Each refit makes all the forecasts stale.
VIOLATION_PENALTY = 0.5  # the weight of the worst violation of a limit, against the gain


class Guide:
    """A forecast costs a simulated run, so they are kept from one trial to the next."""

    def __init__(self, history: History, simulator: FittedSimulator, clock: Callable[[], float]) -> None:
        self._space, self._companions = history.space, history.plan.companions
        self._fitted_paces = {*history.plan.paces, *history.plan.with_pace}
        self._simulator, self._clock = simulator, clock
        self._metrics = list(dict.fromkeys([history.goal, *(limit.metric for limit in history.searched_limits)]))
        self._fitted_after = [1]  # how many runs there were at each fit of the simulator
        self._forget()

    def forecasts(self, history: History, budget: Budget) -> Forecasts | None:
        """Forecasts around the baseline and the most promising settings, or None while the runs contradict them."""
        self._space = history.space  # It grows as paces are fitted.
        until_s = self._clock() + CPU_SHARE * budget.trial_s
        self._add([{}, *(run.settings for run in history.runs)])
        self._refit_if_wrong(history)
        self._add_neighbours({}, until_s)
        surrogate = Surrogate(history, self._forecasts())
        if surrogate.goal.neg_log_posterior - PRIOR_LOG_ODDS >= Surrogate(history).goal.neg_log_posterior:
            return None
        while any(self._add_neighbours(centre, until_s) for centre in self._promising(surrogate, budget)):
            surrogate = Surrogate(history, self._forecasts())
        return self._forecasts()

    def _promising(self, surrogate: Surrogate, budget: Budget) -> list[dict[str, Any]]:
        """The best setting, the best without a restart, and the best that one more change might bring within limits."""
        known = [settings for settings, _ in self._known.values()]
        points = self._space.points(known)
        improvement = constrained_improvement(surrogate, points, surrogate.incumbent())
        penalized = surrogate.gain(points)[0] - VIOLATION_PENALTY * surrogate.violation(points)
        scores = improvement, improvement * needs_no_restart(budget, points), penalized
        return [known[int(np.argmax(score))] for score in scores]

    def _refit_if_wrong(self, history: History) -> None:
        """Refit after a run that was far from its forecast. A baseline alone can't show what a low clock costs."""
        baseline, last = history.runs[0], history.runs[-1]
        if len(history.runs) == self._fitted_after[-1] or len(self._fitted_after) > MAX_REFITS:
            return
        if last.key not in self._known:
            return
        measured = np.array([lead(metric, baseline.summary, last.summary) for metric in self._metrics], dtype=float)
        forecast = self._known[last.key][1]
        if (np.abs(measured - forecast) > REFIT_ERROR + OWN_ERROR * np.abs(forecast)).any():
            recent = [run for run in history.runs[1:] if not run.cut and run.against is None][-REFIT_RUNS:]
            self._simulator.fit([baseline, *(replace(run, settings=self._modelled(run.settings)) for run in recent)])
            self._fitted_after.append(len(history.runs))
            self._forget()
            self._add([{}, *(run.settings for run in history.runs)])

    def _forget(self) -> None:
        self._scores: dict[str, Floats] = {}  # by the key of the modelled part of the settings
        self._known: dict[str, tuple[dict[str, Any], Floats]] = {}  # settings and their gains, the baseline first
        self._centres: set[str] = set()  # the settings whose neighbours are all known

    def _forecasts(self) -> Forecasts:
        settings, gains = zip(*self._known.values(), strict=True)
        by_metric = dict(zip(self._metrics, np.array(gains).T, strict=True))
        unmodelled = [
            np.array([not self._simulator.models(knob, value) for value in values])
            for knob, values in self._space.values.items()
        ]
        return Forecasts(self._space.points(settings), by_metric, unmodelled, self._simulator.is_accurate)

    def _add_neighbours(self, centre: Settings, until_s: float) -> bool:
        """Forecast each setting that is one change away. Returns False if that was done before, or time ran out."""
        if (key := settings_key(centre)) in self._centres:
            return False
        singles = [{knob: value} for knob, values in self._space.values.items() for value in values]
        singles = [single for single in singles if not single.keys() & self._fitted_paces]
        for change in (*self._companions, *singles):
            if self._clock() > until_s:
                return False
            neighbour = self._space.active(without_defaults({**centre, **change}))
            if self._space.refusal(neighbour) is None:
                self._add([neighbour])
        self._centres.add(key)
        return True

    def _add(self, many: Iterable[Settings]) -> None:
        for settings in many:
            if settings_key(settings) in self._known:
                continue
            modelled = self._modelled(settings)
            if (key := settings_key(modelled)) not in self._scores:
                self._scores[key] = self._simulator.scores(modelled, self._metrics)
            gains = self._scores[key] - self._scores[settings_key({})]
            if not settings or not np.isnan(gains[0]):
                self._known[settings_key(settings)] = dict(settings), np.nan_to_num(gains)

    def _modelled(self, settings: Settings) -> dict[str, Any]:
        return {knob: value for knob, value in settings.items() if self._simulator.models(knob, value)}
