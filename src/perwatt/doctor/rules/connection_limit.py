"""A connection pool between the client and the engine caps the requests in flight."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from perwatt.analysis.engine_state import EngineState, in_flight
from perwatt.analysis.series import rate
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.frontend_bound import FULL_CORE, frontend_share
from perwatt.records.finding import Finding, Outcome, RuledOut

POOL = 100  # the default of both aiohttp and httpx
MOST_POOLS = 16
FEWEST = 8  # below this, the requests that are between client and engine at any moment hide a limit
MARGIN = 1.25
ROOMY_CACHE, ROOMY_PCT = 0.8, 85  # below these, more requests would be served faster
NEAR_PEAK, ALL_TRAFFIC = 0.95, 0.7  # gauges and counters lag, so neither is met exactly


def connection_limit(evidence: Evidence) -> Iterator[Outcome]:
    engine = evidence.engine
    if engine is None or not engine.busy:
        return
    level, offered = plateau(engine), evidence.in_flight
    if level and offered and offered >= MARGIN * level and _saw_all_the_traffic(evidence, engine):
        # A saturated API server lets requests in at a steady rate, which makes a plateau too.
        explained = (frontend_share(evidence) or 0) >= FULL_CORE
        if level < FEWEST or (level % POOL and (explained or len(engine.busy) < 5)):
            return
        cause, sure = f"The client kept {offered:,.0f} requests open, but the engine never held more than", True
    elif level and not (offered or evidence.own_load) and level % POOL == 0 and level <= MOST_POOLS * POOL:
        cause, sure = "The requests in the engine stood at", False
    else:
        peak = max(map(in_flight, engine.busy))
        text = f"The engine held up to {peak:,.0f} requests, with no sign of a pool's limit."
        yield RuledOut(code="connection-limit", evidence=text)
        return
    has_room = not engine.is_queueing and (engine.busy_mean("kv_usage") or 0) < ROOMY_CACHE
    default = f" aiohttp and httpx allow {POOL} connections a process by default." if level % POOL == 0 else ""
    yield Finding(
        code="connection-limit",
        severity="problem" if has_room and (sure or level == POOL or _gpus_have_room(evidence)) else "note",
        confidence="likely" if sure or len(engine.busy) > 2 else "possible",
        evidence=f"{cause} {level:,.0f} ({engine.load_text()}).{default}",
        advice="Unless that number is meant, raise the limit in the client and in every proxy on the way: "
        "`aiohttp.TCPConnector(limit=0)` or `httpx.Limits(max_connections=None)`. To see what the engine can take, "
        f"run `perwatt bench --url URL --concurrency {2 * level:.0f}` straight at it.",
    )


def plateau(engine: EngineState) -> float | None:
    """The number in flight that the engine kept reaching and never passed."""
    # Gauges go stale during a long step, so prefer the readings at which tokens had been made.
    moving = [b for a, b in pairwise(engine.samples) if a.output_tokens != b.output_tokens and in_flight(b)]
    counts = [in_flight(sample) for sample in (moving if len(moving) > 2 else engine.busy)]
    peak = max(map(in_flight, engine.busy))
    return peak if median(counts) >= NEAR_PEAK * peak and counts.count(peak) >= len(counts) / 5 else None


def _gpus_have_room(evidence: Evidence) -> bool:
    return (evidence.working_utilization_pct or 100) < ROOMY_PCT


def _saw_all_the_traffic(evidence: Evidence, engine: EngineState) -> bool:
    """Behind a load balancer, /metrics may be that of one replica among several."""
    sent = evidence.benchmark.output_tokens_per_s if evidence.benchmark else None
    seen = rate(engine.samples, "output_tokens")
    return not sent or seen is None or seen >= ALL_TRAFFIC * sent


RULES = [Rule(connection_limit, ("connection-limit",), "server")]
