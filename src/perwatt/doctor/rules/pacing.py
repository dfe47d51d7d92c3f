"""A server that streams faster than anyone reads could be paced, and one that is paced rests on purpose."""

import math
from collections.abc import Iterator

from msgspec import Struct

from perwatt.analysis.pacing_time import PacingTime, pacing_time
from perwatt.analysis.series import FEWEST_READINGS, MOSTLY, rate
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.connection_limit import plateau
from perwatt.doctor.rules.idle import idle_power_w
from perwatt.doctor.usage import gpu_of, model_of
from perwatt.engines.known import ENGINES
from perwatt.pace.rule import CROWDED_SHARE
from perwatt.pace.support import Setup, obstacle
from perwatt.records.finding import Finding, Outcome
from perwatt.records.units import format_seconds

PACES_S = (0.025, 0.05)  # 40 and 20 tokens a second. People read 5 to 10
WORTH_SLOWING = 1.5  # times the present time a token
WORTH_SAYING = 0.15  # of the power above idle
# On an H200, reading a dense model's weights once took the energy of computing 90 to 110 tokens with them.
TOKENS_A_STEP = 100
FIXED_STREAMS = 4  # a count that stands still at this or above is a client's, not chance
RESTING_PCT = 40  # between steps an unpaced engine waits only for its CPU
NOTABLE_OFF_SHARE = 0.01
_ALL_HURRY = "A step serves every request, so one at full speed keeps them all there."
OFF_ADVICE = {
    "unpaced-request": f"{_ALL_HURRY} Find the client that asks for a pace of 0, or start the server with `--fixed`.",
    "unstreamed-request": f"{_ALL_HURRY} Give unstreamed requests their own replica, or pace them with `--unstreamed`.",
    "tool-request": f"{_ALL_HURRY} Give requests with tools their own replica, or pace them with `--unstreamed`.",
}


class Traffic(Struct, frozen=True, kw_only=True):
    """Of all replicas."""

    output_per_s: float
    prompt_per_s: float
    tpot_s: float
    reply_tokens: float | None


def paced(evidence: Evidence) -> Iterator[Outcome]:
    engine, utilization = evidence.engine, evidence.working_utilization_pct
    busy = f" The GPUs were {utilization:.0f}% busy." if utilization else ""
    time = pacing_time(evidence.engines)
    if finding := _pace_off(evidence, time):
        yield finding
    elif evidence.is_paced:
        pace = f" at {format_seconds(evidence.pace_s)} a token" if evidence.pace_s else ""
        load = f" It had {engine.load_text()}." if engine and engine.busy else ""
        rests = f" Of its time with requests, it rested for {time.share(time.paused_s):.0%}." if time else ""
        off = f" {_off_text(time)}" if time and time.off_share >= NOTABLE_OFF_SHARE else ""
        yield Finding(
            code="paced",
            severity="note",
            evidence=f"The server is paced{pace}, so it rests between steps on purpose.{busy}{load}{rests}{off}",
            advice="Low utilisation and more requests in flight are the saving. Scale on the queue, not on those.",
        )
    elif seems_paced(evidence) and engine:
        yield Finding(
            code="paced",
            severity="note",
            confidence="possible",
            evidence=f"The engine had {engine.load_text()}, so it rests between steps, as a paced one does.{busy}",
            advice="If nobody paced it, its CPU holds it up: look for `--enforce-eager` or a shortage of cores.",
        )


def _pace_off(evidence: Evidence, time: PacingTime | None) -> Finding | None:
    """The server was meant to be paced, and can't be, or runs at full speed for most of the time."""
    samples = [engine.samples[-1] for engine in evidence.engines if engine.samples]
    found = evidence.launch.pace_obstacle if evidence.is_paced and not time else None
    if code := next((sample.pace_obstacle for sample in samples if sample.pace_obstacle), None):
        found = f"Its metrics give the reason `{code}`."
    if found:
        return Finding(
            code="pace-off",
            severity="problem",
            evidence=f"The server has the pacing file, but serves at full speed. {found}",
            advice='Its log gives the reason after "perwatt pace: off". Until that is fixed, it saves nothing.',
        )
    if not time or not evidence.pace_s or time.off_share < MOSTLY or (reason := next(iter(time.off_s))) == "no-pace":
        return None
    return Finding(
        code="pace-off",
        severity="note" if evidence.own_load else "problem",
        evidence=_off_text(time),
        advice=OFF_ADVICE.get(reason, "Pacing lets go so that no request has to wait. It saves most at lighter load."),
    )


def _off_text(time: PacingTime) -> str:
    reasons = ", ".join(f"{reason} {time.share(seconds):.0%}" for reason, seconds in time.off_s.items())
    return f"Pacing was off for {time.off_share:.0%} of the time with requests ({reasons})."


def seems_paced(evidence: Evidence) -> bool:
    """Where neither the command nor the gauge was seen: one GPU that mostly rests, under a steady batch."""
    engine, launch = evidence.engine, evidence.launch
    if launch.engine != "vllm" or launch.flags is not None or launch.paced is False or evidence.own_load:
        return False
    if not engine or engine.is_queueing or (engine.busy_mean("running") or 0) < FIXED_STREAMS:
        return False
    if len(evidence.gpu_states) != 1 or _is_closed_loop(evidence):
        return False
    (gpu,) = evidence.gpu_states
    return len(gpu.utilization) >= FEWEST_READINGS and not gpu.is_idle and max(gpu.utilization) < RESTING_PCT


def could_pace(evidence: Evidence) -> Iterator[Outcome]:
    engine = evidence.engine
    if not _can_be_paced(evidence) or evidence.is_paced or seems_paced(evidence) or _is_closed_loop(evidence):
        return
    if (engine and engine.is_queueing) or not (traffic := _traffic(evidence)):
        return
    pace_s = next((pace_s for pace_s in PACES_S if pace_s >= WORTH_SLOWING * traffic.tpot_s), None)
    if not pace_s or _would_be_crowded(evidence, traffic, pace_s):
        return
    if (saved := _saved_above_idle(evidence, traffic, pace_s)) < WORTH_SAYING:
        return
    tokens = traffic.reply_tokens
    replies = tokens and f"{format_seconds(tokens * pace_s)} instead of {format_seconds(tokens * traffic.tpot_s)}"
    ms = f"{pace_s * 1000:g}ms"
    yield Finding(
        code="could-pace",
        severity="note",
        confidence="likely" if evidence.benchmark or (engine and len(engine.samples) > 1) else "possible",
        evidence=f"Replies stream at {1 / traffic.tpot_s:.0f} tokens/s. At {1 / pace_s:.0f}, an estimated "
        f"{_saving_text(evidence, saved)} would be saved, and a reply would stream for "
        f"{replies or f'{pace_s / traffic.tpot_s:.1f} times as long'}.",
        advice="It suits text that people read, not agents that wait for whole replies.",
    ).suggesting(f"To measure it: `perwatt tune --slo tpot_p95={ms},e2e_p95=none -- COMMAND`.", "pace.tpot")


def _can_be_paced(evidence: Evidence) -> bool:
    launch, model = evidence.launch, model_of(evidence)
    if launch.engine is None or not (spec := ENGINES[launch.engine]).pacing or launch.pace_obstacle:
        return False
    if any(engine.samples[-1].pace_obstacle for engine in evidence.engines if engine.samples):
        return False
    in_lockstep = bool(model and model.experts) and (launch.number("data-parallel-size") or 1) > 1
    return not obstacle(Setup(spec.name, launch.version, ranks_in_lockstep=in_lockstep))


def _is_closed_loop(evidence: Evidence) -> bool:
    """There, batches can't grow, and pacing only slows the work."""
    if evidence.own_load:
        return not evidence.open_loop
    engine, result = evidence.engine, evidence.benchmark
    level = plateau(engine) if engine and len(engine.busy) >= FEWEST_READINGS else None
    unpaced_benchmark = result is not None and (bool(result.concurrency) or not result.rate_per_s)
    return bool(evidence.in_flight) or unpaced_benchmark or (level or 0) >= FIXED_STREAMS


def _traffic(evidence: Evidence) -> Traffic | None:
    result, engine = evidence.benchmark, evidence.engine
    if result and result.output_tokens_per_s and result.tpot_mean_s and result.duration_s:
        return Traffic(
            output_per_s=result.output_tokens_per_s,
            prompt_per_s=(result.prompt_tokens or 0) / result.duration_s,
            tpot_s=result.tpot_mean_s,
            reply_tokens=result.output_tokens / result.requests_ok
            if result.output_tokens and result.requests_ok
            else None,
        )
    if not (engine and (running := engine.busy_mean("running"))):
        return None
    # One scrape shows no rate, but its counters still hold the means since the engine started.
    timed = rate(engine.samples, "output_tokens") is not None
    output, prompt, decode_s, finished = (
        (engine.grown(counter) if timed else getattr(engine.samples[-1], counter)) or 0
        for counter in ("output_tokens", "prompt_tokens", "decode_total_s", "finished")
    )
    busy_per_s = engine.busy_rate("output_tokens")
    if not (tpot_s := decode_s / output if decode_s and output else running / busy_per_s if busy_per_s else None):
        return None
    output_per_s = running / tpot_s * len(engine.busy) / len(engine.samples)  # Little's law
    return Traffic(
        output_per_s=output_per_s,
        prompt_per_s=output_per_s * prompt / (output or 1),
        tpot_s=tpot_s,
        reply_tokens=output / finished if finished else None,
    )


def _would_be_crowded(evidence: Evidence, traffic: Traffic, pace_s: float) -> bool:
    """Pacing lets go before anyone would queue, and then saves nothing."""
    engine, slots = evidence.engine, evidence.launch.slots or math.inf
    kv_usage = (engine.busy_mean("kv_usage") or 0) if engine else 0
    streams = traffic.output_per_s * pace_s / (engine.replicas if engine else 1)
    now = max(1, streams * traffic.tpot_s / pace_s)
    return max(streams / slots, kv_usage * streams / now) >= CROWDED_SHARE


def _saved_above_idle(evidence: Evidence, traffic: Traffic, pace_s: float) -> float:
    """Each step reads the weights, and each token is computed. Pacing saves only steps."""
    model, replicas = model_of(evidence), evidence.engine.replicas if evidence.engine else 1

    def reading(period_s: float) -> float:
        streams = traffic.output_per_s / replicas * period_s
        busy = 1 - math.exp(-streams)  # the chance that at least one is in flight
        # A fuller batch wakes more of a mixture's experts.
        weights = model.step_bytes(streams / busy) / model.step_bytes(1) if model else 1
        return busy / period_s * weights * TOKENS_A_STEP

    now, computing = reading(traffic.tpot_s), (traffic.output_per_s + traffic.prompt_per_s) / replicas
    return (now - reading(pace_s)) / (now + computing)


def _saving_text(evidence: Evidence, saved: float) -> str:
    profile, drawn, spare = gpu_of(evidence), 0.0, 0.0
    for gpu in evidence.gpu_states:
        power, idle = gpu.mean_power_w, idle_power_w(gpu) or (profile and profile.idle_w)
        if power and idle and not gpu.is_idle:
            drawn, spare = drawn + power, spare + saved * max(0, power - idle)
    # No more digits than the estimate has.
    if not spare:
        return f"{round(saved * 20) * 5}% of the GPUs' power above idle"
    return f"{round(spare / drawn * 20) * 5}% of the GPUs' {drawn:,.0f} W"


RULES = [Rule(paced, ("paced", "pace-off"), "server"), Rule(could_pace, ("could-pace",), "server")]
