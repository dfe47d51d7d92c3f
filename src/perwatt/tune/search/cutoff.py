"""Ending a run of the search early, once no way of finishing it could make its settings worth having."""

import math
from collections.abc import Sequence

from perwatt.analysis.latency import SHARES
from perwatt.records.metric import THROUGHPUT, Metric
from perwatt.records.reasons import Cut
from perwatt.records.run import Progress
from perwatt.records.summary import Summary
from perwatt.tune.limits import Limit

WORTH_SAVING_S = 10.0  # With less to save, the whole run's metrics are worth more.
EARLIEST_SHARE = 0.25  # of the baseline's window
HOPELESS_RATIO = 2.0  # A metric this many times past its limit is well beyond what noise does.
MAX_FAILED_SHARE = 0.1  # of the requests
STEADY_REQUESTS = 40  # With fewer in the baseline, throughput swings too much to judge by half a run.


def hopeless(progress: Progress, baseline: Summary, limits: Sequence[Limit], goal: Metric) -> Cut | None:
    elapsed_s, done = progress.elapsed_s, max(progress.share_done, 1e-3)
    if cut := _overruns(progress, baseline, limits, goal):
        return cut
    if elapsed_s < EARLIEST_SHARE * baseline.duration_s or elapsed_s * (1 - done) / done < WORTH_SAVING_S:
        return None
    if (
        progress.requests_failed
        > HOPELESS_RATIO * (baseline.requests.failed + 1) + MAX_FAILED_SHARE * baseline.requests.sent
    ):
        return Cut("failures", progress.requests_failed, baseline.requests.failed)
    for limit in limits:
        if cut := _too_slow(progress, baseline, limit) or _waits_too_long(progress, baseline, limit):
            return cut
    return None


def _overruns(progress: Progress, baseline: Summary, limits: Sequence[Limit], goal: Metric) -> Cut | None:
    """A run of a fixed number of requests that takes far longer than the baseline's has too low a throughput."""
    must_gain = goal == THROUGHPUT and all(limit.slo_s is None for limit in limits)
    kept = 1.0 if must_gain else next(1 - limit.tolerance for limit in limits if limit.metric == THROUGHPUT)
    if progress.elapsed_s * kept > HOPELESS_RATIO * baseline.duration_s + WORTH_SAVING_S:
        return Cut("duration", progress.elapsed_s, baseline.duration_s)
    return None


def _too_slow(progress: Progress, baseline: Summary, limit: Limit) -> Cut | None:
    # A window may open on a prefill or on a quiet spell of arrivals, so the first tokens say little.
    settled_s = max(0.5 * baseline.duration_s, 2 * (baseline.e2e_s.p95 or math.inf))
    if limit.metric != THROUGHPUT or progress.elapsed_s < settled_s or baseline.requests.ok < STEADY_REQUESTS:
        return None
    rate, usual = progress.output_tokens / progress.elapsed_s, baseline.output_tokens_per_s or 0
    if rate * HOPELESS_RATIO < usual * (1 - limit.tolerance):
        return Cut("throughput", rate, usual)
    return None


def _waits_too_long(progress: Progress, baseline: Summary, limit: Limit) -> Cut | None:
    name = limit.metric.request_class
    usual = limit.metric.value(baseline)
    if limit.metric.quantity != "ttft" or usual is None:
        return None
    # Where the baseline breaks an SLO too, a trial that does no worse is still worth finishing.
    bound = usual * (1 + limit.tolerance) if limit.slo_s is None else max(limit.slo_s, usual)
    waits = sorted(progress.ttft_s.get(name, ()), reverse=True)
    count = max(baseline.classes[name].requests.sent, len(waits) / max(progress.share_done, 0.1))
    # Even if every request to come is quick, the percentile is at least this wait.
    place = math.ceil((1 - SHARES[limit.metric.statistic]) * count) + 1
    if place < len(waits) and waits[place] > HOPELESS_RATIO * bound:
        return Cut(limit.metric.name, waits[place], usual)
    return None
