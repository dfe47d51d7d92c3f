"""Find the slowest pace that keeps the limits. A pace is a continuous value, and changing it needs no restart."""

import math
from collections.abc import Callable

from perwatt.knobs.families import CLIENT, PACE_TPOT
from perwatt.pace.rule import SLOWEST_S as LONGEST_PACE_S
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
    if not safe_s:
        return _faster_s([(pace_s, tried[pace_s]) for pace_s in unsafe], knob)
    outcome = tried[safe_s]
    rooms = [outcome.room(limit) for limit in outcome.slack if sets_latency(knob, outcome.settings, limit)]
    bounds_s = [safe_s * math.exp(room) for room in rooms] + [math.sqrt(safe_s * pace_s) for pace_s in unsafe[:1]]
    ceiling_s = SLOWEST_S if safe_s <= SLOWEST_S else LONGEST_PACE_S  # Only a slow server starts above SLOWEST_S.
    next_s = min(*bounds_s, ceiling_s) if bounds_s else safe_s
    return next_s if next_s > safe_s * math.exp(CLOSE) else None


def _faster_s(tried: list[tuple[float, Outcome]], knob: str) -> float | None:
    """Every pace so far was too slow. They are given with the fastest first."""
    pace_s, outcome = tried[0]
    tightest = min(_too_slow(outcome, knob), key=outcome.room)
    if not sets_latency(knob, outcome.settings, tightest):
        return pace_s * BLIND_STEP if outcome.gain > 0 else None
    for slower_s, slower in tried[1:2]:
        response = outcome.slack[tightest] - slower.slack.get(tightest, -math.inf)
        if response < MIN_RESPONSE * math.log(slower_s / pace_s):
            return None
    return faster_pace_s(pace_s, outcome.room(tightest))
