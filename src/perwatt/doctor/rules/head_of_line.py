"""Short requests wait behind long prompts."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import Literal

from perwatt.analysis.engine_state import EngineState
from perwatt.analysis.series import column
from perwatt.doctor.commands import PROBE
from perwatt.doctor.evidence import Evidence, Request
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.kv_pressure import FULL
from perwatt.doctor.rules.priority_ignored import schedules_by_priority
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.units import format_seconds

LONG_TOKENS = 512
NOTICED_S, PAINFUL_S = 0.5, 2.0
SLOWER = 5  # times the wait with the way clear
SOME, MANY, OFTEN = 0.02, 0.05, 0.2  # of the short requests; of the readings
STALL_S, LONGEST_GAP_S = 20, 60
TAIL_S, TAIL_RATIO = 5.0, 10


def head_of_line(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.requests:
        yield from _from_requests(evidence)
    if evidence.own_load:
        return
    stalled = max((_stalled_s(EngineState(r.samples), evidence.launch.slots) for r in evidence.engines), default=0)
    tail = _tail(evidence)
    if stalled >= STALL_S:
        text = f"For {format_seconds(stalled)}, requests queued and decoding all but stopped, with room in the cache."
        yield _finding(
            evidence, f"{text} That is how a long prefill looks.{f' {tail}' if tail else ''}", "problem", "likely"
        )
    elif tail:
        yield _finding(
            evidence,
            f"{tail} Long prompts do that, and so do bursts that `{PROBE}` would tell apart.",
            "note",
            "possible",
        )
    elif not evidence.requests and evidence.engine and evidence.engine.queued_share >= OFTEN:
        yield Undecided(code="head-of-line", missing="Requests queued, but not which ones.", command=PROBE)


def _finding(
    evidence: Evidence, text: str, severity: Literal["problem", "note"], confidence: Literal["likely", "possible"]
) -> Finding:
    return Finding(
        code="head-of-line", severity=severity, confidence=confidence, evidence=text, advice=_advice(evidence)
    ).suggesting("`perwatt tune STUDY.yaml --goal CLASS.ttft_p95` measures such settings.")


def _advice(evidence: Evidence) -> str:
    """Only what is not in force already."""
    launch, cap = evidence.launch, "`--long-prefill-token-threshold`"
    sent = len({request.urgency for request in evidence.requests}) > 1 and not evidence.probed
    if launch.engine == "sglang":
        cure = (
            "Lower `--chunked-prefill-size` and add `--enable-mixed-chunk`, so that decoding goes on beside a long "
            "prompt, or give the long prompts their own replica."
        )
    elif launch.engine == "llama.cpp":
        cure = "Lower `--batch-size`, which bounds a step's prompt tokens, or give the long prompts their own server."
    elif launch.number("long-prefill-token-threshold"):
        cure = f"Lower {cap} until the long prompts together leave part of a step free, or give them their own replica."
    elif sent and schedules_by_priority(launch):
        cure = f"Priority is in force, so what is left is to cap one prompt's share of a step. On vLLM: {cap}."
    else:
        cure = (
            f"On vLLM, cap one prompt's share with {cap}, or combine a smaller `--max-num-batched-tokens`, "
            "`--scheduling-policy priority` and clients that send `priority`: each alone can make it worse."
        )
    cause = "A prompt in prefill takes each step's whole budget, and priority only jumps prompts that still queue."
    return f"{cause} {cure}"


def _from_requests(evidence: Evidence) -> Iterator[Outcome]:
    longest = max(request.prompt_tokens for request in evidence.requests)
    long = [r for r in evidence.requests if r.prompt_tokens >= max(LONG_TOKENS, longest / 3)]
    short = [r for r in evidence.requests if 0 < r.prompt_tokens <= longest / 5 and not r.warm_up]
    if not long or not short:
        return
    behind, clear = _split(short, long)
    if not behind:
        return
    # With no short request that had the way clear, scale the quickest long prompt down to its length.
    per_token_s = min(_wait_s(request) / request.prompt_tokens for request in long)
    alone_s = median(map(_wait_s, clear)) if clear else per_token_s * median(r.prompt_tokens for r in short)
    blocked = [request for request in behind if _wait_s(request) >= max(NOTICED_S, SLOWER * alone_s)]
    worst = format_seconds(max(map(_wait_s, behind)))
    if len(blocked) < SOME * len(short):
        yield RuledOut(code="head-of-line", evidence=f"Short requests waited at most {worst} behind long prompts.")
        return
    hurt = [request for request in blocked if _wait_s(request) > (request.ttft_slo_s or PAINFUL_S)]
    yield _finding(
        evidence,
        f"{len(blocked)} of {len(short)} short requests waited behind prompts of up to {longest:,} tokens, for up to "
        f"{worst}. {'With the way clear they took' if clear else 'Their own prefill should take'} about "
        f"{format_seconds(alone_s)}."
        + (" This was the probe's traffic: it matters if yours mixes such lengths." if evidence.probed else ""),
        "problem" if len(hurt) >= MANY * len(short) and not evidence.probed else "note",
        "likely",
    )


def _wait_s(request: Request) -> float:
    return request.first_token_s - request.sent_s


def _split(short: Sequence[Request], long: Sequence[Request]) -> tuple[list[Request], list[Request]]:
    """The short requests that arrived while a long prompt awaited its first token, and the others."""
    ordered = sorted(long, key=lambda request: request.sent_s)
    sent = [request.sent_s for request in ordered]
    prefilled_by = [float("-inf"), *accumulate((request.first_token_s for request in ordered), max)]
    behind: list[Request] = []
    clear: list[Request] = []
    for request in short:
        (behind if prefilled_by[bisect_left(sent, request.sent_s)] > request.sent_s else clear).append(request)
    return behind, clear


def _stalled_s(replica: EngineState, slots: float | None) -> float:
    """The time for which there was a queue, room for it, and under a token a second for each running request."""
    if not column(replica.samples, "kv_usage"):  # llama.cpp, which counts tokens only when a request ends
        return 0
    stalled_s = 0.0
    for before, now in pairwise(replica.samples):
        elapsed_s, running = now.t_s - before.t_s, now.running or 0
        has_room = (now.kv_usage or 0) < FULL and running < (slots or float("inf"))
        if now.waiting and has_room and elapsed_s <= LONGEST_GAP_S and now.output_tokens is not None:
            made = now.output_tokens - (before.output_tokens or 0)
            stalled_s += elapsed_s if 0 <= made < elapsed_s * max(1, running) else 0
    return stalled_s


def _tail(evidence: Evidence) -> str | None:
    """A tail of first-token times far beyond a median that is fine."""
    result, counts = evidence.benchmark, evidence.ttft_counts
    if result and result.ttft_p50_s and (result.ttft_p99_s or 0) >= max(TAIL_S, TAIL_RATIO * result.ttft_p50_s):
        p50, p99 = format_seconds(result.ttft_p50_s), format_seconds(result.ttft_p99_s or 0)
        return f"The median time to first token is {p50}, but the 99th percentile is {p99}."
    total = counts[-1][1] if counts else 0
    if total < 20:
        return None
    median_s = next(bound_s for bound_s, count in counts if count >= total / 2)
    late = [
        (s, 1 - n / total) for s, n in counts if s >= max(TAIL_S, TAIL_RATIO * median_s) and n <= (1 - SOME) * total
    ]
    if not late:
        return None
    over, half = format_seconds(late[-1][0]), format_seconds(median_s)
    return f"{late[-1][1]:.1%} of requests waited over {over} for a first token, while half took under {half}."


RULES = [Rule(head_of_line, ("head-of-line",), "server")]
