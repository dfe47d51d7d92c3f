"""The requests that a run lost: those that failed, and those that hung."""

import math

from perwatt.analysis.latency import measured, unstreamed_token_s
from perwatt.records.run import RequestRecord, Run

STRAY = 0.001  # the share of requests that may be lost by chance: too few to move a p99
HUNG = 4  # times as long as the slowest request that finished


def lost_requests(run: Run) -> dict[str, int]:
    """By class. Being in flight when the window closes is no loss."""
    by_class = {name: measured(run, name) for name in run.load.classes}
    return {name: len(requests) - len(without_lost(requests)) for name, requests in by_class.items()}


def without_lost(requests: list[RequestRecord]) -> list[RequestRecord]:
    """Of one class's requests, those that finished or may still finish."""
    slowest_s = max((r.ended_s - r.scheduled_s for r in requests if r.status == "ok"), default=math.inf)
    token_s = max(unstreamed_token_s(requests).values(), default=0.0)  # Such a reply is silent until it ends.

    def may_finish(request: RequestRecord) -> bool:
        silent_s = request.ended_s - (request.last_token_s or request.scheduled_s)
        return silent_s <= HUNG * max(slowest_s, (request.asked_tokens or 0) * token_s) + 1

    return [r for r in requests if r.status == "ok" or (r.status == "unfinished" and may_finish(r))]
