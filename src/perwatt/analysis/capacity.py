"""What it means to keep up with a rate, and the search for the highest such rate.

`sweep`, `rate: auto` and the headroom of a tuned recipe all use these definitions.
"""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.settling import needed_duration_s
from perwatt.analysis.summary import summarize, window_totals
from perwatt.records.errors import InputError
from perwatt.records.load import Load
from perwatt.records.metric import Metric
from perwatt.records.run import Run
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds

FIRST_STREAMS = 16
PRECISION = 1.05
MAX_RUNS = 14
MAX_RATE = 100_000.0
MAX_FAILED_SHARE = 0.01
FEWEST_REQUESTS = 4  # in a window: a lower rate would show nothing
LOWEST_SHARE = 1 / 64  # of the first guess


def highest_rate(
    load: Load, run: Callable[[Load], Run], say: Callable[[str], Any] | None = None
) -> tuple[float | None, Run, list[Run]]:
    """The rate, its run, and every run. Where no rate will do: None, and the run at the lowest one that was tried.

    A closed loop gives a first guess. The rate is doubled or halved until the answer is bracketed, and then bisected.
    Every class with `rate: auto` gets the same rate, and the others stay as they are.
    """
    names = [name for name, each in load.classes.items() if each.rate == "auto"]
    if not any(each.limits for each in load.classes.values()):
        raise InputError("`rate: auto` needs an SLO to meet, such as `slo: {ttft_p95: 2s}`.")

    def with_each(**how: Any) -> Load:
        return replace(load, classes=load.classes | {name: replace(load.classes[name], **how) for name in names})

    closed = run(with_each(rate=None, concurrency=FIRST_STREAMS))
    finished = max(window_totals(closed, name)[2] for name in names)
    return bracket_rate(closed, finished, lambda rate: run(with_each(rate=rate)), say)


def bracket_rate(
    closed: Run, finished: int, run_at: Callable[[float], Run], say: Callable[[str], Any] | None
) -> tuple[float | None, Run, list[Run]]:
    """As `highest_rate`, from a closed loop's run and the number of requests that it finished."""
    runs = [closed]
    seconds = closed.window_end_s - closed.window_start_s
    if closed.cut_short or not (
        any(request.status == "ok" for request in closed.requests) or needed_duration_s(closed)
    ):
        return None, closed, runs
    rate = max(finished, 1) / seconds
    sparse = FEWEST_REQUESTS / (closed.load.duration_s or math.inf)
    lowest = max(rate * LOWEST_SHARE, sparse)
    low, high, best = 0.0, math.inf, None
    while high > low * PRECISION and high > lowest * PRECISION and low < MAX_RATE and len(runs) < MAX_RUNS:
        rate = float(f"{min(max(rate, lowest), MAX_RATE):.3g}")
        runs.append(run_at(rate))
        if runs[-1].cut_short:
            break
        problem = shortfall(runs[-1])
        if say:
            say(f"{rate:g} requests/s: {outcome_of(runs[-1])}")
        low, high, best = (low, rate, best) if problem else (rate, high, runs[-1])
        rate = next_rate(low, high)
    if say and not low and high <= lowest * PRECISION:
        idle = "the server is all but idle at it"
        why = f"a lower one would put fewer than {FEWEST_REQUESTS} requests in a run. Try a longer --duration"
        say(f"No rate below {high:g} requests/s was tried: {why if lowest == sparse else idle}.")
    return low or None, best or runs[-1], runs


def next_rate(kept_up: float, fell_short: float, stride: float = 2.0) -> float:
    """Step by `stride` until the capacity is bracketed, and then bisect on a log scale.

    `kept_up` is 0 until some rate has passed, and `fell_short` is infinite until some rate has failed.
    """
    if fell_short == math.inf:
        return kept_up * stride
    return math.sqrt(kept_up * fell_short) if kept_up else fell_short / stride


def shortfall(run: Run, baseline: Summary | None = None) -> str | None:
    """Why the server did not keep up inside the SLOs, or None if it did.

    `baseline` is the same traffic at its usual rate. With it, the rate is not blamed for the traffic's own faults:
    its usual failures, a latency that it never yields, or a class too rare to appear in the run.
    """
    summary = summarize(run)
    usually_failed = baseline.requests.failed / max(1, baseline.requests.sent) if baseline else 0.0
    if summary.requests.failed > (2 * usually_failed + MAX_FAILED_SHARE) * summary.requests.sent:
        return f"{summary.requests.failed:,} of {summary.requests.sent:,} requests failed"
    for request_class, part in summary.classes.items():
        for name, slo in part.slo.items():
            metric = Metric.parse(name, request_class)
            if slo.value_s is not None and not slo.met:
                return f"{metric} is {format_seconds(slo.value_s)}, over {format_seconds(slo.limit_s)}"
            expected = baseline is None or (part.requests.sent > 0 and metric.value(baseline) is not None)
            if slo.value_s is None and expected:
                return f"{metric} could not be measured"
    # A short run can end before a growing queue has reached the limit.
    return "the queue keeps growing" if growing_backlog(run) else None


def outcome_of(run: Run) -> str:
    return shortfall(run) or ("the run is too short to tell" if needed_duration_s(run) else "the server keeps up")


def falls_short(run: Run) -> bool:
    """Whether an open loop has clearly been too much. A longer run would only show more of the same."""
    missed = any(slo.met is False for part in summarize(run).classes.values() for slo in part.slo.values())
    return any(each.rate or each.trace for each in run.load.classes.values()) and (missed or bool(growing_backlog(run)))
