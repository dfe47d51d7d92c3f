"""Runs that did not reach a steady state prove nothing, for a setting or against it."""

from collections.abc import Sequence

from perwatt.knobs.families import is_pace
from perwatt.records.reasons import TooShort
from perwatt.records.summary import Summary
from perwatt.results.journal import Judged, Measured
from perwatt.tune.history import History
from perwatt.tune.timing import paced_duration_s


def too_short_side(
    history: History, pairs: Sequence[tuple[Measured, Measured]], before: Summary, after: Summary
) -> TooShort | None:
    """The side of a proof with half or more of its runs too short. One such run among several may be chance."""
    if _breaks_a_latency_limit(history, after, before):
        return None
    for side in zip(*pairs, strict=True):
        needed_s = [run.needs_duration_s for run in side if run.needs_duration_s]
        if 2 * len(needed_s) >= len(side):
            return TooShort(side[0].settings, max(needed_s))
    return None


def too_short_to_judge(history: History) -> TooShort | None:
    """The baseline, or else the setting that longer runs might have let win, with the duration that it needs."""
    if needed_s := history.runs[0].needs_duration_s:
        may_pace = any(is_pace(proposal.knob) for proposal in history.plan.knobs)
        return TooShort({}, max(needed_s, paced_duration_s(history.study) if may_pace else 0.0))
    found = [judged.reason for judged in history.all(Judged) if isinstance(judged.reason, TooShort)]
    found += [
        TooShort(run.settings, run.needs_duration_s)
        for run in history.runs
        if run.needs_duration_s
        and run.stage == "search"
        and not _breaks_a_latency_limit(history, run.summary, history.baseline)
    ]
    return max(found, key=lambda each: each.needs_duration_s, default=None)


def _breaks_a_latency_limit(history: History, summary: Summary, baseline: Summary) -> bool:
    """A server that is too slow while it still fills up would be no faster in a longer run."""
    return any(limit.metric.is_latency and limit.broken(summary, baseline) for limit in history.all_limits)
