"""The tuner's side of the search for flat latency: replay it on the history, up to the first trial that is missing."""

from functools import partial

from perwatt.analysis.score import from_share, lead, score
from perwatt.records.metric import Metric
from perwatt.records.reasons import Breach, Cut
from perwatt.records.settings import Settings, settings_key, without_defaults
from perwatt.records.units import parse_seconds
from perwatt.results.journal import Judged
from perwatt.tune.budget import TIME_MARGIN
from perwatt.tune.flat.descent import Descent
from perwatt.tune.flat.outcome import Outcome, distinct_limits, margin
from perwatt.tune.flat.pace_fit import Measure, faster_pace_s, fit_pace, sets_latency
from perwatt.tune.model.surrogate import FAR_PAST_LIMIT
from perwatt.tune.paces import rounded_pace
from perwatt.tune.proof.headroom import headroom_s, likely_short_of_headroom, with_faster_paces
from perwatt.tune.proof.sizing import MIN_PAIRS, pair_s, proof_s
from perwatt.tune.search.state import Choice, SearchState


class _Missing(Exception):
    """The replay has come to settings that have not been measured."""

    def __init__(self, settings: Settings) -> None:
        self.settings = without_defaults(settings)


def flat_latency_trial(state: SearchState) -> Choice:
    """The next trial of the descent, of a pace for what another strategy has found, or after a failed proof."""
    history = state.history
    if not history.plan.paces:
        return None
    # The first pass may use the time that is kept for a second proof and for the parts: it finds most of the gain.
    proof = proof_s(state.surrogate, state.budget, state.surrogate.leader())
    urgent_s = max(state.spare_s, state.budget.left_s - TIME_MARGIN * proof - headroom_s(state.budget))
    urgent, spare = partial(_outcome, state, urgent_s), partial(_outcome, state, state.spare_s)
    if (baseline := urgent({})) is None:
        return None
    try:
        _back_off(state, urgent)
        for settings in with_faster_paces(history):  # A large gain is at stake, and needs only a short proof.
            _outcome(state, state.budget.left_s - (MIN_PAIRS + 1) * pair_s(state.budget, settings), settings)
        best = Descent(history.plan, urgent, state.surrogate.min_gain).first_pass(baseline)
        Descent(history.plan, spare, state.surrogate.min_gain).refine(best)
        _refit_incumbent(state, spare)
    except _Missing as missing:
        return missing.settings
    return None


def _outcome(state: SearchState, within_s: float, settings: Settings) -> Outcome | None:
    """From the first run of these settings, so that a later one does not change the path that is replayed."""
    history, faults = state.history, state.surrogate.faults
    settings = history.space.active(settings)
    if settings and likely_short_of_headroom(history, settings):
        return None
    if not (runs := history.runs_of(settings)):
        is_open = faults.open_to_try(settings) and not state.other_lanes.have(settings)
        if is_open and state.budget.fits(settings, within_s):
            raise _Missing(settings)
        return None
    gain = lead(history.goal, history.baseline, runs[0].summary)
    if gain is None or faults.banned(settings) or settings_key(settings) in faults.lossy:
        return None
    limits = distinct_limits(history.searched_limits, history.study.workload)
    if cut := runs[0].cut:  # Its figures are of part of a run, but a faster pace may cure the limit that ended it.
        broken = {
            limit: -FAR_PAST_LIMIT for limit in limits if isinstance(cut, Cut) and limit.metric.name == cut.metric
        }
        return Outcome(settings, gain, broken, history.facts.simulated) if broken else None
    slack = {limit: each for limit in limits if (each := limit.slack(runs[0].summary, history.baseline)) is not None}
    return Outcome(settings, gain, slack, history.facts.simulated)


def _refit_incumbent(state: SearchState, measure: Measure) -> None:
    """A flag that another strategy has added may have made room for a slower pace."""
    incumbent = state.surrogate.incumbent() or {}
    if incumbent and not state.history.all(Judged) and (outcome := measure(incumbent)):
        for knob in state.history.plan.paces:
            if knob in incumbent:
                outcome = fit_pace(outcome, knob, measure, max_runs=1)


def _back_off(state: SearchState, measure: Measure) -> None:
    """A recipe whose pace broke a limit in its proof gets a trial at the pace that would have kept it."""
    history, judged = state.history, state.history.last(Judged)
    if not judged or not isinstance(breach := judged.reason, Breach):
        return
    recipe = judged.settings
    for limit in (limit for limit in history.all_limits if limit.metric.name == breach.metric):
        for knob in history.plan.paces:
            if knob in recipe and sets_latency(knob, recipe, limit):
                room = _slack(breach) - margin(limit, history.facts.simulated)
                measure({**recipe, knob: rounded_pace(faster_pace_s(parse_seconds(recipe[knob], knob), room))})


def _slack(breach: Breach) -> float:
    metric = Metric.parse(breach.metric)
    if breach.slo_s is not None:
        return score(metric, breach.seen) - score(metric, breach.slo_s)
    return (breach.gained or 0.0) - from_share(metric, -breach.tolerance)
