"""The next trial by the simulator's lights, for as long as the runs bear it out. It only orders the trials."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.merit import lead, merit_of
from perwatt.records.settings import Settings, settings_key, without_defaults
from perwatt.tune.model.faults import HOPELESS_RISK
from perwatt.tune.model.gp import Floats, chance_above, expected_excess
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import KNEE, TAIL_NOISE, Surrogate, run_merit
from perwatt.tune.runner import SLACK, TrialRunner
from perwatt.tune.search.explore import CHANGE_COST, Choice, is_new, trial_costs_s
from perwatt.tune.search.forecast import IGNORED, TRUSTED, Corrected, Errors, Forecasts
from perwatt.tune.search.twin import CLOSE, Twin, twin_of

THINKING_SHARE = 0.1  # of a start and a run, for the forecasts before each trial
BENEFIT_OF_DOUBT = 1.5  # the logarithm of the odds that the simulator is of use, before any trial
WORTH_A_START = 0.5  # of min_gain: the least gain that it must see, where it can see
WORTH_A_RUN = 0.25  # of min_gain: the least expected gain of a trial on the engine that is up
FAIR_HOPE = 0.2  # the least chance of keeping the limits that is worth a trial
SURPRISE = 0.12  # in merit: three times the noise of a difference between two runs
MOST_MATCHES, MATCHED_RUNS = 3, 3  # Each match makes all the forecasts stale.
MENDABLE = 0.5  # A search among forecasts also goes on from the best gain less this share of its worst breach.


class Prospects(NamedTuple):
    """Of each setting that has a forecast."""

    gain: Floats  # over the best that has been measured
    promise: Floats  # the expected gain within the limits; the chance of keeping them, while nothing does
    holds: Floats
    slack: Floats  # of the tightest limit


class Guide:
    def __init__(self, runner: TrialRunner, space: Space, twin: Twin) -> None:
        self._runner, self._space, self._twin = runner, space, twin
        self._figures = list(dict.fromkeys([runner.goal, *(limit.figure for limit in runner.limits)]))
        self._unseen = [
            np.array([not twin.sees(knob, value) for value in values]) for knob, values in space.values.items()
        ]
        self._simulated: dict[str, Floats] = {}
        self._pool: dict[str, tuple[dict[str, Any], Floats]] = {}  # the baseline first
        self._widened: set[str] = set()
        self._matched = [1]  # how many runs there were each time that the twin was matched
        self.trusted = True

    @property
    def sure(self) -> bool:
        """It gives the baseline so well, and every trial so far, that what it sees no gain in may be left out."""
        return self.trusted and self._twin.misfit < CLOSE

    def choose(self, surrogate: Surrogate, spare_s: float) -> Choice:
        """None where it has been shown wrong, or sees nothing more that is worth a trial."""
        runner, space = self._runner, self._space
        until_s = runner.rig.now_s() + THINKING_SHARE * runner.trial_s
        self._learn()
        self._widen({}, until_s)
        trusted, ignored = (self._corrected(surrogate, runner.goal, errors) for errors in (TRUSTED, IGNORED))
        self.trusted = trusted.log_likelihood + BENEFIT_OF_DOUBT > ignored.log_likelihood
        if not self.trusted:
            return None
        while True:
            pool, seen = [settings for settings, _ in self._pool.values()], self._prospects(surrogate)
            points = space.points(pool)
            cost_s, is_up = trial_costs_s(runner, space, points)
            views = (seen.promise, seen.promise * is_up, seen.gain + MENDABLE * np.minimum(seen.slack, 0))
            if not any(self._widen(pool[int(np.argmax(view))], until_s) for view in views):
                break
        tried = space.points(run.settings for run in runner.runs)
        blind = [unseen[points[:, k]] & ~np.isin(points[:, k], tried[:, k]) for k, unseen in enumerate(self._unseen)]
        sees_gain = (seen.gain >= WORTH_A_START * surrogate.min_gain) | surrogate.rescue
        for_a_start = sees_gain | np.any(blind, axis=0)
        worthwhile = np.where(is_up, seen.promise >= WORTH_A_RUN * surrogate.min_gain, for_a_start)
        risk = surrogate.faults.risk(points)
        hopeful = (seen.holds >= FAIR_HOPE) & (risk < HOPELESS_RISK)
        (places,) = np.nonzero(worthwhile & hopeful & (SLACK * cost_s <= spare_s))
        score = (seen.promise * (1 - risk) / np.maximum(cost_s, 1e-9))[places]
        ranked = (pool[place] for place in places[np.argsort(-score, kind="stable")])
        return next((settings for settings in ranked if is_new(surrogate, settings)), None)

    def _learn(self) -> None:
        """Match the twin again after a run that surprised it: a baseline alone can't show what a low clock costs."""
        runs, twin = self._runner.runs, self._twin
        self._add([{}, *(run.settings for run in runs)])
        last = runs[-1]
        if len(runs) == self._matched[-1] or len(self._matched) > MOST_MATCHES or last.key not in self._pool:
            return
        measured = np.array([lead(figure, runs[0].summary, last.summary) for figure in self._figures], dtype=float)
        forecast = self._pool[last.key][1]
        if (np.abs(measured - forecast) > SURPRISE + TRUSTED.whole * np.abs(forecast)).any():
            whole = [run for run in runs[1:] if not run.cut and run.against is None]
            twin.match([runs[0], *(replace(run, settings=self._seen(run.settings)) for run in whole[-MATCHED_RUNS:])])
            self._matched.append(len(runs))
            self._simulated, self._pool, self._widened = {}, {}, set()
            self._add([{}, *(run.settings for run in runs)])

    def _seen(self, settings: Settings) -> dict[str, Any]:
        return {knob: value for knob, value in settings.items() if self._twin.sees(knob, value)}

    def _widen(self, centre: Settings, until_s: float) -> bool:
        """Forecast each setting one move away. Returns False if that has been done, or there is no time for it."""
        if (key := settings_key(centre)) in self._widened:
            return False
        singles = [{knob: value} for knob, values in self._space.values.items() for value in values]
        for move in (*self._runner.plan.companions, *singles):
            if self._runner.rig.now_s() > until_s:
                return False
            near = self._space.active(without_defaults({**centre, **move}))
            if self._space.refusal(near) is None:
                self._add([near])
        self._widened.add(key)
        return True

    def _add(self, many: Iterable[Settings]) -> None:
        for settings in many:
            seen = self._seen(settings)
            if (key := settings_key(seen)) not in self._simulated:
                self._simulated[key] = self._twin.merits(seen, self._figures)
            merits = self._simulated[key] - self._simulated[settings_key({})]
            if not settings or not np.isnan(merits[0]):
                self._pool.setdefault(settings_key(settings), (dict(settings), np.nan_to_num(merits)))

    def _forecasts(self, keys: Iterable[str], figure: str) -> Forecasts:
        rows, column = [self._pool[key] for key in keys], self._figures.index(figure)
        points = self._space.points(settings for settings, _ in rows)
        return Forecasts(points, self._squeezed(np.array([merits[column] for _, merits in rows]), figure))

    def _squeezed(self, merits: Floats, figure: str) -> Floats:
        """How far a disaster goes says little, and no more does the room under a limit."""
        squeezed: Floats = KNEE * np.arcsinh(merits / KNEE)
        return np.where(merits > 0, merits, squeezed) if figure == self._runner.goal else squeezed

    def _corrected(self, surrogate: Surrogate, figure: str, errors: Errors) -> Corrected:
        runner = self._runner
        zero = merit_of(runner.baseline, figure) or 0.0
        known = {i: run_merit(run, figure) for i, run in enumerate(runner.runs) if run.key in self._pool}
        known = {i: merit for i, merit in known.items() if merit is not None}
        runs = self._forecasts((runner.runs[i].key for i in known), figure)
        measured = self._squeezed(np.array(list(known.values()), dtype=float) - zero, figure)
        every = self._forecasts(self._pool, figure)
        alone = (every.points != 0).sum(axis=1) == 1
        effects = np.array([np.abs(every.merits[alone & (column != 0)]).max(initial=0) for column in every.points.T])
        noise_sd = surrogate.goal.noise_sd if figure == runner.goal else max(surrogate.goal.noise_sd, TAIL_NOISE)
        misses = measured - runs.merits if errors is TRUSTED else measured
        return Corrected(self._space, self._unseen, effects, errors, runs, misses, noise_sd)

    def _prospects(self, surrogate: Surrogate) -> Prospects:
        runner, keys = self._runner, list(self._pool)
        holds, slack = np.ones(len(keys)), np.full(len(keys), np.inf)
        for limit in runner.limits:
            if (baseline := merit_of(runner.baseline, limit.figure)) is None:
                continue
            model = self._corrected(surrogate, limit.figure, TRUSTED)
            mean, sd = model.predict(self._forecasts(keys, limit.figure), less=0)
            room = mean - self._squeezed(np.array(limit.floor(baseline) - baseline), limit.figure)
            holds, slack = np.minimum(holds, chance_above(room, sd)), np.minimum(slack, room)
        model, every = self._corrected(surrogate, runner.goal, TRUSTED), self._forecasts(keys, runner.goal)
        sound = np.isin(keys, [settings_key(settings) for settings in ({}, *surrogate.candidates)]) & (holds >= 0.5)
        best = int(np.argmax(np.where(sound, model.predict(every, less=0)[0], -np.inf)))
        gain, sd = model.predict(every, less=best)
        changes = (every.points != 0).sum(axis=1)
        promise = expected_excess(gain - CHANGE_COST * (changes - changes[best]), sd) if sound.any() else 1.0
        return Prospects(gain, promise * holds, holds, slack)


def guide_for(runner: TrialRunner, space: Space) -> Guide | None:
    twin = twin_of(runner) if space.knobs else None
    return Guide(runner, space, twin) if twin else None
