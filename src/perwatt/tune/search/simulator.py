"""The simulator as a model of a real rig, with its coefficients scaled to fit what was measured."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.score import score_of
from perwatt.analysis.summary import summarize
from perwatt.engines.defaults import knows_flags
from perwatt.hardware.gpus import Coefficients, profile_of
from perwatt.hardware.models import known_model
from perwatt.knobs.families import POWER_LIMIT
from perwatt.records.errors import Crashed, InputError
from perwatt.records.load import Load
from perwatt.records.metric import Metric
from perwatt.records.settings import Settings
from perwatt.records.study import Target
from perwatt.records.summary import Summary
from perwatt.results.journal import Measured
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.startup import Machine
from perwatt.tune.day import merged_summary
from perwatt.tune.history import History
from perwatt.tune.space import Floats

# Six scales are fitted: the time of memory, of compute and of the host; power; the clock under which decoding slows;
# and the clock under which the voltage stops falling. Each coefficient is multiplied by this power of its scale.
_SCALED = (
    {"weight_bandwidth": -1, "kv_bandwidth": -1, "layer_us": 1},
    {"matmul_compute": -1, "attention_compute": -1},
    {"launch_us": 1, "api_latency_us": 1, "api_request_us": 1, "host_step_us": 1, "host_sequence_us": 1},
    {"memory_pj": 1, "core_byte_pj": 1, "kv_byte_pj": 1, "flop_pj": 1, "active_share": 1},
    {"memory_knee": 1},
    {"voltage_knee": 1},
)
# The prior deviation of each scale's logarithm. Hosts differ far more than GPUs of one model do.
LOG_SCALE_SD = np.array([0.2, 0.2, 0.5, 0.2, 0.15, 0.15])
# The metrics that are fitted, and the deviation that noise and the simulator's own error give each.
METRIC_SD = {"tpot_p50": 0.04, "ttft_p50": 0.1, "tpot_p95": 0.1, "ttft_p95": 0.15, "throughput": 0.04, "energy": 0.04}
FINITE_STEP = 0.1  # It must be large enough to stand out of the jumps that one more request in a batch makes.
GAUSS_NEWTON_STEPS = 2
MAX_VOLTAGE_KNEE = 0.95  # as in a GPU's profile
ACCURATE_SDS, USELESS_SDS = 3.0, 8.0  # thresholds on the largest residual
ENOUGH_REQUESTS, REPLIES_PER_WINDOW = 300, 4  # A forecast needs no longer a run than this, and there are hundreds.


class FittedSimulator:
    def __init__(self, history: History, machine: Machine, loads: Mapping[str, Load]) -> None:
        facts = history.facts
        self._study = replace(history.study, engine=Target(command=facts.command, kind="vllm"), gpu_control=None)
        self._machine, self._loads, self._day = machine, loads, history.day
        self._limit_w = facts.gpus[0].power_limit_w
        self.largest_residual = math.inf  # in standard deviations
        self._scale(np.zeros(len(_SCALED)))

    @property
    def is_accurate(self) -> bool:
        return self.largest_residual < ACCURATE_SDS

    def _scale(self, logarithms: Floats) -> None:
        gpu = self._machine.gpu
        self.scales: tuple[float, ...] = tuple(logarithms.round(2).tolist())
        fitted = replace(gpu, fit=_scaled(gpu.fit, self.scales))
        self._rig = SimulatedRig(self._study, replace(self._machine, gpu=fitted))

    def models(self, knob: str, value: Any) -> bool:
        try:
            self._rig.check(knob, [value])
        except InputError:
            return False
        return True

    def scores(self, settings: Settings, metrics: Sequence[Metric]) -> Floats:
        """One score for each metric. It is NaN where the simulator gives none, as when the engine would not start."""
        as_found = {POWER_LIMIT: self._limit_w} if self._limit_w and self.models(POWER_LIMIT, self._limit_w) else {}
        try:
            self._rig.apply({**as_found, **settings})
            summaries = {level: summarize(self._rig.run(load)) for level, load in self._loads.items()}
        except (Crashed, InputError):
            return np.full(len(metrics), np.nan)
        return _scores(merged_summary(summaries, self._day), metrics)

    def fit(self, runs: Sequence[Measured]) -> None:
        """Fit the scales by Gauss-Newton steps with a fixed Jacobian, under a prior of how much machines differ.

        The first run is the baseline's. The medians of the other runs are ignored, since the search does not use them.
        """
        metrics = [Metric.parse(name) for name in METRIC_SD]
        measured = np.array([_scores(run.summary, metrics) for run in runs])
        measured[1:, [metric.statistic == "p50" for metric in metrics]] = np.nan

        def residuals_at(logarithms: Floats) -> Floats:
            self._scale(logarithms)
            simulated = np.array([self.scores(run.settings, metrics) for run in runs])
            if np.isnan(simulated[0]).all():
                raise Crashed("The simulated baseline does not start.")
            residuals = np.nan_to_num(simulated - measured) / list(METRIC_SD.values())
            return np.concatenate([residuals.ravel(), logarithms / LOG_SCALE_SD])

        best = np.array(self.scales)
        residuals = residuals_at(best)
        jacobian = np.column_stack(
            [(residuals_at(best + step) - residuals) / FINITE_STEP for step in FINITE_STEP * np.eye(len(best))]
        )
        for _ in range(GAUSS_NEWTON_STEPS):
            weights = _weights(residuals)
            moved = best - np.clip(
                np.linalg.lstsq(jacobian * weights[:, None], residuals * weights, rcond=None)[0], -1, 1
            )
            moved_residuals = residuals_at(moved)
            if np.linalg.norm(moved_residuals * _weights(moved_residuals)) < np.linalg.norm(residuals * weights):
                best, residuals = moved, moved_residuals
        self._scale(best)
        self.largest_residual = float(np.abs(residuals).max())


def fit_simulator(history: History) -> FittedSimulator | None:
    """None where the simulator does not know the engine, the GPU or the model, or can't come near the baseline."""
    facts, first = history.facts, history.runs[0]
    if facts.simulated or facts.engine != "vllm" or not knows_flags(facts):
        return None
    if len({gpu.name for gpu in facts.gpus}) != 1 or not (gpu := profile_of(facts.gpus[0].name)):
        return None
    machine = Machine(gpu=gpu, count=len(facts.gpus), hosts=len({gpu.host for gpu in facts.gpus}))
    kept = {level: first.levels.get(level, first) for level in history.searched_levels}
    loads = {level: _shortened(history.read_run(run.file).load, run.summary) for level, run in kept.items()}
    with suppress(InputError, Crashed):
        if not known_model(facts.model or ""):  # A served model's name may be private, so the Hub is not asked.
            return None
        simulator = FittedSimulator(history, machine, loads)
        simulator.fit([first])
        return simulator if simulator.largest_residual < USELESS_SDS else None
    return None


def _weights(residuals: Floats) -> Floats:
    """Huber weights. A large residual may be an effect that the simulator lacks, which no scale should explain."""
    weights: Floats = np.maximum(1, np.abs(residuals) / ACCURATE_SDS) ** -0.5
    return weights


def _scaled(fit: Coefficients, logarithms: Sequence[float]) -> Coefficients:
    groups = zip(_SCALED, logarithms, strict=True)
    factors = {name: math.exp(power * logarithm) for group, logarithm in groups for name, power in group.items()}
    fit = replace(fit, **{name: getattr(fit, name) * factor for name, factor in factors.items()})
    return replace(fit, voltage_knee=min(fit.voltage_knee, MAX_VOLTAGE_KNEE))


def _scores(summary: Summary, metrics: Sequence[Metric]) -> Floats:
    return np.array([score_of(summary, metric) for metric in metrics], dtype=float)


def _shortened(load: Load, measured: Summary) -> Load:
    fewest = min(part.requests.sent for part in measured.classes.values())
    if not load.duration_s or fewest <= ENOUGH_REQUESTS:
        return load
    least_s = REPLIES_PER_WINDOW * (measured.e2e_s.p95 or 0.0)
    window_s = min(load.duration_s, max(least_s, load.duration_s * ENOUGH_REQUESTS / fewest))
    return replace(load, duration_s=window_s, warmup_s=min(load.warmup_s, window_s))
