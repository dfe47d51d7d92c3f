"""The simulator's stand-in for a real rig, scaled until it gives what was measured."""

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
from perwatt.tune.model.gp import Floats
from perwatt.tune.runner import TrialRunner

# What is scaled: the time of memory, of compute and of the host; power; and the clocks under which decoding slows and
# the voltage stops falling. Each coefficient takes this power of its scale.
_SCALED = (
    {"weight_bandwidth": -1, "kv_bandwidth": -1, "layer_us": 1},
    {"matmul_compute": -1, "attention_compute": -1},
    {"launch_us": 1, "api_latency_us": 1, "api_request_us": 1, "host_step_us": 1, "host_sequence_us": 1},
    {"memory_pj": 1, "core_byte_pj": 1, "kv_byte_pj": 1, "flop_pj": 1, "active_share": 1},
    {"memory_knee": 1},
    {"voltage_knee": 1},
)
USUAL_SCALES = np.array(
    [0.2, 0.2, 0.5, 0.2, 0.15, 0.15]
)  # as logarithms; hosts differ far more than GPUs of one model do
# What is matched, and by how much noise and the simulator's own error may leave each off.
MATCHED = {"tpot_p50": 0.04, "ttft_p50": 0.1, "tpot_p95": 0.1, "ttft_p95": 0.15, "throughput": 0.04, "energy": 0.04}
NUDGE = 0.1  # large enough to stand out of the jumps that one request more in a step makes
ROUNDS = 2
HIGHEST_KNEE = 0.95  # as in a profile
CLOSE, USELESS = 3.0, 8.0  # the largest miss or scale, in its usual sizes
ENOUGH_REQUESTS, REPLIES_A_WINDOW = 300, 4  # A forecast needs no longer a run, and there are hundreds.


class Twin:
    def __init__(self, runner: TrialRunner, machine: Machine, loads: Mapping[str, Load]) -> None:
        facts = runner.rig.facts
        self._study = replace(runner.study, engine=Target(command=facts.command, kind="vllm"), gpu_control=None)
        self._machine, self._loads, self._day = machine, loads, runner.day
        self._limit_w = facts.gpus[0].power_limit_w
        self.misfit = math.inf
        self.scale(np.zeros(len(_SCALED)))

    def scale(self, logarithms: Floats) -> None:
        gpu = self._machine.gpu
        self.scales: tuple[float, ...] = tuple(logarithms.round(2).tolist())
        fitted = replace(gpu, fit=_scaled(gpu.fit, self.scales))
        self._rig = SimulatedRig(self._study, replace(self._machine, gpu=fitted))

    def sees(self, knob: str, value: Any) -> bool:
        try:
            self._rig.check(knob, [value])
        except InputError:
            return False
        return True

    def scores(self, settings: Settings, metrics: Sequence[Metric]) -> Floats:
        """NaN for a metric that it can't give, as where the engine would not start."""
        as_found = {POWER_LIMIT: self._limit_w} if self._limit_w and self.sees(POWER_LIMIT, self._limit_w) else {}
        try:
            self._rig.apply({**as_found, **settings})
            summaries = {level: summarize(self._rig.run(load)) for level, load in self._loads.items()}
        except (Crashed, InputError):
            return np.full(len(metrics), np.nan)
        return _scores(merged_summary(summaries, self._day), metrics)

    def match(self, runs: Sequence[Measured]) -> None:
        """Gauss-Newton steps on the slopes at the start, held back by how much GPUs and hosts usually differ.

        The first run is the baseline's. Of the others, only the metrics that a search acts on are matched.
        """
        metrics = [Metric.parse(name) for name in MATCHED]
        measured = np.array([_scores(run.summary, metrics) for run in runs])
        measured[1:, [metric.statistic == "p50" for metric in metrics]] = np.nan

        def misses(logarithms: Floats) -> Floats:
            self.scale(logarithms)
            simulated = np.array([self.scores(run.settings, metrics) for run in runs])
            if np.isnan(simulated[0]).all():
                raise Crashed("The simulated baseline does not start.")
            off = np.nan_to_num(simulated - measured) / list(MATCHED.values())
            return np.concatenate([off.ravel(), logarithms / USUAL_SCALES])

        best = np.array(self.scales)
        off = misses(best)
        slopes = np.column_stack([(misses(best + nudge) - off) / NUDGE for nudge in NUDGE * np.eye(len(best))])
        for _ in range(ROUNDS):
            weights = _weights(off)
            moved = best - np.clip(np.linalg.lstsq(slopes * weights[:, None], off * weights, rcond=None)[0], -1, 1)
            now = misses(moved)
            if np.linalg.norm(now * _weights(now)) < np.linalg.norm(off * weights):
                best, off = moved, now
        self.scale(best)
        self.misfit = float(np.abs(off).max())


def twin_of(runner: TrialRunner) -> Twin | None:
    """None where the simulator does not know the engine, the GPU or the model, or can't come near the baseline."""
    facts, first = runner.rig.facts, runner.runs[0]
    if facts.simulated or facts.engine != "vllm" or not knows_flags(facts):
        return None
    if len({gpu.name for gpu in facts.gpus}) != 1 or not (gpu := profile_of(facts.gpus[0].name)):
        return None
    machine = Machine(gpu=gpu, count=len(facts.gpus), hosts=len({gpu.host for gpu in facts.gpus}))
    kept = {level: first.levels.get(level, first) for level in runner.searched_levels}
    loads = {level: _shortened(runner.journal.run(run.file).load, run.summary) for level, run in kept.items()}
    with suppress(InputError, Crashed):
        twin = Twin(runner, machine, loads)
        twin.match([first])
        return twin if twin.misfit < USELESS else None
    return None


def _weights(misses: Floats) -> Floats:
    """A large miss may be an effect that the simulator lacks, which no scale should be bent to explain."""
    weights: Floats = np.maximum(1, np.abs(misses) / CLOSE) ** -0.5
    return weights


def _scaled(fit: Coefficients, logarithms: Sequence[float]) -> Coefficients:
    groups = zip(_SCALED, logarithms, strict=True)
    factors = {name: math.exp(power * logarithm) for group, logarithm in groups for name, power in group.items()}
    fit = replace(fit, **{name: getattr(fit, name) * factor for name, factor in factors.items()})
    return replace(fit, voltage_knee=min(fit.voltage_knee, HIGHEST_KNEE))


def _scores(summary: Summary, metrics: Sequence[Metric]) -> Floats:
    return np.array([score_of(summary, metric) for metric in metrics], dtype=float)


def _shortened(load: Load, measured: Summary) -> Load:
    fewest = min(part.requests.sent for part in measured.classes.values())
    if not load.duration_s or fewest <= ENOUGH_REQUESTS:
        return load
    least_s = REPLIES_A_WINDOW * (measured.e2e_s.p95 or 0.0)
    window_s = min(load.duration_s, max(least_s, load.duration_s * ENOUGH_REQUESTS / fewest))
    return replace(load, duration_s=window_s, warmup_s=min(load.warmup_s, window_s))
