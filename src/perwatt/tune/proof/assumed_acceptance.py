"""How much a simulated gain depends on the acceptance of drafts, which the simulator can only assume."""

import math
from functools import lru_cache

from msgspec.structs import replace

from perwatt.analysis.score import score, score_of
from perwatt.analysis.summary import summarize
from perwatt.engines.setting_rules import runs_speculation
from perwatt.records.load import Load
from perwatt.records.settings import Settings
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.acceptance import assumed_for
from perwatt.tune.day import weighted
from perwatt.tune.history import History


@lru_cache(maxsize=1)
def acceptance_reach(history: History, file: str) -> tuple[float, float]:
    """How far the gain of the recipe in this run falls and rises, as a score, over the plausible range of acceptance.

    The recipe stays as it is, pace included. These runs are not charged to the budget.
    """
    run = next(run for run in history.runs if run.file == file)
    if not history.study.engine.simulate or not runs_speculation(run.settings, history.facts):
        return 0.0, 0.0
    files = {level: each.file for level, each in run.levels.items()} or {"": file}
    loads = {level: history.read_run(name).load for level, name in files.items()}
    scores = _scores(history, run.settings, loads)
    # The recipe's loads carry its clients' settings, which matter little to how the baseline responds to acceptance.
    before = _scores(history, {}, loads) if runs_speculation({}, history.facts) else [0.0] * 3
    low, mean, high = (after - base for after, base in zip(scores, before, strict=True))
    return (
        (mean - min(low, mean, high), max(low, mean, high) - mean) if math.isfinite(low + mean + high) else (0.0, 0.0)
    )


def _scores(history: History, settings: Settings, loads: dict[str, Load]) -> list[float]:
    """At the low end of the range, at the mean, and at the high end."""
    rig, goal, scores = SimulatedRig(history.study), history.goal, []
    rig.apply(settings)
    if (method := rig.speculation) is None:
        return [0.0] * 3
    for end in range(3):
        summaries = {level: summarize(rig.run(_at(load, method, end))) for level, load in loads.items()}
        if history.day:
            found = score(goal, amount) if (amount := weighted(goal, history.day, summaries)) else None
        else:
            found = score_of(summaries[""], goal)
        scores.append(math.nan if found is None else found)
    return scores


def _at(load: Load, method: str, end: int) -> Load:
    classes = {name: replace(each, acceptance=assumed_for(each, method)[end]) for name, each in load.classes.items()}
    return replace(load, classes=classes)
