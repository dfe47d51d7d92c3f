"""The surrogate model: each setting's predicted gain, its chance of keeping the limits, and which setting leads."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from perwatt.analysis.score import from_share, score, score_of
from perwatt.knobs.families import POWER_LIMIT
from perwatt.knobs.pace import pace_s
from perwatt.records.metric import Metric
from perwatt.records.settings import DEFAULT, Settings, settings_key
from perwatt.results.journal import Judged, Measured
from perwatt.tune.history import History
from perwatt.tune.limits import Limit
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.gp import GaussianProcess, Observations, chance_above, fit
from perwatt.tune.model.prior import SIGNAL_SD, VALUE_SD, Forecasts, flat_prior, simulator_prior
from perwatt.tune.proof.headroom import likely_short_of_headroom
from perwatt.tune.space import Floats, Points

COMPRESSION_KNEE = 0.3  # Differences in score are compressed beyond about this size.
FAR_PAST_LIMIT = 0.5  # in score, which is 65% past a limit
NEAR_LIMIT = 0.04  # A limit needs no model until a run or a forecast comes this close to it.
PACED_SD = 0.01  # the noise from run to run of a TPOT that a pace holds
MAX_SAMPLING_SD = 0.1  # Without a ceiling, the p95 of a few requests is so uncertain that nothing would seem to hold.
PAIRED_SHARE = 0.25  # the share of a percentile's sampling error that is left when both sides get the same requests
FAIR_CHANCE = 0.25  # Below this chance of success, a proof is a worse use of time than more search.
SAFE_IN_PROOF = 0.9  # the chance of keeping the limits that a fallback needs
MAX_NOISE_SD = 0.1  # Runs that differ by more than this show real effects.
ADDITIVE_SIGNAL_SD = 0.003  # With so little signal, only each value's own effect is left, and effects add up.
INTERACTION_PENALTY = (
    4.0  # in log posterior. A model in which knobs interact can explain any noise, so it must earn it.
)
REFUTED = ("no-gain", "over-limit", "faulty")


class Surrogate:
    """A Gaussian process for the goal, and one for each limit that is at risk. Gains are differences in score.

    The search may give it the simulator's forecasts as the prior mean. The proof and the result never do, so that
    they depend on measurements alone.
    """

    def __init__(self, history: History, forecasts: Forecasts | None = None) -> None:
        self.history, self.space, self.forecasts = history, history.space, forecasts
        self.faults = Faults(history)
        self._runs = [run for run in history.runs if run.key not in self.faults.lossy]
        self._points = self.space.points(run.settings for run in self._runs)
        self._origin = self.space.points([{}])
        self.min_gain = from_share(history.goal, history.study.min_gain)
        self._baseline_score = score_of(history.baseline, history.goal) or 0.0
        self.goal = self._fit(history.goal, self._baseline_score, is_limit=False)

    def gain(self, points: Points, over: Settings | None = None) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each point's gain over these settings, or over the baseline."""
        return self.goal.predict(points, self.space.points([over or {}]))

    def gain_of(self, settings: Settings, over: Settings | None = None) -> tuple[float, float]:
        (mean,), (sd,) = self.gain(self.space.points([settings]), over)
        return float(mean), float(sd)

    def unshrunk_gain_of(self, settings: Settings, over: Settings) -> tuple[float, float]:
        """As `gain_of`, with a wide prior on each of these settings' own values.

        The usual prior shares a gain out evenly among them, so it would credit a change that does nothing.
        """
        points, prior = self.space.points([settings]), self.goal.prior
        value_sd = [
            np.where(np.arange(len(sd)) == own, SIGNAL_SD, sd) if own else sd
            for own, sd in zip(points[0], prior.value_sd, strict=True)
        ]
        runs = self._observations(self.history.goal, self._baseline_score, is_limit=False)
        process = fit(dataclasses.replace(prior, value_sd=value_sd), runs)
        (mean,), (sd,) = process.predict(points, self.space.points([over]))
        return float(mean), float(sd)

    def feasibility(self, points: Points, sd_factor: float = 1.0, *, in_proof: bool = False) -> Floats:
        """The chance that every limit holds. Limits tend to break together, so it is the chance of the tightest one.

        With `in_proof`, it is the chance that they will be seen to hold on new runs, which have noise of their own.
        """
        chance = np.ones(len(points))
        for limit, slack, sd in self._slacks(points):
            noise_sd = np.hypot(self._sampling_sd(limit), self.noise_sd(limit) if in_proof else 0.0)
            sd = np.hypot(sd * sd_factor, noise_sd)
            for point, paced_slack in self._held_by_pace(limit):
                same = (points == point).all(axis=1)
                slack[same], sd[same] = paced_slack, PACED_SD
            chance = np.minimum(chance, chance_above(slack, sd))
        return chance

    def violation(self, points: Points) -> Floats:
        """How far each point is predicted to be past its tightest limit, in score. It is zero within the limits."""
        worst: Floats = np.max([np.zeros(len(points)), *(-slack for _, slack, _ in self._slacks(points))], axis=0)
        return worst

    def noise_sd(self, limit: Limit) -> float:
        return self._limit_models[limit][0].noise_sd if limit in self._limit_models else 0.0

    @cached_property
    def noise_inflation(self) -> float:
        """The factor by which noise may exceed the model's estimate, which is mostly a guess until runs repeat."""
        return 1 + 2 / (1 + len(self._runs) - len({run.key for run in self._runs}))

    @cached_property
    def baseline_breaks_slo(self) -> bool:
        """If it does, a setting that meets every SLO wins whatever it does to the goal."""
        runs = self.history.runs_of({})
        for limit in self.history.searched_limits:
            slacks = [slack for run in runs if (slack := limit.slack(run.summary, run.summary)) is not None]
            if limit.slo_s is not None and slacks and np.mean(slacks) < 0:
                return True
        return False

    @cached_property
    def candidates(self) -> list[dict[str, Any]]:
        """The settings that were measured and could still become the recipe."""
        out = {settings_key(judged.settings) for judged in self.history.all(Judged) if judged.outcome in REFUTED}
        out |= {run.key for run in self._runs if run.cut or run.idle_pace}
        # A cap that never held a GPU back changes nothing, so the setting is out if it is out without the cap.
        uncapped = {run.key: settings_key({**run.settings, POWER_LIMIT: DEFAULT}) for run in self._runs if run.idle_cap}
        out |= {key for key, plain in uncapped.items() if plain in out or plain == settings_key({})}
        # The model must not be able to explain a plain violation away as noise.
        out |= {run.key for run in self._runs if run.against is None and self._far_past_a_limit(run)}
        out |= {run.key for run in self._runs if likely_short_of_headroom(self.history, run.settings)}
        tried = {run.key: run.settings for run in self._runs if run.settings and run.key not in out}
        return [s for s in tried.values() if not self.faults.banned(s) and self.space.active(s)]

    def incumbent(self, chance: float = 0.5) -> dict[str, Any] | None:
        """The best measured setting, baseline included, that has at least this chance of keeping the limits.

        It is None where the baseline breaks an SLO, and so does everything else.
        """
        measured = [{}, *self.candidates]
        points = self.space.points(measured)
        feasible = self.feasibility(points) >= chance
        return measured[int(np.argmax(np.where(feasible, self.gain(points)[0], -np.inf)))] if feasible.any() else None

    def leader(self, *, safe: bool = False) -> dict[str, Any] | None:
        """The candidate with the highest expected gain, among those with a fair chance of passing a proof.

        A `safe` one lies so far inside every limit that the noise of a proof is unlikely to carry it past one.
        """
        if not self.candidates:
            return None
        points = self.space.points(self.candidates)
        (mean, sd), feasibility = self.gain(points), self.feasibility(points)
        value, eligible = mean, feasibility >= FAIR_CHANCE
        if self.baseline_breaks_slo:
            value = mean - mean.min() + COMPRESSION_KNEE
        else:
            measured = np.array([self._measured_gain(settings) for settings in self.candidates])
            eligible &= (mean > 0) & (np.maximum(mean, measured) >= self.min_gain)
            eligible &= chance_above(mean, sd * self.noise_inflation, self.min_gain) >= FAIR_CHANCE
        if won := self.history.winner:
            value = mean - self.gain_of(won.settings)[0]  # With a recipe in hand, a failed proof costs only time.
        if safe:
            eligible &= self.feasibility(points, in_proof=True) >= SAFE_IN_PROOF
        if not eligible.any():
            return None
        return self.candidates[int(np.argmax(np.where(eligible, value * feasibility, -np.inf)))]

    def _slacks(self, points: Points) -> Iterator[tuple[Limit, Floats, Floats]]:
        """Each modelled limit, with the mean and standard deviation of its slack at each point."""
        for limit, (process, baseline_slack) in self._limit_models.items():
            mean, sd = process.predict(points, self._origin if limit.slo_s is None else None)
            yield limit, mean + baseline_slack, sd

    def _held_by_pace(self, limit: Limit) -> Iterator[tuple[Points, float]]:
        """The settings whose TPOT was their pace, with their slack. Other requests will get that pace too."""
        for run, point in zip(self._runs, self._points, strict=True) if limit.metric.quantity == "tpot" else ():
            period_s, tpot_s = pace_s(run.settings, limit.metric.request_class), limit.metric.value(run.summary)
            if limit.slo_s and tpot_s and tpot_s <= period_s * (1 + 2 * PACED_SD):
                yield point, math.log(limit.slo_s / tpot_s)

    def _sampling_sd(self, limit: Limit) -> float:
        """The search always sends the same requests, and the percentile of other requests will differ by this."""
        low, high = self.history.runs[0].bounds.get(limit.metric.name, (1.0, 1.0))
        sd = (score(limit.metric, low) - score(limit.metric, high)) / 4
        return min(MAX_SAMPLING_SD, sd * (PAIRED_SHARE if limit.slo_s is None else 1.0))

    def _far_past_a_limit(self, run: Measured) -> bool:
        slacks = (limit.slack(run.summary, self.history.baseline) for limit in self.history.all_limits)
        return any((slack or 0.0) < -FAR_PAST_LIMIT for slack in slacks)

    def _measured_gain(self, settings: Settings) -> float:
        """The plain difference of means in the search, where every run has the same seed."""

        def scores(side: Settings) -> list[float]:
            runs = [run for run in self.history.runs_of(side) if run.against is None]
            return [each for run in runs if (each := score_of(run.summary, self.history.goal)) is not None]

        before, after = scores({}), scores(settings)
        return float(np.mean(after) - np.mean(before)) if before and after else 0.0

    @cached_property
    def _limit_models(self) -> dict[Limit, tuple[GaussianProcess, float]]:
        """A model of the slack of each limit that is at risk, and the offset to add to its predictions."""
        models = {}
        for limit in self.history.searched_limits:
            baseline = score_of(self.history.baseline, limit.metric)
            scores = [each for run in self._runs if (each := _run_score(run, limit.metric)) is not None]
            if not scores or (baseline is None and limit.slo_s is None):
                continue
            if self.forecasts and baseline is not None and limit.metric in self.forecasts.gains:
                scores.append(baseline + self.forecasts.gains[limit.metric].min())
            floor = limit.floor(baseline or 0.0)
            if min(scores) < floor + NEAR_LIMIT + 2 * self._sampling_sd(limit):
                offset = 0.0 if limit.slo_s is not None else float(_compress((baseline or 0.0) - floor, is_limit=True))
                models[limit] = self._fit(limit.metric, floor, is_limit=True), offset
        return models

    def _observations(self, metric: Metric, zero: float, *, is_limit: bool) -> Observations:
        values = _compress(np.array([_run_score(run, metric) for run in self._runs], dtype=float) - zero, is_limit)
        starts, seeds = np.array([(run.start, run.seed) for run in self._runs]).T
        known = ~np.isnan(values)
        return Observations(self._points[known], values[known], starts[known], seeds[known])

    def _fit(self, metric: Metric, zero: float, *, is_limit: bool) -> GaussianProcess:
        """Model the metric's score less `zero`, which is the baseline's score for the goal and the floor of a limit."""
        runs, baseline = self._observations(metric, zero, is_limit=is_limit), score_of(self.history.baseline, metric)
        if self.forecasts and baseline is not None and metric in self.forecasts.gains:
            means = _compress(baseline + self.forecasts.gains[metric] - zero, is_limit)
            return fit(simulator_prior(self.space, metric, self.forecasts, means - means[0]), runs)
        process = fit(flat_prior(self.space, metric, 0.0 if is_limit else VALUE_SD), runs)
        # Simulated runs repeat exactly, so any difference between them is a real effect.
        if is_limit or self.history.facts.simulated or np.std(runs.values) > MAX_NOISE_SD:
            return process
        additive = fit(flat_prior(self.space, metric, VALUE_SD, ADDITIVE_SIGNAL_SD), runs)
        return additive if additive.neg_log_posterior < process.neg_log_posterior + INTERACTION_PENALTY else process


def _compress(scores: Floats | float, is_limit: bool) -> Floats:
    """Compress regressions and a limit's slack with asinh, so that outliers do not dominate the fit."""
    return np.where(is_limit | (scores < 0), COMPRESSION_KNEE * np.arcsinh(scores / COMPRESSION_KNEE), scores)


def _run_score(run: Measured, metric: Metric) -> float | None:
    if metric.name in run.at_least:
        return score(metric, run.at_least[metric.name])
    return score_of(run.summary, metric)
