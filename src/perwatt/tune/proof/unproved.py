"""The proof shows that a recipe helps as a whole. This says which of its changes no run has shown to be needed."""

from collections import defaultdict
from statistics import NormalDist, fmean

from msgspec.structs import replace

from perwatt.analysis.intervals import TAIL
from perwatt.analysis.score import lead
from perwatt.records.settings import Settings, settings_key
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate

SAME_SCORE = 0.003  # Runs that differ by less in every metric are the same.
TIGHT_SLACK = 0.1  # in score. With less, a p95 is worse than the baseline's, and noise may carry it past the tolerance.
CLEAR_ROOM = 0.15  # in score, which is over three times the noise of a difference between two runs


def unproved_changes(surrogate: Surrogate, recipe: Settings) -> list[str]:
    return [knob for knob in recipe if not is_worse(surrogate, recipe, surrogate.space.undo(recipe, knob))]


def is_worse(surrogate: Surrogate, recipe: Settings, undone: Settings) -> bool:
    """Whether the recipe without a change is worse beyond the noise, breaks a limit, or does not run at all."""
    history, faults = surrogate.history, surrogate.faults
    if not undone:  # The proof compared just these two.
        return True
    runs = [run for run in history.runs_of(undone) if run.against is None]
    if surrogate.space.refusal(undone) or faults.banned(undone) or settings_key(undone) in faults.lossy:
        return True
    if any(run.cut for run in runs) or makes_room(history, recipe, undone):
        return True
    if history.facts.simulated and runs:  # The search's simulated runs have the same requests, and no noise.
        loss = lead(history.goal, runs[0].summary, history.runs_of(recipe)[0].summary) or 0.0
        if loss > SAME_SCORE or history.breaches(runs[0].summary, history.baseline):
            return True
    # The search keeps the luckiest of all the values, so the test has Bonferroni's correction for their number.
    sds = NormalDist().inv_cdf(1 - TAIL / sum(size - 1 for size in surrogate.space.sizes))
    loss, sd = surrogate.unshrunk_gain_of(recipe, over=undone)
    chance = surrogate.feasibility(surrogate.space.points([undone]))[0]
    return bool(loss > sds * sd or chance < TAIL)


def makes_room(history: History, recipe: Settings, undone: Settings) -> bool:
    """Whether a change plainly improves a latency that is near its limit without it, even if it saves nothing.

    Larger CUDA graphs do that for TTFT under speculation. Without them, the recipe would often fail its proof.
    """
    if not (history.runs_of(recipe) and history.runs_of(undone)):
        return False
    slacks: dict[str, list[tuple[float, float]]] = defaultdict(list)  # at each level: with the change, and without
    for limit in history.searched_limits:
        own, other = (limit.slack(history.runs_of(side)[0].summary, history.baseline) for side in (recipe, undone))
        if limit.metric.is_latency and own is not None and other is not None:
            slacks[replace(limit.metric, level="").name].append((own, other))
    return any(
        min(other for _, other in pairs) < TIGHT_SLACK and fmean(own - other for own, other in pairs) > CLEAR_ROOM
        for pairs in slacks.values()
    )
