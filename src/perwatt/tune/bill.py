"""The answer for a whole day: each level before and after, the kWh and their cost, and the GPUs that are needed."""

import math
from collections.abc import Mapping

from perwatt.analysis.summary import pool
from perwatt.records.day import IDLE, Day
from perwatt.records.reasons import Headroom
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.records.summary import Summary
from perwatt.records.tune_result import FreedGpu, LevelResult, PerDay, Trial
from perwatt.results.journal import Measured
from perwatt.tune.catalogue.fewer_gpus import gpus_in_use, replicas_of
from perwatt.tune.day import mean_power_w
from perwatt.tune.history import History
from perwatt.workload.source import streams_of

HOURS = 24


def level_results(
    history: History, before: list[Measured], after: list[Measured], room: Headroom | None
) -> list[LevelResult]:
    """`before` and `after` were measured at every level."""
    levels = history.day.levels if history.day else []
    results = []
    for level in levels:
        files = [[run.levels[level.name].file for run in side] for side in (before, after)]
        baseline, best = (pool([history.read_run(file) for file in side]) for side in files)
        # A closed loop has the rate that the server gives it.
        rate_per_s = level.rate_per_s or baseline.requests.sent / baseline.duration_s
        replicas = None
        if room and room.held_per_s and room.baseline_per_s:
            each = room.held_per_s / room.peak_per_s / replicas_of(after[0].settings, history.facts)
            replicas = max(1, math.ceil((1 + history.study.headroom) * level.work / each - 1e-9))
        result = LevelResult(
            name=level.name,
            rate_per_s=rate_per_s,
            share_of_time=level.share_of_time,
            baseline=baseline,
            best=best,
            runs=files[1],
            replicas=replicas,
        )
        results.append(result)
    return results


def per_day(history: History, levels: list[LevelResult], baseline: Trial, best: Trial, freed: int) -> PerDay | None:
    """None for a closed loop, whose work in a day depends on the server's speed."""
    study, day = history.study, history.day
    if all(map(streams_of, history.load.classes.values())):
        return None
    before_w = _power_w(day, {level.name: level.baseline for level in levels}, baseline.summary)
    after_w = _power_w(day, {level.name: level.best for level in levels}, best.summary)
    if before_w is None or after_w is None or baseline.summary is None:
        return None
    kwh, gpus = (before_w * HOURS / 1000, after_w * HOURS / 1000), len(baseline.summary.gpus)
    rents = [count * HOURS * (study.price_per_gpu_hour or 0) for count in (gpus, gpus - freed)]
    costs = [used * (study.price_per_kwh or 0) + rent for used, rent in zip(kwh, rents, strict=True)]
    priced, idle_w = bool(study.price_per_kwh or study.price_per_gpu_hour), _idle_power_w(levels, baseline.summary)
    return PerDay(
        baseline_kwh=kwh[0],
        best_kwh=kwh[1],
        baseline_cost=costs[0] if priced else None,
        best_cost=costs[1] if priced else None,
        baseline_rent=rents[0] if priced else None,
        best_rent=rents[1] if priced else None,
        idle_kwh=None if idle_w is None else idle_w * HOURS / 1000,
    )


def _idle_power_w(levels: list[LevelResult], baseline: Summary) -> float | None:
    if idle := next((level.baseline.energy for level in levels if level.name == IDLE), None):
        return idle.mean_power_w
    return baseline.energy.idle_power_w if baseline.energy else None


def freed_gpus(facts: RigFacts, recipe: Settings) -> list[FreedGpu]:
    """The GPUs that the baseline uses and the recipe does not. Engines take the first GPUs of the list."""
    freed = facts.gpus[gpus_in_use(recipe, facts) : gpus_in_use({}, facts)]
    return [FreedGpu(uuid=gpu.uuid, index=gpu.index, host=gpu.host) for gpu in freed]


def _power_w(day: Day | None, by_level: Mapping[str, Summary], summary: Summary | None) -> float | None:
    if day:
        return mean_power_w(day, by_level)
    return summary.energy.mean_power_w if summary and summary.energy else None
