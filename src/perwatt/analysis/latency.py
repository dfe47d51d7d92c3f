"""Which requests of a run count, and the latency of each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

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
    the median of the finished requests that took longer, or with its time so far where none did. Where the length of
    its reply is known, its end-to-end time is projected from the tokens that are still to come instead.
    """
    pairs = [(r, value) for r in requests if (value := latency_s(r, quantity)) is not None]
    requests = [request for request, _ in pairs]
    values = np.array([value for _, value in pairs], dtype=np.float64)
    bounded = np.array([_is_lower_bound(request, quantity) for request in requests], dtype=bool)
    known = np.sort(values[~bounded])
    if known.size and bounded.any():
        longer_from = np.searchsorted(known, values[bounded])
        values[bounded] = np.maximum(values[bounded], known[(longer_from + known.size - 1) // 2])
    if quantity == "e2e" and bounded.any():
        _project(requests, values)
    if bounded.any():
        _project_unstreamed(requests, values)
    return values


def _is_lower_bound(request: RequestRecord, quantity: str) -> bool:
    waiting = quantity == "ttft" and request.first_token_s is None
    return request.status == "unfinished" and (quantity == "e2e" or waiting)


def _project(requests: list[RequestRecord], e2e_s: Samples) -> None:
    """Set the end-to-end time of each unfinished request whose length is known, as if it had gone on."""
    ttft_s, class_tpot_s = latencies(requests, "ttft"), _mean_tpot_s(requests)
    for place, request in enumerate(requests):
        asked, usual_s = request.asked_tokens, class_tpot_s.get(request.class_name)
        if request.status != "unfinished" or not asked or usual_s is None:
            continue
        # A stream's first few gaps say little of its later ones, so its own speed counts as far as it has got.
        done = min(request.output_tokens / asked, 1.0)
        tpot_s = done * (latency_s(request, "tpot") or usual_s) + (1 - done) * usual_s
        so_far_s = max(request.ended_s - request.scheduled_s, ttft_s[place])
        e2e_s[place] = so_far_s + max(asked - max(request.output_tokens, 1), 0) * tpot_s


def _project_unstreamed(requests: list[RequestRecord], latency: Samples) -> None:
    """A reply that arrives whole shows no progress, so only its length says how long it will take."""
    token_s = unstreamed_token_s(requests)
    for place, request in enumerate(requests if token_s else ()):
        if request.status == "unfinished" and request.asked_tokens and request.class_name in token_s:
            so_far_s = request.ended_s - request.scheduled_s
            latency[place] = max(so_far_s, request.asked_tokens * token_s[request.class_name])


def unstreamed_token_s(requests: Sequence[RequestRecord]) -> dict[str, float]:
    """The seconds that a token takes, for each class whose finished replies all arrived whole."""
    streamed = {r.class_name for r in requests if r.first_token_s != r.last_token_s}
    whole = [r for r in requests if r.status == "ok" and r.output_tokens > 1 and r.class_name not in streamed]
    return {
        name: sum(r.ended_s - r.scheduled_s for r in whole if r.class_name == name)
        / sum(r.output_tokens for r in whole if r.class_name == name)
        for name in {r.class_name for r in whole}
    }


def _mean_tpot_s(requests: list[RequestRecord]) -> dict[str, float]:
    """By class, over all of its tokens."""
    seconds: defaultdict[str, float] = defaultdict(float)
    tokens: defaultdict[str, int] = defaultdict(int)
    for request in requests:
        if (tpot_s := latency_s(request, "tpot")) is not None:
            seconds[request.class_name] += tpot_s * request.output_tokens
            tokens[request.class_name] += request.output_tokens
    return {name: seconds[name] / tokens[name] for name in tokens}


def latency_interval(run: Run, metric: Metric) -> tuple[float, float] | None:
    """The 95% interval of one class's latency metric, from this run's requests alone."""
    if not (samples := latencies(measured(run, metric.request_class), metric.quantity).tolist()):
        return None
    return (max(samples),) * 2 if metric.statistic == "max" else percentile_bounds(samples, SHARES[metric.statistic])
