"""The flat-latency settings of a model, a GPU and a load, straight from the simulator. Nothing is proved or written."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from perwatt.analysis.score import from_share
from perwatt.analysis.summary import summarize
from perwatt.records.errors import Crashed
from perwatt.records.load import Load
from perwatt.records.metric import ENERGY
from perwatt.records.run import Run
from perwatt.records.settings import Settings, settings_key, without_defaults
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.rigs.simulated import SimulatedRig
from perwatt.tune.catalogue.choose_knobs import choose_knobs
from perwatt.tune.flat.descent import Descent
from perwatt.tune.flat.outcome import Outcome, distinct_limits
from perwatt.tune.limits import Limit, limits_of
from perwatt.tune.paces import with_first_paces

Loads = Mapping[str, tuple[Load, float]]  # each level's load and its share of the time, with the heaviest last


class FlatLatency(NamedTuple):
    settings: dict[str, Any]  # empty if nothing saves the study's `min_gain` within its limits
    gain: float  # the share of the energy that is saved, over all levels
    baseline: dict[str, Summary]  # by level
    best: dict[str, Summary]


def flat_latency(study: Study, loads: Loads | None = None, *, refine: bool = False) -> FlatLatency:
    """Speculation, FP8 if the study allows it, a clock unless `gpu_control` is False, and one pace for all levels.

    It takes three to ten runs at each level. With `refine` it also tries other draft lengths and fewer GPUs, which
    takes about twice as many. Raises Crashed if the baseline does not start.
    """
    rig, loads = SimulatedRig(study), loads or {"": (study.load, 1.0)}
    limits, runs = distinct_limits(limits_of(study), study.workload), simulate_levels(rig, {}, loads)
    baseline = {level: summarize(run) for level, run in runs.items()}
    summaries, outcomes = {settings_key({}): baseline}, {}

    def measure(settings: Settings) -> Outcome | None:
        if (key := settings_key(settings)) not in summaries:
            try:
                summaries[key] = {name: summarize(run) for name, run in simulate_levels(rig, settings, loads).items()}
            except Crashed:
                return None
        gain = math.log(joules_per_token(baseline, loads) / joules_per_token(summaries[key], loads))
        outcomes[key] = Outcome(without_defaults(settings), gain, _slack(limits, summaries[key], baseline), True)
        return outcomes[key]

    plan = choose_knobs(study, rig.facts, ENERGY, [*loads.values()][-1][0])
    plan, min_gain = with_first_paces(plan, limits, [*runs.values()]) if plan.paces else plan, study.min_gain
    if plan.paces and (unchanged := measure({})):
        descent = Descent(plan, measure, from_share(ENERGY, min_gain))
        first = descent.first_pass(unchanged)
        if refine:
            descent.refine(first)
    within = [outcome for outcome in outcomes.values() if min(outcome.slack.values(), default=0.0) >= 0]
    best = max(within, key=lambda outcome: outcome.value, default=None)
    if best is None or (gain := -math.expm1(-best.gain)) < min_gain:
        return FlatLatency({}, 0.0, baseline, baseline)
    return FlatLatency(best.settings, gain, baseline, summaries[settings_key(best.settings)])


def simulate_levels(rig: SimulatedRig, settings: Settings, loads: Loads) -> dict[str, Run]:
    rig.apply(settings)
    return {level: rig.run(load) for level, (load, _) in loads.items()}


def joules_per_token(summaries: Mapping[str, Summary], loads: Loads) -> float:
    """Over the time that the levels share."""
    shared = [(summaries[level], share) for level, (_, share) in loads.items()]
    power_w = sum(share * (summary.energy.mean_power_w or 0.0) for summary, share in shared if summary.energy)
    return power_w / (sum(share * (summary.output_tokens_per_s or 0.0) for summary, share in shared) or 1.0)


def _slack(
    limits: list[Limit], summaries: Mapping[str, Summary], baseline: Mapping[str, Summary]
) -> dict[Limit, float]:
    return {
        replace(limit, metric=replace(limit.metric, level=level)): slack
        for level, summary in summaries.items()
        for limit in limits
        if (slack := limit.slack(summary, baseline[level])) is not None
    }
