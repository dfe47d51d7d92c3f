"""The gains that the search measured, and that a limit or a lack of headroom ruled out."""

import math
from collections.abc import Mapping

import numpy as np

from perwatt.analysis.score import lead, to_share
from perwatt.knobs.families import is_pace
from perwatt.records.day import IDLE
from perwatt.records.metric import ENERGY
from perwatt.records.note import Note
from perwatt.records.settings import Settings, settings_key
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Offer, Trial
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof import parts
from perwatt.tune.wording.knob_effects import blocked_note
from perwatt.tune.wording.offers import offer, offer_without_headroom


def offers_of(surrogate: Surrogate, trials: Mapping[str, Trial], recipe: Settings) -> tuple[list[Offer], list[Note]]:
    """Past a limit: the best pace alone, the nearest to passing, and the best. Then the best that lacks headroom."""
    history, goal = surrogate.history, surrogate.history.goal.name
    baseline = trials[settings_key({})].summary or history.baseline
    blocked = parts.blocked(surrogate, trials, recipe)
    best = sorted(blocked, key=lambda each: (each.rescues, each.gained), reverse=True)
    paced = [each for each in best if all(map(is_pace, each.trial.settings))]
    offers, notes = [], []
    for each in {settings_key(each.trial.settings): each for each in (*paced[:1], *blocked[:1], *best[:1])}.values():
        if each.needs and each.gained > 0:
            gain = gain_of(history, each.trial, baseline)
            offers.append(offer(each, gain, goal, recipe, baseline, history.study.workload))
        else:
            notes.append(Note("blocked-by-limit", "advice", blocked_note(each, goal, recipe)))
    short = [trial for key in map(settings_key, history.short_of_headroom) if (trial := trials[key]).summary]
    if short:
        gain, trial = max(((gain_of(history, trial, baseline), trial) for trial in short), key=lambda pair: pair[0])
        offers.append(offer_without_headroom(trial, gain, baseline, history.wanted_per_s, history.study.headroom))
    return offers, [*notes, *(Note("offer", "detail", each.text) for each in offers)]


def gain_of(history: History, trial: Trial, baseline: Summary) -> float:
    """A trial of the search against the baseline. Energy is that of the whole day, where there is one."""
    if history.day and history.goal == ENERGY and (gain := _gain_over_the_day(history, trial.settings)) is not None:
        return gain
    return to_share(history.goal, lead(history.goal, baseline, trial.summary) or 0.0)


def _gain_over_the_day(history: History, settings: Settings) -> float | None:
    """The search plays only some levels, and the saving at the others is interpolated by work.

    An idle GPU draws no more than it did at any level that was played, so the saving at rest is at least that.
    """
    assert history.day
    before, after = history.runs[0].levels, max((run.levels for run in history.runs_of(settings)), key=len)
    played = sorted((level for level in history.day.levels if level.name in after), key=lambda level: level.work)
    saved = {
        level.work: to_share(ENERGY, gained)
        for level in played
        if (gained := lead(ENERGY, before[level.name].summary, after[level.name].summary)) is not None
    }
    least_w = min((used.mean_power_w for part in after.values() if (used := part.summary.energy)), default=math.inf)
    joules, shares = [], []
    for level in history.day.levels:
        if (energy := before[level.name].summary.energy) is None or not saved:
            return None
        joules.append(level.share_of_time * energy.mean_power_w)
        if level.name == IDLE:
            shares.append(1 - least_w / energy.mean_power_w if least_w < energy.mean_power_w else 0.0)
        else:
            shares.append(float(np.interp(level.work, list(saved), list(saved.values()))))
    return float(np.average(shares, weights=joules))
