"""Each setting that was tried, with its metrics and its status."""

import math
from typing import Any

from perwatt.analysis.score import score, score_of
from perwatt.records.metric import Metric
from perwatt.records.reasons import Reason
from perwatt.records.settings import settings_key
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Status, Trial
from perwatt.results.journal import Measured
from perwatt.tune.history import History
from perwatt.tune.limits import Limit
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.confirm import judgements
from perwatt.tune.wording.day import short_of_headroom
from perwatt.tune.wording.knob_effects import near_limit
from perwatt.tune.wording.reasons import IDLE_CAP, IDLE_PACE, reason_text


def trials_of(surrogate: Surrogate) -> dict[str, Trial]:
    """By the key of their settings, in the order tried. Their metrics are the search's, all from the same requests."""
    history = surrogate.history
    tried = {settings_key(settings): settings for settings in history.attempted}
    baseline = _summary(history, _searched(history, {})) or history.baseline
    trials = {}
    for key, settings in tried.items():
        runs = _searched(history, settings)
        summary = _summary(history, runs)
        status, reason = _status(surrogate, settings, summary, baseline)
        files, text = [run.file for run in runs], reason_text(reason) if reason else None
        trials[key] = Trial(
            settings=settings,
            status=status,
            reason=text,
            summary=summary,
            runs=files,
            fidelity=history.fidelity_of(settings),
        )
    return trials


def _searched(history: History, settings: dict[str, Any]) -> list[Measured]:
    runs = [run for run in history.runs_of(settings) if run.against is None]
    return [run for run in runs if not run.cut] or runs


def _summary(history: History, runs: list[Measured]) -> Summary | None:
    """The middle run by the goal. Repeats send the same requests, so pooling them would count each twice."""
    ordered = sorted(runs, key=lambda run: score_of(run.summary, history.goal) or 0.0)
    return ordered[(len(ordered) - 1) // 2].summary if ordered else None


def _status(
    surrogate: Surrogate, settings: dict[str, Any], summary: Summary | None, baseline: Summary
) -> tuple[Status, Reason | None]:
    history, faults = surrogate.history, surrogate.faults
    runs = _searched(history, settings)
    if (crash := faults.crash(settings)) or summary is None:
        return "crashed", crash
    if bad_text := faults.bad_text(settings):
        return "bad-output", bad_text
    if lossy := faults.lossy.get(settings_key(settings)):
        return "over-limit", lossy[1]
    if cut := runs[0].cut:
        return "cut-short", cut
    if all(run.idle_pace for run in runs):
        return "ok", IDLE_PACE
    if settings in history.short_of_headroom:
        return "over-limit", short_of_headroom(history.wanted_per_s, history.study.headroom)
    if judged := judgements(history, settings):
        outcome, reason = judged[-1].outcome, reason_text(judged[-1].reason)
        past = outcome in ("over-limit", "near-limit")
        return "over-limit" if past else "ok", f"in confirmation, {reason}" if past or outcome in (
            "no-gain",
            "faulty",
        ) else None
    broken = [limit for limit in history.searched_limits if limit.broken(summary, baseline)]
    for limit in broken:
        if _wholly_past(surrogate, limit, runs):
            return "over-limit", limit.breach(summary, baseline)
    if all(run.idle_cap for run in runs):
        return "ok", IDLE_CAP
    if broken and settings:
        return "ok", near_limit(broken[0].breach(summary, baseline))
    return "ok", None


def _wholly_past(surrogate: Surrogate, limit: Limit, runs: list[Measured]) -> bool:
    """A short run's p95 is uncertain twice over: from its few requests, and from run to run."""
    own, base = _ends(runs, limit.metric), _ends(_searched(surrogate.history, {}), limit.metric)
    if not own or not (base or limit.slo_s is not None):
        return False
    (own_score, own_reach, _), (base_score, _, base_reach) = own, base or (0.0, 0.0, 0.0)
    noise = 2 * surrogate.noise_sd(limit)
    reaches = [own_reach, noise / math.sqrt(len(runs)), *([base_reach, noise] if limit.slo_s is None else [])]
    return own_score + math.hypot(*reaches) < limit.floor(base_score)


def _ends(runs: list[Measured], metric: Metric) -> tuple[float, float, float] | None:
    """The mean score, and how far its interval reaches up and down."""
    ends = []
    for run in runs:
        if (own := score_of(run.summary, metric)) is not None:
            best, worst = (
                (score(metric, end) for end in run.bounds[metric.name]) if metric.name in run.bounds else (own, own)
            )
            ends.append((own, max(0.0, best - own), max(0.0, own - worst)))
    if not ends:
        return None
    mean, up, down = (sum(column) / len(ends) for column in zip(*ends, strict=True))
    return mean, up / math.sqrt(len(ends)), down / math.sqrt(len(ends))
