"""The next trial by the simulator's lights, for as long as the runs bear it out. It only orders the trials."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.score import lead, score_of
from perwatt.records.metric import Metric
from perwatt.records.settings import Settings, settings_key, without_defaults
from perwatt.tune.model.faults import HOPELESS_RISK
from perwatt.tune.model.gp import Floats, chance_above, expected_excess
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import TAIL_NOISE, Surrogate, run_score, squeezed
from perwatt.tune.runner import SLACK, TrialRunner
from perwatt.tune.search.explore import CHANGE_COST, Choice, is_new, trial_costs_s
from perwatt.tune.search.forecast import IGNORED, TRUSTED, Corrected, Errors, Forecasts, Misses
from perwatt.tune.search.twin import CLOSE, Twin, twin_of

GUIDED = "The simulator, scaled to the runs so far, orders the trials."
THINKING_SHARE = 0.1  # of a start and a run, for the forecasts before each trial
BENEFIT_OF_DOUBT = 1.5  # the logarithm of the odds that the simulator is of use, before any trial
WORTH_A_START = 0.5  # of min_gain: the least gain that it must see, where it can see
WORTH_A_RUN = 0.25  # of min_gain: the least expected gain of a trial on the engine that is up
FAIR_HOPE = 0.2  # the least chance of keeping the limits that is worth a trial
SURPRISE = 0.12  # in score: three times the noise of a difference between two runs
MOST_MATCHES, MATCHED_RUNS = 3, 3  # Each match makes all the forecasts stale.
MENDABLE = 0.5  # A search among forecasts also goes on from the best gain less this share of its worst breach.


class Prospects(NamedTuple):
    """Of each setting that has a forecast."""

    gain: Floats  # over the best that has been measured
    promise: Floats  # the expected gain within the limits; the chance of keeping them, while nothing does
    holds: Floats
    slack: Floats  # of the tightest limit
    novelty: Floats  # near zero where it would repeat a run, as a cap that does not bind would


class Guide:
    def __init__(self, runner: TrialRunner, space: Space, twin: Twin) -> None:
        self._runner, self._space, self._twin = runner, space, twin
        self._metrics = list(dict.fromkeys([runner.goal, *(limit.metric for limit in runner.limits)]))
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
        trusted, ignored = (self._corrected(surrogate, errors, [runner.goal]) for errors in (TRUSTED, IGNORED))
        before, self.trusted = self.trusted, trusted.log_likelihood + BENEFIT_OF_DOUBT > ignored.log_likelihood
        if before != self.trusted:
            runner.listener.say(GUIDED if self.trusted else "The runs contradict the simulator, so it is set aside.")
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
        for_a_run = seen.promise * seen.novelty >= WORTH_A_RUN * surrogate.min_gain
        if runner.study.knobs:  # They will get starts in any case, and are best tried beside what has helped.
            for_a_start |= seen.promise >= WORTH_A_RUN * surrogate.min_gain
        worthwhile = np.where(is_up, for_a_run, for_a_start)
        risk = surrogate.faults.risk(points)
        hopeful = (seen.holds >= FAIR_HOPE) & (risk < HOPELESS_RISK)
        (places,) = np.nonzero(worthwhile & hopeful & (SLACK * cost_s <= spare_s))
        score = (seen.promise * seen.novelty * (1 - risk) / np.maximum(cost_s, 1e-9))[places]
        ranked = (pool[place] for place in places[np.argsort(-score, kind="stable")])
        return next((settings for settings in ranked if is_new(surrogate, settings)), None)

    def _learn(self) -> None:
        """Match the twin again after a run that surprised it: a baseline alone can't show what a low clock costs."""
        runs, twin = self._runner.runs, self._twin
        self._add([{}, *(run.settings for run in runs)])
        last = runs[-1]
        if len(runs) == self._matched[-1] or len(self._matched) > MOST_MATCHES or last.key not in self._pool:
            return
        measured = np.array([lead(metric, runs[0].summary, last.summary) for metric in self._metrics], dtype=float)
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
                self._simulated[key] = self._twin.scores(seen, self._metrics)
            scores = self._simulated[key] - self._simulated[settings_key({})]
            if not settings or not np.isnan(scores[0]):
                self._pool.setdefault(settings_key(settings), (dict(settings), np.nan_to_num(scores)))

    def _corrected(self, surrogate: Surrogate, errors: Errors, metrics: list[Metric]) -> Corrected:
        """Of these metrics, which are the first of all."""
        runner, keys, noise = self._runner, list(self._pool), surrogate.goal
        of_limit = np.array([metric != runner.goal for metric in metrics])
        scores = squeezed(np.array([scores[: len(metrics)] for _, scores in self._pool.values()]), of_limit)
        every = Forecasts(self._space.points(settings for settings, _ in self._pool.values()), scores)
        runs = [run for run in runner.runs if run.key in self._pool]
        places, starts = [keys.index(run.key) for run in runs], np.array([run.start for run in runs])
        measured = np.array([[run_score(run, metric) for metric in metrics] for run in runs], dtype=float)
        measured = squeezed(measured - [score_of(runner.baseline, metric) or 0.0 for metric in metrics], of_limit)
        run_sd = np.where(of_limit, max(noise.run_sd, TAIL_NOISE), noise.run_sd)
        missed = measured - scores[places] if errors is TRUSTED else measured
        misses = Misses(places, missed, run_sd, noise.start_sd**2 * (starts[:, None] == starts))
        return Corrected(self._space, self._unseen, errors, every, misses)

    def _prospects(self, surrogate: Surrogate) -> Prospects:
        runner, keys = self._runner, list(self._pool)
        model = self._corrected(surrogate, TRUSTED, self._metrics)
        means, sds = model.predict(less=0)
        holds, slack = np.ones(len(keys)), np.full(len(keys), np.inf)
        for limit in runner.limits:
            if (baseline := score_of(runner.baseline, limit.metric)) is None:
                continue
            row = self._metrics.index(limit.metric)
            room = means[row] - squeezed(limit.floor(baseline) - baseline, of_limit=limit.metric != runner.goal)
            holds, slack = np.minimum(holds, chance_above(room, sds[row])), np.minimum(slack, room)
        sound = np.isin(keys, [settings_key(settings) for settings in ({}, *surrogate.candidates)]) & (holds >= 0.5)
        best = int(np.argmax(np.where(sound, means[0], -np.inf)))
        gain, sd = (rows[0] for rows in model.predict(less=best))
        changes = np.array([len(settings) for settings, _ in self._pool.values()])
        promise = expected_excess(gain - CHANGE_COST * (changes - changes[best]), sd) if sound.any() else 1.0
        apart = model.apart_from_runs()
        return Prospects(gain, promise * holds, holds, slack, apart**2 / (apart**2 + TAIL_NOISE**2))


def guide_for(runner: TrialRunner, space: Space) -> Guide | None:
    twin = twin_of(runner) if space.knobs else None
    if twin is None:
        return None
    runner.listener.say(GUIDED)
    return Guide(runner, space, twin)
