"""What other settings or fewer replicas would do to a model.

The simulator gives only ratios. In each step, the measured power is multiplied by the simulated power with the option
over the simulated power without.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.capacity import MAX_RUNS, PRECISION, next_rate
from perwatt.audit import measured
from perwatt.audit.history import ModelHistory
from perwatt.audit.load import BURSTS, DAY_S
from perwatt.audit.question import Slo
from perwatt.audit.series import Values
from perwatt.audit.twin import Curve, Twin
from perwatt.knobs.families import PACE_TPOT, REPLICAS
from perwatt.knobs.pace import server_pace_s
from perwatt.knobs.values import pace_value
from perwatt.records.audit_result import OptionName
from perwatt.records.errors import Crashed, InputError
from perwatt.records.load import LatencyFigure
from perwatt.records.metric import TAILS, Metric
from perwatt.records.settings import Settings
from perwatt.tune.catalogue.fewer_gpus import fewest_replicas
from perwatt.tune.catalogue.pacing import READING_PACE_S
from perwatt.tune.flat.simulated import flat_latency

MOST_ERROR = 0.3  # of the simulated TPOT or power
HEADROOM = 1.25 * BURSTS  # A busy day brings about a quarter more than a usual one.
SLOWER_WITHOUT_SLO = 1.5  # times today's latency at the peak
START_AHEAD_S = 600  # A replica must be started this long before it is needed.
LEAST_GAIN = 0.02
UNDER_LIMIT = 0.97  # TPOT p95 lands just above the pace.


@dataclass(frozen=True)
class Outcome:
    name: OptionName
    settings: Settings
    power_w: Values  # in each step
    replicas: Values
    latency_change: dict[str, float]
    slo: Slo = field(default_factory=dict)  # to prove it with
    by_hour: list[int] | None = None


class Forecast:
    def __init__(self, model: ModelHistory, twin: Twin, metered_w: Values | None) -> None:
        self._model, self._twin, self.baseline = model, twin, twin.curve({})
        self._loads = [model.load_of(replica) for replica in model.replicas]
        self._simulated_w = self._power_w(self.baseline)
        self.power_w = self._simulated_w if metered_w is None else metered_w
        # The load on the replica that the mean request of each minute went to.
        total = np.sum(self._loads, axis=0)
        self._met = (np.sum(np.square(self._loads), axis=0) / np.maximum(total, 1e-9))[:, None] * model.swings
        self.errors: dict[str, float] = {}
        if (tpot_s := measured.tpot_s(model)) and total.any():
            self.errors["tpot"] = float(np.average(self.baseline.tpot_s(self._met), weights=model.demand)) / tpot_s - 1
        if metered_w is not None:
            self.errors["power"] = model.mean(self._simulated_w) / model.mean(metered_w) - 1
        self._slowness = 1 / (1 + self.errors.get("tpot", 0))  # of the real engine, beside the simulated one

    @property
    def too_far_off(self) -> dict[str, float]:
        return {name: error for name, error in self.errors.items() if abs(error) > MOST_ERROR}

    def outcomes(self, slo: Slo) -> Iterator[Outcome]:
        """Those that save anything."""
        for outcome in (*self._with_settings(slo), *self._with_fewer_replicas(slo)):
            saves = self._model.mean(outcome.power_w) <= (1 - LEAST_GAIN) * self._model.mean(self.power_w)
            if saves or self._model.mean(outcome.replicas) <= (1 - LEAST_GAIN) * self._model.mean(self._model.counts):
                yield outcome

    def _with_settings(self, slo: Slo) -> Iterator[Outcome]:
        if not self._model.demand.any():
            return
        flat = self._flat_latency(quantize=False)
        yield from self._changed("flat-latency", flat, {})
        if (quantized := self._flat_latency(quantize=True)) != flat:
            yield from self._changed("flat-latency-quantized", quantized, {})
        pace_s = min(READING_PACE_S, UNDER_LIMIT * (slo.get("tpot_p95") or math.inf))
        paced: Slo = {"tpot_p95": pace_s / UNDER_LIMIT, "e2e_p95": None}
        yield from self._changed("reading-speed", {PACE_TPOT: pace_value(pace_s / self._slowness)}, {**paced, **slo})

    def _flat_latency(self, *, quantize: bool) -> Settings:
        """Fitted at the lightest, the usual and the highest load, each with the share of replica time nearest it."""
        seen = np.concatenate([load[load > 0] for load in self._loads])
        levels = np.array(self._twin.levels)
        usual = levels[np.abs(np.log(levels / np.median(seen))).argmin()]
        lightest = levels[np.abs(np.log(levels / np.quantile(seen, 0.05))).argmin()]
        rates = np.unique([lightest, usual, levels[-1]])
        nearest = np.abs(np.log(seen[:, None] / rates)).argmin(axis=1)
        loads = {
            f"level{n}": (self._twin.load(float(rate)), float(np.mean(nearest == n))) for n, rate in enumerate(rates)
        }
        return flat_latency(replace(self._twin.study, quantize=quantize), loads).settings

    def _changed(self, name: OptionName, simulated: Settings, slo: Slo) -> Iterator[Outcome]:
        """The settings' pace is on the simulator's clock, and the outcome's is on the real one."""
        try:
            curve = self._twin.curve(simulated)
        except (Crashed, InputError):  # such as a server that can't be paced
            return
        settings = dict(simulated)
        if pace_s := server_pace_s(simulated):
            settings[PACE_TPOT] = pace_value(round(pace_s * self._slowness, 4))
        power_w = self._scaled(self._power_w(curve))
        yield Outcome(name, settings, power_w, self._model.counts, self._latency_change(curve, self._met), slo)

    def _with_fewer_replicas(self, slo: Slo) -> Iterator[Outcome]:
        model = self._model
        last_day = model.counts[model.covered][-DAY_S // model.grid.step_s :]
        # An autoscaler may be at its low when the period ends. A rollout's extra pods are too brief to count.
        most = max(len(model.current), int(np.quantile(last_day, 0.98)))
        least, limits = fewest_replicas(most), self._limits(slo)
        if most == least:
            return
        capacity, tried = self._capacity(limits)
        curve, wanted = self._twin.curve({}, tried), HEADROOM * measured.peaks(model, model.demand)
        needed = np.clip(np.ceil(wanted / capacity), least, np.maximum(most, model.counts))
        if (count := int(needed.max())) < most:
            yield self._resized("fewer-replicas", np.minimum(model.counts, count), curve, limits)
        hours, sooner = measured.hours_of(model), measured.hours_of(model, START_AHEAD_S)
        seen = set(hours[model.covered])  # An hour that was never seen gets as many as the peak.
        table = [int(needed[(hours == h) | (sooner == h)].max()) if h in seen else count for h in range(measured.HOURS)]
        if len(seen) > 2:
            yield self._resized("replicas-by-hour", np.array(table, float)[hours], curve, limits, table)

    def _resized(
        self, name: OptionName, counts: Values, curve: Curve, limits: Slo, table: list[int] | None = None
    ) -> Outcome:
        """The load is spread evenly, and a GPU that is set free no longer counts."""
        loads = self._model.demand / np.maximum(counts, 1)[:, None]
        power_w = self._scaled(counts * curve.power_w(loads).mean(axis=1))
        settings = {REPLICAS: int(counts.max())}
        return Outcome(name, settings, power_w, counts, self._latency_change(curve, loads), limits, table)

    def _limits(self, slo: Slo) -> Slo:
        """Fewer replicas are always slower, so TTFT and TPOT get a looser limit than `tune`'s where they have none."""
        peak = self._met.max(keepdims=True)
        named = {Metric.parse(metric).quantity for metric in slo}
        own: dict[LatencyFigure, float | None] = {
            metric: SLOWER_WITHOUT_SLO * self._slowness * self.baseline.latency_s(metric, peak).item()
            for metric in ("ttft_p95", "tpot_p95")
            if Metric.parse(metric).quantity not in named
        }
        return {**own, **slo}

    def _capacity(self, limits: Slo) -> tuple[float, list[float]]:
        """The highest load at which one replica keeps the limits, and the rates at which it did."""
        held, failed, rate = 0.0, math.inf, self._twin.levels[-1]
        tried: list[float] = []
        enough = HEADROOM * self._model.demand.max()  # One replica could take it all.
        for _ in range(MAX_RUNS):
            point = self._twin.point({}, rate)
            seen = (
                (Metric.parse(metric).value(point.summary) or 0, limit) for metric, limit in limits.items() if limit
            )
            if point.keeps_up and all(self._slowness * seconds <= limit for seconds, limit in seen):
                held, tried = rate, [*tried, rate]
            else:
                failed = rate
            if failed <= PRECISION * held or held >= enough or failed < self._twin.levels[0]:
                break
            rate = next_rate(held, failed)
        return max(self._twin.point({}, held).load if held else 0, 1e-9), tried

    def _power_w(self, curve: Curve) -> Values:
        total = np.zeros(self._model.grid.count)
        for replica, load in zip(self._model.replicas, self._loads, strict=True):
            steps = replica.present
            total[steps] += curve.power_w(load[steps, None] * self._model.swings[steps]).mean(axis=1)
        return total

    def _scaled(self, simulated_w: Values) -> Values:
        ratio = np.divide(simulated_w, self._simulated_w, out=np.ones_like(simulated_w), where=self._simulated_w > 0)
        return self.power_w * ratio

    def _latency_change(self, curve: Curve, loads: Values) -> dict[str, float]:
        """The worst over the minutes that had traffic."""
        if not (busy := self._model.demand > 0).any():
            return {}
        before = {metric: self.baseline.latency_s(metric, self._met[busy]) for metric in TAILS}
        return {
            metric: float((curve.latency_s(metric, loads[busy]) / seconds).max()) - 1
            for metric, seconds in before.items()
            if seconds.all()
        }
