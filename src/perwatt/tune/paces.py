"""The paces to try first: those that the limits allow, and one to show what looser limits would buy."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.latency import SHARES, latency_s, measured
from perwatt.analysis.summary import summarize
from perwatt.knobs.families import CLIENT, PACE_TPOT, PACE_UNSTREAMED, is_pace
from perwatt.knobs.pace import gets_servers_pace
from perwatt.knobs.values import pace_value
from perwatt.pace.rule import SLOWEST_S as LONGEST_PACE_S
from perwatt.records.metric import Metric
from perwatt.records.plan import LeftOut, Plan, Proposal
from perwatt.records.run import Run
from perwatt.tune.catalogue.pacing import PREMISE, READING_PACE_S
from perwatt.tune.flat.outcome import margin
from perwatt.tune.limits import Limit

OFFER_RATIO = 1.2  # A pace is tried for an offer only if it is this many times slower than the limits allow.
UNLIMITED_S, SLOWEST_S = 0.05, 0.1  # the pace without a limit, and its ceiling. Slower ones save little more.
SLOW_SERVER_RATIO = 1.25  # The ceiling is at least this many times the baseline's median TPOT.
OWN_PACE_RATIO = 1.5  # A class that may go this many times slower than the others is worth a pace of its own.


def has_pace(plan: Plan) -> bool:
    return any(is_pace(proposal.knob) for proposal in plan.knobs)


def with_first_paces(plan: Plan, limits: Sequence[Limit], baseline: Sequence[Run]) -> Plan:
    """The plan with `auto` replaced by the paces that the baseline's runs, one at each level, suggest to try first."""
    allowed: dict[str, float] = {}
    fastest_s = math.inf
    for run in baseline:
        for name, part in summarize(run).classes.items():
            fastest_s = min(fastest_s, part.tpot_s.p50 or _unstreamed_tpot_s(run, name))
            own = [_allowed_s(run, name, limit) for limit in limits if limit.metric.class_key == name]
            allowed[name] = min([allowed.get(name, math.inf), *own])
    others = [proposal for proposal in plan.knobs if proposal.knob != PACE_TPOT]
    if fastest_s > LONGEST_PACE_S:
        why = LeftOut(PACE_TPOT, "Replies are too short or too slow for a pace.")
        companions = [*(lever.steps[lever.first] for lever in plan.levers), *plan.companions]
        return Plan(knobs=others, companions=companions, left_out=[*plan.left_out, why])
    # A server that is slower than the ceiling is still paced back to the speed that it had.
    allowed = {
        name: min(max(SLOWEST_S, SLOW_SERVER_RATIO * fastest_s), each_s, LONGEST_PACE_S)
        if each_s < math.inf
        else max(UNLIMITED_S, fastest_s)
        for name, each_s in allowed.items()
    }
    shared_s, named = min(allowed.values()), {proposal.knob for proposal in others}
    own_paces = {
        knob: rounded_pace(each_s)
        for name, each_s in allowed.items()
        if each_s >= OWN_PACE_RATIO * max(shared_s, fastest_s) and (knob := CLIENT.knob(f"{name}.pace")) not in named
    }
    slower = [pace for pace in (READING_PACE_S, UNLIMITED_S, SLOWEST_S) if pace >= OWN_PACE_RATIO * fastest_s][:1]
    shared = [rounded_pace(shared_s), *(rounded_pace(pace) for pace in slower if pace > OFFER_RATIO * shared_s)]
    # At flat latency no reply gets slower than it was, so none needs to be spared. One that is would end every rest.
    classes = baseline[0].load.classes.values()
    is_flat = not any(Metric.parse(name).quantity in ("tpot", "e2e") for each in classes for name in each.slo)
    has_unstreamed = not all(gets_servers_pace({}, each) for each in classes)
    with_pace = {PACE_UNSTREAMED: True} if (is_flat or has_unstreamed) and PACE_UNSTREAMED not in named else {}
    return replace(
        plan,
        knobs=[
            Proposal(PACE_TPOT, shared, PREMISE),
            *(Proposal(knob, [pace], PREMISE) for knob, pace in own_paces.items()),
            *others,
        ],
        companions=[
            {PACE_TPOT: shared[0], **with_pace},
            *({PACE_TPOT: pace, **(with_pace if has_unstreamed else {})} for pace in shared[1:]),
            *plan.companions,
        ],
        with_pace=with_pace,
        paces={PACE_TPOT: shared[0], **own_paces},
    )


def _unstreamed_tpot_s(run: Run, name: str) -> float:
    """The median of a reply's whole time for each of its tokens."""
    served = [request for request in measured(run, name) if request.status == "ok" and request.output_tokens > 1]
    each_s = [(latency_s(request, "e2e") or math.inf) / request.output_tokens for request in served]
    return float(np.median(each_s)) if each_s else math.inf


def _allowed_s(run: Run, name: str, limit: Limit) -> float:
    """The slowest pace at which this run's requests would have kept the limit."""
    metric = limit.metric
    served = [request for request in measured(run, name) if request.status == "ok" and request.output_tokens > 1]
    streams = run.load.classes[name].stream
    if (metric.quantity == "ttft" and streams) or not served:
        return math.inf
    bound_s = limit.slo_s or (limit.metric.value(summarize(run)) or math.inf) * (1 + limit.tolerance)
    bound_s *= 1 - margin(limit, run.simulated)
    if not streams and metric.quantity in ("ttft", "e2e"):
        return bound_s / float(np.quantile([request.output_tokens for request in served], SHARES[metric.statistic]))
    if metric.quantity != "e2e":
        return bound_s
    each = [(bound_s - (latency_s(request, "ttft") or 0)) / (request.output_tokens - 1) for request in served]
    return float(np.quantile(each, 1 - SHARES[metric.statistic]))


def rounded_pace(seconds: float) -> str:
    """Round down to a tenth of a millisecond, or to a twentieth below 10 ms."""
    per_s = 1e4 if seconds >= 0.01 else 2e4
    return pace_value(max(1, math.floor(seconds * per_s + 1e-6)) / per_s)
