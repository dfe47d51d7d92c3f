"""What the user's consent would buy: lower precision, or a draft head that would have to be downloaded."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.summary import summarize
from perwatt.knobs.families import PACE_TPOT
from perwatt.records.errors import Crashed
from perwatt.records.note import Note
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.tune_result import Offer
from perwatt.rigs.simulated import SimulatedRig
from perwatt.tune.catalogue.choose_knobs import choose_knobs, published_head
from perwatt.tune.flat.simulated import joules_per_token, simulate_levels
from perwatt.tune.history import History
from perwatt.wording.phrases import percent

QUANTIZE = "--quantize"


def speedup_offers(history: History, recipe: Settings, gain: float) -> tuple[list[Offer], list[Note]]:
    """`gain` is the recipe's. No engine is started for an offer, so only a simulated study has a figure for one."""
    study = history.study
    if not history.plan.paces or study.knobs:
        return [], []
    offers, notes = [], []
    if change := _change_with(history, replace(study, quantize=True)):
        caveat = f"It changes the output a little, which tune measures on a real engine. Add {QUANTIZE}"
        if not history.facts.simulated:
            text = f"FP8 weights shorten every step, and a pace turns that into less energy. {caveat}"
            notes.append(Note("could-quantize", "advice", text))
        for settings, more in _simulated_gains(history, recipe, change):
            total = 1 - (1 - gain) * (1 - more)
            saving = f"{percent(total)} less energy in all, within the same limits"
            text = f"With FP8 weights: {saving} (not yet proved). {caveat}"
            offers.append(Offer(settings=settings, gain=total, slo="", flag=QUANTIZE, text=text))
            notes.append(Note("offer", "detail", text))
    head = None if study.draft else published_head(study, history.facts)
    if head and _change_with(history, replace(study, draft=head)):
        text = (
            "This model has a published draft head, which was not tried because the engine would download it. "
            f"Speculation with a pace is often the largest saving at the same latency. Add --draft {head}"
        )
        notes.append(Note("could-draft", "advice", text))
    return offers, notes


def _change_with(history: History, allowing: Study) -> dict[str, Any]:
    """The first step of the speed-up that this study would add to the plan."""
    if allowing == history.study:
        return {}
    usual, wider = (choose_knobs(s, history.facts, history.goal, history.peak_load) for s in (history.study, allowing))
    added = (lever for lever in wider.levers if lever.speeds_up and lever not in usual.levers)
    return next((lever.steps[lever.first] for lever in added), {})


def _simulated_gains(history: History, recipe: Settings, change: Settings) -> Iterator[tuple[dict[str, Any], float]]:
    """The recipe with this change and a pace, and the share of the recipe's energy that it saves, if that is enough."""
    if not history.facts.simulated or not history.study.engine.simulate:
        return
    first, rig = history.runs[0], SimulatedRig(history.study)
    shares = {level.name: level.share_of_time for level in history.day.levels} if history.day else {"": 1.0}
    loads = {
        level: (history.read_run(first.levels.get(level, first).file).load, share)
        for level, share in shares.items()
        if share
    }
    settings = {PACE_TPOT: history.plan.paces[PACE_TPOT], **history.plan.with_pace, **recipe, **change}
    try:
        before, after = (
            {level: summarize(run) for level, run in simulate_levels(rig, side, loads).items()}
            for side in (recipe, settings)
        )
    except Crashed:
        return
    if (more := 1 - joules_per_token(after, loads) / joules_per_token(before, loads)) >= history.study.min_gain:
        yield dict(sorted(settings.items())), more
