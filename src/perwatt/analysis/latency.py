"""Which requests of a run count, and the latency of each."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from perwatt.analysis.intervals import percentile_bounds
from perwatt.records.metric import Metric
from perwatt.records.run import RequestRecord, Run

Samples = NDArray[np.float64]
SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}


def measured(run: Run, class_name: str | None = None) -> list[RequestRecord]:
    """The requests that were scheduled inside the window, and those from warm-up that it would be wrong to leave out.

    These are the ones that failed inside the window or outlasted it. Where requests are so long that a class began and
    finished none inside the window, they are also the ones that only finished there.
    """
    requests = [r for r in run.requests if class_name in (None, r.class_name)]
    served = {r.class_name for r in requests if r.measured and r.status == "ok"}
    return [
        r
        for r in requests
        if r.measured or (r.ended_s > run.window_start_s and (r.status != "ok" or r.class_name not in served))
    ]


def latency_s(request: RequestRecord, quantity: str) -> float | None:
    """`ttft`, `tpot` or `e2e`. For an unfinished request, as far as it has got."""
    first, last = request.first_token_s, request.last_token_s
    if request.status == "failed":
        return None
    if quantity == "ttft":
        return (request.ended_s if first is None else first) - request.scheduled_s
    if quantity == "e2e":
        return (last if request.status == "ok" and last is not None else request.ended_s) - request.scheduled_s
    # The first chunk's tokens were all made before the clock starts, however many they are.
    later_tokens = request.output_tokens - request.first_chunk_tokens
    if first is None or last is None or last <= first or later_tokens <= 0:
        return None
    if request.status == "ok":
        return (last - first) / later_tokens
    # A stream that has fallen silent is at best about to send one more token.
    return max((last - first) / later_tokens, (request.ended_s - first) / (later_tokens + 1))


def latencies(requests: Iterable[RequestRecord], quantity: str) -> Samples:
    """One value for each request that has one, in their order.

    An unfinished request has only a lower bound, and taking that as its latency would flatter the server. It counts as
    the median of the finished requests that took longer, or with its time so far where none did.
    """
    pairs = [
        (value, r.status == "unfinished" and (quantity == "e2e" or (quantity == "ttft" and r.first_token_s is None)))
        for r in requests
        if (value := latency_s(r, quantity)) is not None
    ]
    values = np.array([value for value, _ in pairs], dtype=np.float64)
    bounded = np.array([is_bound for _, is_bound in pairs], dtype=bool)
    known = np.sort(values[~bounded])
    if known.size and bounded.any():
        longer_from = np.searchsorted(known, values[bounded])
        values[bounded] = np.maximum(values[bounded], known[(longer_from + known.size - 1) // 2])
    return values


def latency_interval(run: Run, metric: Metric) -> tuple[float, float] | None:
    """The 95% interval of one class's latency metric, from this run's requests alone."""
    if not (samples := latencies(measured(run, metric.request_class), metric.quantity).tolist()):
        return None
    return (max(samples),) * 2 if metric.statistic == "max" else percentile_bounds(samples, SHARES[metric.statistic])
