"""What all the runs together say: each setting's gain, its chance of keeping the limits, and which one leads."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perwatt.analysis.score import from_share, score, score_of
from perwatt.knobs.families import POWER_LIMIT
from perwatt.knobs.pace import pace_s
from perwatt.records.metric import Metric
from perwatt.records.settings import DEFAULT, Settings, settings_key
from perwatt.results.journal import Judged, Measured
from perwatt.tune.limits import Limit
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.gp import Floats, Points, Process, chance_above, fit
from perwatt.tune.model.space import Space
from perwatt.tune.runner import TrialRunner

KNEE = 0.3  # A disaster says only "not here": this far past what is acceptable, differences in score are squeezed.
FAR_PAST = 0.5  # in score: 65% past a limit
NEAR = 0.04  # A limit that no run has come this close to needs no model.
MEAN_NOISE, TAIL_NOISE = 0.02, 0.03  # from run to run, until repeats show better
PACED_SD = 0.01  # of a TPOT that a pace holds, from run to run
MOST_SAMPLING_SD = 0.1  # A few requests leave a p95 so open that nothing would ever seem to hold.
PAIRED_SHARE = 0.25  # of a percentile's sampling error, left when both sides get the same requests
FAIR_CHANCE = 0.25  # Below this, a proof is likelier wasted than the search is to find better.
SAFE_IN_PROOF = 0.9  # the chance of keeping the limits that a fallback needs
CLIFF_SD = 0.04  # in score. Without it, a few flat runs would close the search with values untried.
MOST_NOISE = 0.1  # Runs that differ by more show real effects, as do simulated ones, which repeat exactly.
NO_SIGNAL = 0.003  # Then only each value's own effect is left, and effects add up.
OCCAM = 4.0  # as a logarithm: how much better the full model must fit. It can take any noise for knobs that interact.
REFUTED = ("no-gain", "over-limit", "faulty")


class Surrogate:
    """Gains are differences in score. It holds for the journal as it was when it was made."""

    def __init__(self, runner: TrialRunner, space: Space) -> None:
        self.runner, self.space = runner, space
        self.faults = Faults(runner, space)
        self._runs = [run for run in runner.runs if run.key not in self.faults.lossy]
        self._points = space.points(run.settings for run in self._runs)
        self._origin = space.points([{}])
        self.min_gain = from_share(runner.goal, runner.study.min_gain)
        self.goal = self._fit(runner.goal, score_of(runner.baseline, runner.goal) or 0.0, of_limit=False)

    def gain(self, points: Points, over: Settings | None = None) -> tuple[Floats, Floats]:
        return self.goal.predict(points, self.space.points([over or {}]))

    def gain_of(self, settings: Settings, over: Settings | None = None) -> tuple[float, float]:
        (mean,), (sd,) = self.gain(self.space.points([settings]), over)
        return float(mean), float(sd)

    def holds(self, points: Points, doubt: float = 1.0, *, in_proof: bool = False) -> Floats:
        """The chance that every limit holds. Limits tend to break together, so it is that of the likeliest to.

        `in_proof` asks whether it will be seen to hold, on new runs with noise of their own.
        """
        chance = np.ones(len(points))
        for limit, (process, baseline_slack) in self._limits.items():
            mean, sd = process.predict(points, self._origin if limit.slo_s is None else None)
            sd = np.hypot(sd * doubt, np.hypot(self._sampling_sd(limit), process.noise_sd if in_proof else 0.0))
            slack = mean + baseline_slack
            for point, seen in self._held_by_pace(limit):
                same = (points == point).all(axis=1)
                slack[same], sd[same] = seen, PACED_SD
            chance = np.minimum(chance, chance_above(slack, sd))
        return chance

    def _held_by_pace(self, limit: Limit) -> Iterator[tuple[Points, float]]:
        """The settings whose TPOT was their pace, and their slack. Other requests will get that pace too."""
        for run, point in zip(self._runs, self._points, strict=True) if limit.metric.quantity == "tpot" else ():
            period_s, seen_s = pace_s(run.settings, limit.metric.request_class), limit.metric.value(run.summary)
            if limit.slo_s and seen_s and seen_s <= period_s * (1 + 2 * PACED_SD):
                yield point, math.log(limit.slo_s / seen_s)

    def _sampling_sd(self, limit: Limit) -> float:
        """The search sends one set of requests, and a percentile of other requests will differ."""
        low, high = self.runner.runs[0].bounds.get(limit.metric.name, (1.0, 1.0))
        sd = (score(limit.metric, low) - score(limit.metric, high)) / 4
        return min(MOST_SAMPLING_SD, sd * (PAIRED_SHARE if limit.slo_s is None else 1.0))

    def noise_sd(self, limit: Limit) -> float:
        return self._limits[limit][0].noise_sd if limit in self._limits else 0.0

    @cached_property
    def doubt(self) -> float:
        """By how much the noise may exceed the model's estimate, which is mostly a guess until runs are repeated."""
        return 1 + 2 / (1 + len(self._runs) - len({run.key for run in self._runs}))

    @cached_property
    def rescue(self) -> bool:
        """Whether the baseline breaks an SLO, so that meeting them all is a win by itself."""
        runs = self.runner.runs_of({})
        for limit in self.runner.limits:
            slacks = [slack for run in runs if (slack := limit.slack(run.summary, run.summary)) is not None]
            if limit.slo_s is not None and slacks and np.mean(slacks) < 0:
                return True
        return False

    @cached_property
    def candidates(self) -> list[dict[str, Any]]:
        """The settings that were measured and could still be the recipe."""
        out = {settings_key(j.settings) for j in self.runner.journal.all(Judged) if j.outcome in REFUTED}
        out |= {run.key for run in self._runs if run.cut or run.idle_pace}
        # A cap that never held a GPU back changes nothing: it is the baseline again, or a setting that is out.
        twins = {run.key: settings_key({**run.settings, POWER_LIMIT: DEFAULT}) for run in self._runs if run.idle_cap}
        out |= {key for key, uncapped in twins.items() if uncapped in out or uncapped == settings_key({})}
        # No model may talk a plain breach away as noise.
        out |= {run.key for run in self._runs if run.against is None and self._far_past(run)}
        tried = {run.key: run.settings for run in self._runs if run.settings and run.key not in out}
        return [s for s in tried.values() if not self.faults.banned(s) and self.space.active(s)]

    def _far_past(self, run: Measured) -> bool:
        slacks = (limit.slack(run.summary, self.runner.baseline) for limit in self.runner.all_limits)
        return any((slack or 0.0) < -FAR_PAST for slack in slacks)

    def leader(self, *, safe: bool = False) -> dict[str, Any] | None:
        """The candidate with the most to expect from, of those with a fair chance of being confirmed.

        A `safe` one lies so far inside every limit that the noise of a proof is unlikely to carry it past.
        """
        if not self.candidates:
            return None
        points = self.space.points(self.candidates)
        (mean, sd), holds = self.gain(points), self.holds(points)
        if self.rescue:
            worth, fair = mean - mean.min() + KNEE, holds >= FAIR_CHANCE
        else:
            seen = np.array([self._seen_gain(settings) for settings in self.candidates])
            fair = (holds >= FAIR_CHANCE) & (mean > 0) & (np.maximum(mean, seen) >= self.min_gain)
            worth, fair = mean, fair & (chance_above(mean, sd * self.doubt, self.min_gain) >= FAIR_CHANCE)
        if won := self.runner.winner:
            worth = mean - self.gain_of(won.settings)[0]  # A failure now costs nothing but time.
        if safe:
            fair &= self.holds(points, in_proof=True) >= SAFE_IN_PROOF
        return self.candidates[int(np.argmax(np.where(fair, worth * holds, -np.inf)))] if fair.any() else None

    def _seen_gain(self, settings: Settings) -> float:
        """The plain difference of means in the search, where every run has the same seed."""
        sides = [[score_of(run.summary, self.runner.goal) for run in self.runner.runs_of(side) if run.against is None]
                 for side in ({}, settings)]  # fmt: skip
        before, after = ([score for score in side if score is not None] for side in sides)
        return float(np.mean(after) - np.mean(before)) if before and after else 0.0

    @cached_property
    def _limits(self) -> dict[Limit, tuple[Process, float]]:
        """A model of the slack of each limit that matters, and what to add to its prediction."""
        models = {}
        for limit in self.runner.limits:
            baseline = score_of(self.runner.baseline, limit.metric)
            scores = [score for run in self._runs if (score := run_score(run, limit.metric)) is not None]
            if not scores or (baseline is None and limit.slo_s is None):
                continue
            floor = limit.floor(baseline or 0.0)
            if min(scores) < floor + NEAR + 2 * self._sampling_sd(limit):
                slack = 0.0 if limit.slo_s is not None else float(squeezed((baseline or 0.0) - floor, of_limit=True))
                models[limit] = self._fit(limit.metric, floor, of_limit=True), slack
        return models

    def _fit(self, metric: Metric, zero: float, *, of_limit: bool) -> Process:
        values = np.array([run_score(run, metric) for run in self._runs], dtype=float) - zero
        values = squeezed(values, of_limit)
        starts, seeds = np.array([(run.start, run.seed) for run in self._runs]).T
        known, usual_noise = ~np.isnan(values), TAIL_NOISE if metric.is_latency else MEAN_NOISE
        runs = self._points[known], values[known], starts[known], seeds[known]
        process = fit(self.space.likeness, *runs, usual_noise, 0.0 if of_limit else CLIFF_SD)
        if of_limit or self.runner.rig.facts.simulated or np.std(values[known]) > MOST_NOISE:
            return process
        additive = fit(self.space.likeness, *runs, usual_noise, CLIFF_SD, NO_SIGNAL)
        return additive if additive.surprise < process.surprise + OCCAM else process


def squeezed(scores: Floats | float, of_limit: bool | NDArray[np.bool_]) -> Floats:
    """How far a disaster goes says little, and no more does the room under a limit. A gain in the goal stays whole."""
    return np.where(of_limit | (scores < 0), KNEE * np.arcsinh(scores / KNEE), scores)


def run_score(run: Measured, metric: Metric) -> float | None:
    if metric.name in run.at_least:
        return score(metric, run.at_least[metric.name])
    return score_of(run.summary, metric)
