"""Whether an open loop's requests came faster than the server took them up."""

from dataclasses import dataclass

import numpy as np

from perwatt.records.run import Run

MIN_REQUESTS = 10
NOTABLE_EXCESS = 0.05  # of the arrivals


@dataclass(frozen=True)
class Backlog:
    """Mean numbers of requests that had no token yet, in the first and the last fifth of the arrivals' time."""

    early: float
    late: float
    arrivals_per_s: float


def growing_backlog(run: Run) -> Backlog | None:
    """A queue that comes and goes is only a busy server. This one grows all through the run, and never empties."""
    names = {
        name
        for name, request_class in run.load.classes.items()
        if not request_class.concurrency and (request_class.rate or request_class.trace)
    }
    requests = [request for request in run.requests if request.class_name in names]
    inside = [request.scheduled_s for request in requests if request.measured]
    if len(inside) < MIN_REQUESTS or (span_s := max(inside) - min(inside)) <= 0:
        return None
    came = np.array([request.scheduled_s for request in requests])
    left = np.array([request.first_token_s or request.ended_s for request in requests])
    times = np.linspace(min(inside), max(inside), 100)
    waiting = np.searchsorted(np.sort(came), times, "right") - np.searchsorted(np.sort(left), times, "left")
    early, _, middle, _, late = waiting.reshape(5, -1)
    rate = len(inside) / span_s
    waits_s = [request.first_token_s - request.scheduled_s for request in requests if request.first_token_s]
    unqueued = rate * (float(np.percentile(waits_s, 5)) if waits_s else 0.0)  # those whose prompts are just being read
    grows = late.mean() - middle.mean() > NOTABLE_EXCESS * 0.4 * len(inside) and middle.mean() > early.mean()
    if not grows or late.min() <= unqueued + 2 * unqueued**0.5 + 2:
        return None
    return Backlog(early=float(early.mean()), late=float(late.mean()), arrivals_per_s=rate)
