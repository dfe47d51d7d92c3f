"""Find the slowest pace that keeps the limits. A pace is a continuous value, and changing it needs no restart."""

import math
from collections.abc import Callable

from perwatt.knobs.families import CLIENT, PACE_TPOT
from perwatt.records.settings import Settings
from perwatt.records.units import parse_seconds
from perwatt.tune.flat.outcome import Outcome
from perwatt.tune.limits import Limit
from perwatt.tune.paces import SLOWEST_S, rounded_pace

Measure = Callable[[Settings], Outcome | None]  # None where the settings can't be measured, or failed

MAX_RUNS = 4
CLOSE = 0.03  # in score. A pace this much slower would save about 1% more, which is not worth a run.
OVERSHOOT = 1.3  # A busy server lags its pace, so its latency falls by less than the pace does.
BLIND_STEP = 0.75  # The pace is multiplied by this where it breaks a limit that it does not set, such as TTFT.
MIN_RESPONSE = 0.1  # If latency fell by less than this share of the change in pace, the pace is not the cause.


def fit_pace(start: Outcome, knob: str, measure: Measure, max_runs: int = MAX_RUNS) -> Outcome:
    """The best outcome along one pace knob, with every other setting as in `start`."""
    tried = {parse_seconds(start.settings[knob], knob): start}
    for _ in range(max_runs):
        if (next_s := _next_pace_s(tried, knob)) is None:
            break
        pace = rounded_pace(next_s)
        if parse_seconds(pace, knob) in tried or (outcome := measure({**start.settings, knob: pace})) is None:
            break
        tried[parse_seconds(pace, knob)] = outcome
    return max(tried.values(), key=lambda outcome: outcome.value)


def faster_pace_s(pace_s: float, room: float) -> float:
    """The pace that should make up for this much missing room under a limit that the pace sets."""
    return pace_s * max(math.exp(OVERSHOOT * room), 0.5)


def sets_latency(knob: str, settings: Settings, limit: Limit) -> bool:
    """Whether this limit's metric moves in proportion to this pace."""
    name = limit.metric.request_class
    own = CLIENT.knob(f"{name}.pace")
    return knob == (own if own in settings else PACE_TPOT) and limit.metric.quantity in ("tpot", "itl", "e2e")


def _too_slow(outcome: Outcome, knob: str) -> list[Limit]:
    """The limits that ask for a faster pace: those that it sets and nearly breaks, and any other that is broken."""
    return [
        limit
        for limit, slack in outcome.slack.items()
        if (not outcome.is_safe(limit) if sets_latency(knob, outcome.settings, limit) else slack < 0)
    ]


def _next_pace_s(tried: dict[float, Outcome], knob: str) -> float | None:
    safe_s = max((pace_s for pace_s, outcome in tried.items() if not _too_slow(outcome, knob)), default=0)
    unsafe = sorted(pace_s for pace_s in tried if pace_s > safe_s)
    if safe_s:
        outcome = tried[safe_s]
        rooms = [outcome.room(limit) for limit in outcome.slack if sets_latency(knob, outcome.settings, limit)]
        if not rooms or min(rooms) < CLOSE or safe_s >= SLOWEST_S * math.exp(-CLOSE):
            return None
        allowed_s = min(safe_s * math.exp(min(rooms)), SLOWEST_S)
        if not unsafe:
            return allowed_s
        return min(allowed_s, math.sqrt(safe_s * unsafe[0])) if math.log(unsafe[0] / safe_s) > 2 * CLOSE else None
    outcome = tried[unsafe[0]]
    tightest = min(_too_slow(outcome, knob), key=outcome.room)
    if len(unsafe) > 1:
        response = outcome.slack[tightest] - tried[unsafe[1]].slack.get(tightest, math.inf)
        if response < MIN_RESPONSE * math.log(unsafe[1] / unsafe[0]):
            return None
    if sets_latency(knob, outcome.settings, tightest):
        return faster_pace_s(unsafe[0], outcome.room(tightest))
    return unsafe[0] * BLIND_STEP
