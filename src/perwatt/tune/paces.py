"""The paces that are worth trying: those that the limits allow, and one to show what looser limits would buy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.latency import SHARES, latency_s, measured
from perwatt.analysis.summary import summarize
from perwatt.knobs.families import CLIENT, PACE_TPOT, is_pace
from perwatt.knobs.pace import pace_s
from perwatt.knobs.values import pace_value
from perwatt.records.load import DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load
from perwatt.records.metric import Metric
from perwatt.records.plan import LeftOut, Plan, Proposal
from perwatt.records.run import Run
from perwatt.tune.catalogue.pacing import READING_PACE_S
from perwatt.tune.limits import Limit
from perwatt.workload.lengths import conversations
from perwatt.workload.levels import long_traces
from perwatt.workload.scale import steady

LIMIT_SHARE = 0.97  # The pace stays this far under its limit, because TPOT p95 lands about 1% above it.
PACE_STEPS = (1.0, 0.85, 0.6)  # from full speed to the slowest allowed, since a busy server lags its pace
MIN_SLOWDOWN = 1.02  # A pace changes nothing unless it is this many times slower than the server already is.
UNLIMITED_S, SLOWEST_S = 0.05, 0.1  # the pace without a limit, and its ceiling. Slower ones save little more.
OWN_PACE_RATIO = 1.5  # A class that may go this many times slower than the others is worth a pace of its own.
SAMPLED_REPLIES = 1000
LONG_REPLY = 0.9  # the share of replies that must fit the warm-up


def has_pace(plan: Plan) -> bool:
    return any(is_pace(proposal.knob) for proposal in plan.knobs)


def paced_warmup_s(load: Load, named: dict[str, list[Any]]) -> float:
    """A warm-up in which paced replies reach their steady number. Before that, pacing would seem to save more."""
    if load.warmup_s != DEFAULT_WARMUP_S:
        return load.warmup_s
    paces = [{knob: one} for knob, values in named.items() if is_pace(knob) for one in values]
    longest_s = load.warmup_s
    for name, request_class in load.classes.items():
        allowed_s = (
            min(SLOWEST_S, request_class.slo.get("tpot_p95", 0.0) or UNLIMITED_S)
            if "tpot_p95" in request_class.slo
            else 0.0
        )
        slowest_s = max([pace_s(settings, name) for settings in paces] or [allowed_s, READING_PACE_S])
        drawn = conversations(name, request_class, load.seed)
        tokens = np.quantile([next(drawn)[0].output_tokens for _ in range(SAMPLED_REPLIES)], LONG_REPLY)
        longest_s = max(longest_s, math.ceil(slowest_s * tokens))
    return min(longest_s, max(load.warmup_s, load.duration_s or DEFAULT_DURATION_S))


def paced_load(load: Load, warmup_s: float) -> Load:
    """Make a short trace repeat. Played once, it ends with its slowest reply, and pacing seems to cost throughput."""
    waits = all(
        any(Metric.parse(name).quantity == "e2e" for name in request_class.slo)
        for request_class in load.classes.values()
    )
    if (
        waits
        and not long_traces(load)
        and not load.requests
        and not any(request_class.requests for request_class in load.classes.values())
    ):
        load = steady(load)
    return replace(load, warmup_s=warmup_s, wraps=True)


def fit_paces(plan: Plan, limits: Sequence[Limit], baseline: Sequence[Run]) -> Plan:
    """The plan with the catalogue's pace replaced by those that suit the baseline's runs, one at each level."""
    allowed: dict[str, float] = {}
    fastest_s = math.inf
    for run in baseline:
        for name, part in summarize(run).classes.items():
            fastest_s = min(fastest_s, part.tpot_s.p50 or math.inf)
            own = [_allowed_s(run, name, limit) for limit in limits if limit.metric.class_key == name]
            allowed[name] = min([allowed.get(name, math.inf), *own])
    allowed = {
        name: min(SLOWEST_S, LIMIT_SHARE * each) if each < math.inf else UNLIMITED_S for name, each in allowed.items()
    }
    shared_s = min(allowed.values())
    paces = [
        pace for step in PACE_STEPS if (pace := fastest_s + step * (shared_s - fastest_s)) > MIN_SLOWDOWN * fastest_s
    ]
    shared = {PACE_TPOT: _rounded(shared_s)} if paces else {}
    own_pace = {
        CLIENT.knob(f"{name}.pace"): _rounded(each_s)
        for name, each_s in allowed.items()
        if each_s >= OWN_PACE_RATIO * max(shared_s, fastest_s)
    }
    offered = [pace for pace in (READING_PACE_S, UNLIMITED_S, SLOWEST_S) if pace >= OWN_PACE_RATIO * fastest_s][:1]
    offered = [pace for pace in offered if PACE_STEPS[1] * pace > shared_s]
    premise = next(proposal.premise for proposal in plan.knobs if proposal.knob == PACE_TPOT)
    knobs = (
        [Proposal(PACE_TPOT, list(dict.fromkeys(map(_rounded, paces + offered))), premise)] if paces + offered else []
    )
    combinations = [shared, shared | own_pace if own_pace else {}, *({PACE_TPOT: _rounded(pace)} for pace in offered)]
    return Plan(
        knobs=[
            *knobs,
            *(Proposal(knob, [one], premise) for knob, one in own_pace.items()),
            *(proposal for proposal in plan.knobs if proposal.knob != PACE_TPOT),
        ],
        companions=[*filter(None, combinations), *(other for other in plan.companions if PACE_TPOT not in other)],
        left_out=plan.left_out if knobs else [*plan.left_out, LeftOut(PACE_TPOT, "Replies are slow enough already.")],
    )


def _allowed_s(run: Run, name: str, limit: Limit) -> float:
    """The slowest pace at which this run's requests would have kept the limit."""
    metric = limit.metric
    served = [request for request in measured(run, name) if request.status == "ok" and request.output_tokens > 1]
    if metric.quantity == "ttft" or not served:
        return math.inf
    bound_s = limit.slo_s or (limit.metric.value(summarize(run)) or math.inf) * (1 + limit.tolerance)
    if metric.quantity != "e2e":
        return bound_s
    each = [(bound_s - (latency_s(request, "ttft") or 0)) / (request.output_tokens - 1) for request in served]
    return float(np.quantile(each, 1 - SHARES[metric.statistic]))


def _rounded(seconds: float) -> str:
    """Round down to a tenth of a millisecond."""
    return pace_value(math.floor(seconds * 1e4 + 1e-6) / 1e4)
