"""Whether a run reached a steady state, and the warm-up and the duration that its traffic needs.

An engine fills up over the time that a reply takes. Until it has, it is faster than it will be, and keeps up with more
than it can. `bench`, `tune`, `sweep` and `check` all judge their runs here.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.latency import Samples, latencies
from perwatt.analysis.losses import without_lost
from perwatt.records.load import DEFAULT_DURATION_S, RequestClass, Timing
from perwatt.records.run import RequestRecord, Run
from perwatt.records.study import Study

# A run is too short past any of these limits. They are lenient, because they overrule what a user asked for.
LONGEST_REPLY_SHARE = 0.75  # of the window
MAX_MISSING_SHARE = 0.2  # of the steady work in flight, on average over the window
MAX_GROWTH = 0.1  # of the tokens that the window's requests asked for
HARDLY_ANY = 4  # Up to this many finished requests are hardly any, if this many times more are unfinished.

# Where perwatt chooses, it aims for these.
REPLIES_A_WINDOW = 3
MISSING_SHARE, MISSING_SHARE_IF_WARMUP_GIVEN = 0.02, 0.05
GROWTH, GROWTH_AT_CAPACITY = 0.05, 0.02  # A rate at which the work grows by some share is that much above capacity.
SLACK = 1.25  # A run this near to what it needs is not repeated, and a repeat is this much longer than it needs.
LONG_REPLY = 0.9  # Replies up to a long one take this share of the time that requests are in flight.
LONGEST_FOR_WAITS_S = 1800.0  # Time in a queue lengthens a window only up to this: near saturation it has no bound.
LONGEST_CHOSEN_S = 4 * 3600.0
MAX_REPEATS = 3


class _Needs(NamedTuple):
    """What a run shows of its slowest class."""

    reply_s: float  # the p95, without time in a queue
    long_reply_s: float  # also covers rare replies that hold much of the work, and all turns of a conversation
    with_wait_s: float  # the p95 from the send to the last token
    missing_s: float  # the seconds of steady work that the window lacks, because the warm-up was too short
    hardly_any_finished: bool


def needed_duration_s(run: Run) -> float | None:
    """None if the run was long enough. Otherwise a duration that would be."""
    if not _ended_by_time(run) or not _made_tokens(run):
        return None
    needs, window_s = _needs(run), run.window_end_s - run.window_start_s
    if not (
        needs.reply_s > LONGEST_REPLY_SHARE * window_s
        or needs.missing_s > MAX_MISSING_SHARE * window_s
        or needs.hardly_any_finished
        or _growth(run) > MAX_GROWTH
    ):
        return None
    for_replies_s = SLACK * REPLIES_A_WINDOW * max(needs.long_reply_s, min(needs.with_wait_s, window_s))
    return rounded_up(max(for_replies_s, needs.missing_s / MISSING_SHARE_IF_WARMUP_GIVEN, 2 * window_s))


def longer_timing(
    study: Study, runs: Sequence[Run], *, counts_waits: bool = True, max_growth: float = GROWTH
) -> Timing | None:
    """The timing to repeat these runs with, or None where they will do or the study has fixed what they lack.

    A load that is meant to saturate the server has a queue on purpose, and turns `counts_waits` off.
    """
    runs = [run for run in runs if _made_tokens(run) and not run.cut_short]
    if not runs:
        return None
    had = Timing(
        max(run.load.warmup_s for run in runs),
        max(run.load.duration_s or max(run.window_end_s - run.window_start_s, DEFAULT_DURATION_S) for run in runs),
    )
    warmup_s, duration_s, lacks_warmup = 0.0, 0.0, False
    for run in runs:
        needs, growth = _needs(run), _growth(run)
        warmup_s = max(warmup_s, needs.long_reply_s, 2 * had.warmup_s / SLACK if growth > max_growth else 0.0)
        if counts_waits and not growing_backlog(run):  # An overloaded server's queue grows with any window.
            warmup_s = max(warmup_s, min(needs.with_wait_s, LONGEST_FOR_WAITS_S / (SLACK * REPLIES_A_WINDOW)))
        if study.warmup_s is not None:
            duration_s = max(duration_s, needs.missing_s / MISSING_SHARE_IF_WARMUP_GIVEN)
        duration_s = max(duration_s, REPLIES_A_WINDOW * warmup_s, (needed_duration_s(run) or 0.0) / SLACK)
        lacks_warmup |= _ended_by_time(run) and (
            growth > max_growth or needs.missing_s > MISSING_SHARE * had.duration_s
        )
    chooses_duration = not (study.duration_s or study.requests)
    lacks_duration = chooses_duration and duration_s > SLACK * had.duration_s
    # A longer warm-up does not help a window that is shorter than a reply.
    can_warm_up = study.warmup_s is None and (
        chooses_duration or all(_needs(run).reply_s <= LONGEST_REPLY_SHARE * had.duration_s for run in runs)
    )
    if not (lacks_duration or (lacks_warmup and can_warm_up)):
        return None
    duration_s = min(rounded_up(SLACK * duration_s), LONGEST_CHOSEN_S) if lacks_duration else 0.0
    duration_s = max(duration_s, had.duration_s)
    warmup_s = min(math.ceil(SLACK * warmup_s), duration_s) if study.warmup_s is None else 0.0
    timing = Timing(max(warmup_s, had.warmup_s), duration_s)
    return None if timing == had else timing


def rounded_up(seconds: float) -> float:
    """To a time that is easy to type: whole seconds, tens of seconds from a minute on, and minutes from two on."""
    step_s = 1 if seconds <= 60 else 10 if seconds <= 120 else 60
    return float(math.ceil(seconds / step_s) * step_s)


def _ended_by_time(run: Run) -> bool:
    """A run that ends by its count has cut nothing off."""
    return not run.cut_short and run.window_end_s - run.window_start_s >= 0.999 * (run.load.duration_s or math.inf)


def _made_tokens(run: Run) -> bool:
    """A silent server would say no more in a longer run, unless its replies are not streamed."""
    served = (request for request in run.requests if request.status != "failed")
    return any(request.output_tokens or not run.load.classes[request.class_name].stream for request in served)


def _needs(run: Run) -> _Needs:
    each = [_Needs(0.0, 0.0, 0.0, 0.0, False)]
    for name in run.load.classes:
        seen = [r for r in run.requests if r.class_name == name and (r.measured or r.ended_s > run.window_start_s)]
        if requests := without_lost(seen):
            each.append(_needs_of_class(run, run.load.classes[name], requests))
    return _Needs(*map(max, zip(*each, strict=True)))


def _needs_of_class(run: Run, request_class: RequestClass, requests: list[RequestRecord]) -> _Needs:
    whole_s, first_s = latencies(requests, "e2e"), latencies(requests, "ttft")
    started_s = first_s[[request.first_token_s is not None for request in requests]]
    # The quickest first tokens had no queue before them.
    unqueued_s = np.percentile(started_s, 10) if started_s.size else first_s.max()
    replies_s = np.maximum(whole_s - first_s, 0) + np.minimum(first_s, unqueued_s)
    if not request_class.stream:
        replies_s = whole_s
    # A file's conversations may have fewer turns than the class allows.
    later_turns = 0 if request_class.prompts or not _is_open(request_class) else request_class.turns - 1
    stays_s = replies_s + later_turns * (replies_s.mean() + request_class.think_time_s)
    # After t seconds, the work that a steady state would have in flight is still short by the mean of (stay - t)+.
    short_s = np.maximum(stays_s - run.load.warmup_s, 0)
    missing_s = (short_s**2).mean() / (2 * stays_s.mean()) if short_s.any() and _is_open(request_class) else 0.0
    finished = sum(request.status == "ok" for request in requests)
    unfinished = len(requests) - finished
    return _Needs(
        reply_s=float(np.percentile(replies_s, 95)),
        long_reply_s=max(float(np.percentile(stays_s, 95)), long_reply(stays_s)),
        with_wait_s=float(np.percentile(whole_s, 95)),
        missing_s=float(missing_s),
        hardly_any_finished=finished <= HARDLY_ANY and unfinished >= HARDLY_ANY * max(finished, 1),
    )


def long_reply(lengths: Samples) -> float:
    """A quantile that is weighted by length, since one long reply holds as much work as many short ones."""
    ordered = np.sort(lengths)
    return float(ordered[np.searchsorted(ordered.cumsum(), LONG_REPLY * ordered.sum())])


def _growth(run: Run) -> float:
    """The share of the tokens that were asked for in the window by which the work in flight grew over it.

    Only a warm-up that copies the window's end can show it: a settled run then has the same work at both edges. An
    overloaded server is left to `growing_backlog`, because no window settles it.
    """
    names = {name for name, each in run.load.classes.items() if _is_open(each) and each.turns == 1}
    requests = [r for r in run.requests if r.class_name in names and r.status != "failed"]
    if not run.load.wraps or not any(r.window_tokens for r in requests if not r.measured):
        return 0.0
    asked = sum(request.asked_tokens or request.output_tokens for request in requests if request.measured)
    growth = 1 - sum(request.window_tokens for request in requests) / asked if asked else 0.0
    return 0.0 if growth > 0 and growing_backlog(run) else growth


def _is_open(request_class: RequestClass) -> bool:
    return not request_class.concurrency and bool(request_class.rate or request_class.trace)
