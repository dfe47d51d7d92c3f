"""One replica of a model in the simulator, and its power and latency against load."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.summary import summarize
from perwatt.audit.history import ModelHistory, work_of
from perwatt.audit.measured import tpot_s
from perwatt.audit.series import Values
from perwatt.audit.traffic import shared_prefix
from perwatt.records.load import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS, Load, RequestClass
from perwatt.records.metric import Metric
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import Study, Target
from perwatt.records.summary import Summary
from perwatt.rigs.simulated import SimulatedRig
from perwatt.tune.catalogue.pacing import READING_PACE_S

REQUESTS_A_RUN = 600
WARMUP_REPLIES, RUN_REPLIES = 3, 9  # in the time of a mean reply
LEVEL_STRIDE, MOST_LEVELS = 2.0, 9
LIGHTEST_STREAMS = 0.1  # With fewer in flight, requests seldom meet, and power is a straight line down to idle.
CLASS = "main"


@dataclass(frozen=True)
class Point:
    load: float  # as `ModelHistory.load_of` counts it, of the requests that were drawn
    summary: Summary
    tpot_s: float  # the mean over tokens, as the engines' counters give it
    keeps_up: bool


@dataclass(frozen=True)
class Curve:
    """Straight lines between simulated points. Past the last one, nothing changes."""

    points: list[Point]
    idle_w: float

    def power_w(self, loads: Values) -> Values:
        watts = [point.summary.energy.mean_power_w if point.summary.energy else 0.0 for point in self.points]
        return np.interp(loads, [0, *self._loads], [self.idle_w, *watts])

    def tpot_s(self, loads: Values) -> Values:
        return np.interp(loads, self._loads, [point.tpot_s for point in self.points])

    def latency_s(self, metric: str, loads: Values) -> Values:
        return np.interp(loads, self._loads, [Metric.parse(metric).value(each.summary) or 0 for each in self.points])

    @property
    def _loads(self) -> list[float]:
        return [point.load for point in self.points]


def request_class(model: ModelHistory) -> RequestClass:
    """The model's traffic, without a rate. A model that had none gets the default lengths."""
    prompt_tokens = model.sampled.lengths("prompt", model.mean_tokens("prompt_tokens") or DEFAULT_PROMPT_TOKENS)
    return RequestClass(
        prompt_tokens=prompt_tokens,
        output_tokens=model.sampled.lengths("output", model.mean_tokens("output_tokens") or DEFAULT_OUTPUT_TOKENS),
        shared_prefix=shared_prefix(prompt_tokens, model.sampled.cached_share),
        acceptance=model.sampled.acceptance,
    )


class Twin:
    def __init__(self, model: ModelHistory, target: Target) -> None:
        """Raises InputError or Crashed where the simulator can't run the target."""
        self.study = Study(engine=target, workload={CLASS: request_class(model)}, gpu_control=False)
        self._rig = SimulatedRig(self.study)
        self._rig.apply({})
        self.facts = self._rig.facts
        self._points: dict[str, dict[float, Point]] = {}
        self._idle_w = 0.0
        prompt_tokens = model.mean_tokens("prompt_tokens") or DEFAULT_PROMPT_TOKENS
        output_tokens = model.mean_tokens("output_tokens") or DEFAULT_OUTPUT_TOKENS
        self._request_work = work_of(prompt_tokens, output_tokens)
        self._reply_s = output_tokens * max(READING_PACE_S, tpot_s(model) or 0)
        lightest = LIGHTEST_STREAMS / (output_tokens * (tpot_s(model) or READING_PACE_S))
        busiest = max(float((model.load_of(each) * model.swings.max(axis=1)).max()) for each in model.replicas)
        self.levels = _levels(lightest, max(busiest, lightest))

    def load(self, rate_per_s: float) -> Load:
        """Every run draws the same requests, so that chance cancels out of a comparison."""
        return Load(
            classes={CLASS: replace(self.study.workload[CLASS], rate=rate_per_s)},
            duration_s=max(REQUESTS_A_RUN / rate_per_s, RUN_REPLIES * self._reply_s),
            warmup_s=WARMUP_REPLIES * self._reply_s,
            wraps=True,
        )

    def point(self, settings: Settings, rate_per_s: float) -> Point:
        points = self._points.setdefault(settings_key(settings), {})
        if rate_per_s not in points:
            self._rig.apply(settings)
            points[rate_per_s] = self._simulate(self.load(rate_per_s))
        return points[rate_per_s]

    def curve(self, settings: Settings, more_levels: Iterable[float] = ()) -> Curve:
        """Over the loads that the replicas had, and at these too."""
        points = [self.point(settings, rate_per_s) for rate_per_s in {*self.levels, *more_levels}]
        return Curve(sorted(points, key=lambda point: point.load), self._idle_w)

    def _simulate(self, load: Load) -> Point:
        run = self._rig.run(load)
        self._idle_w = sum(gpu.idle_power_w or 0 for gpu in run.gpus)
        summary = summarize(run)
        served = [request for request in run.requests if request.status == "ok"]
        decode_s = sum((request.last_token_s or 0) - (request.first_token_s or 0) for request in served)
        return Point(
            load=work_of(summary.prompt_tokens or 0.0, summary.output_tokens) / summary.duration_s / self._request_work,
            summary=summary,
            tpot_s=decode_s / max(1, sum(request.output_tokens - 1 for request in served)),
            keeps_up=not growing_backlog(run),
        )


def _levels(lightest: float, busiest: float) -> list[float]:
    count = min(MOST_LEVELS, 1 + math.ceil(math.log(busiest / lightest, LEVEL_STRIDE)))
    return [float(level) for level in np.geomspace(busiest, lightest, count)[::-1]]
