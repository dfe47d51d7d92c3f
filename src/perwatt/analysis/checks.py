"""A run checks itself: each rule is a reason to distrust its figures."""

import re
from collections import Counter

import numpy as np

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.garbled import bad_output
from perwatt.analysis.latency import measured
from perwatt.records.finding import Finding
from perwatt.records.run import CLIENT_LIMIT, Run
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds

ENOUGH_FOR_P95 = 60  # with fewer, all of them lie below the true p95 more than one time in twenty
BUSY_CORE = 0.85
NOTABLE_DELAY_S = 0.02
NOTABLE_CACHE_SHARE = 0.10
TOKEN_TOLERANCE = 0.02
CUT_OFF_TOKENS = 16  # that a server may make for a stream that we have just left


def check_run(run: Run, summary: Summary) -> list[Finding]:
    rules = (
        requests_failed,
        bad_output,
        client_bound,
        overloaded,
        cache_warm,
        tokens_estimated,
        tokens_disagree,
        few_samples,
    )
    return [finding for rule in rules if (finding := rule(run, summary))]


def requests_failed(run: Run, summary: Summary) -> Finding | None:
    errors = [request.error or "no cause given" for request in measured(run) if request.status == "failed"]
    if not errors:
        return None
    # Messages that differ only in a length or an id have one cause.
    kinds = [error[:9] + re.sub(r"\w*\d\w*", "", error[9:]) for error in errors]
    causes = [f"{count:,} × {errors[kinds.index(kind)].rstrip('.')}" for kind, count in Counter(kinds).most_common(3)]
    stalled = any(error.startswith("stalled") for error in errors)
    return Finding(
        code="requests-failed",
        severity="problem",
        evidence=f"{len(errors):,} of {summary.requests.sent:,} requests failed: {'; '.join(causes)}.",
        advice="They add no tokens and no latency to the figures. Look for the cause in the server's log."
        + (" If such waits are normal here, raise `stall`." if stalled else ""),
    )


def client_bound(run: Run, summary: Summary) -> Finding | None:
    requests, advice = measured(run), "Add --processes, or send the load from a machine with cores to spare."
    late_s = float(np.percentile([request.sent_s - request.scheduled_s for request in requests] or [0], 95))
    notable_s = max(NOTABLE_DELAY_S, 0.1 * (summary.ttft_s.p50 or 0))
    if refused := [r.error for r in requests if r.error and r.error.startswith(CLIENT_LIMIT)]:
        evidence = f"{len(refused):,} requests were never sent: {refused[0]}."
        advice = "Raise the hard limit (`ulimit -Hn`), add --processes, or keep fewer requests in flight."
    elif (run.client_cpu_share or 0) > BUSY_CORE and summary.duration_s > 0.5:
        evidence = f"A client process was busy for {run.client_cpu_share:.0%} of the window, so it set the pace."
    elif late_s > notable_s:
        evidence = f"One request in twenty was sent {format_seconds(late_s)} or more late, which its latency includes."
    elif run.client_lag_s and run.client_lag_s > notable_s:
        evidence = f"The client read its streams up to {format_seconds(run.client_lag_s)} late (p95)."
    else:
        return None
    return Finding(code="client-bound", severity="problem", evidence=evidence, advice=advice)


def overloaded(run: Run, summary: Summary) -> Finding | None:
    backlog = growing_backlog(run)
    if backlog is None:
        return None
    return Finding(
        code="overloaded",
        severity="problem",
        evidence=f"At {backlog.arrivals_per_s:.3g} requests a second, those waiting for a first token grew from "
        f"{backlog.early:.0f} to {backlog.late:.0f}. The latencies would go on growing with the length of the run.",
        advice="Lower the rate, or let `perwatt bench --rate auto` find the highest that meets an SLO.",
    )


def cache_warm(run: Run, summary: Summary) -> Finding | None:
    read = [request for request in run.requests if request.prompt_tokens and request.first_token_s is not None]
    total = sum(request.prompt_tokens or 0 for request in read)
    if run.simulated or not total:
        return None
    meant = sum(min(request.shared_tokens, request.prompt_tokens or 0) for request in read) / total
    hits, queries = _growth(run, "cache_hits"), _growth(run, "cache_queries")
    cached = max(sum(request.cached_tokens or 0 for request in read) / total, hits / queries if hits and queries else 0)
    # A preempted request finds its own blocks again.
    if cached - meant < NOTABLE_CACHE_SHARE or _growth(run, "preemptions"):
        return None
    return Finding(
        code="cache-warm",
        severity="problem",
        evidence=f"The server's prefix cache held {cached:.0%} of the prompt tokens, where the workload shares at most "
        f"{meant:.0%}. TTFT and throughput look better than fresh prompts would find them.",
        advice="Look for other traffic on the server, or for a gateway that adds its own prompt or caches replies.",
    )


def tokens_estimated(run: Run, summary: Summary) -> Finding | None:
    if summary.token_source == "usage":
        return None
    by_chunks = summary.token_source == "chunks"
    why = "The server sent no usage" if summary.requests.ok else "No reply got as far as its usage"
    return Finding(
        code="tokens-estimated",
        severity="problem" if by_chunks else "note",
        evidence=f"{why}, so "
        + (
            "each chunk was counted as one token. With speculation or batched streaming that is several times too few."
            if by_chunks
            else "the replies' text was tokenized again, which misses special tokens and may be a few percent off."
        ),
        advice="Name the model's tokenizer with --tokenizer."
        if by_chunks
        else "For exact counts, use a server that honours stream_options.include_usage.",
    )


def tokens_disagree(run: Run, summary: Summary) -> Finding | None:
    """Warm-up is on both sides. llama.cpp counts a reply only at its end, so one that we left may be on neither."""
    theirs = _growth(run, "output_tokens")
    if theirs is None or run.simulated or run.cut_short or not run.requests:
        return None
    if any(engine.samples[-1].t_s < max(request.ended_s for request in run.requests) for engine in run.engines):
        return None
    finished = sum(request.output_tokens for request in run.requests if request.status == "ok")
    ours = sum(request.output_tokens for request in run.requests)
    slack = CUT_OFF_TOKENS * sum(request.status != "ok" for request in run.requests)
    if finished * (1 - TOKEN_TOLERANCE) <= theirs <= ours * (1 + TOKEN_TOLERANCE) + slack:
        return None
    return Finding(
        code="tokens-disagree",
        severity="problem" if theirs > ours else "note",
        evidence=f"The client counted {ours:,} output tokens with warm-up, and the server's /metrics {theirs:,.0f}.",
        advice="Other traffic shares the server and its energy, or the client's count is too low."
        if theirs > ours
        else "Behind a load balancer, /metrics shows only one replica. Else the counter lags, or the usage is wrong.",
        confidence="likely",
    )


def few_samples(run: Run, summary: Summary) -> Finding | None:
    few = {name: figures.requests for name, figures in summary.classes.items() if figures.requests.ok < ENOUGH_FOR_P95}
    if not few or (summary.requests.failed and summary.requests.failed == summary.requests.sent):
        return None
    counts = ", ".join(
        f'{count.ok} of class "{name}"' + (f" ({count.unfinished} more had not)" if count.unfinished else "")
        for name, count in few.items()
    )
    return Finding(
        code="few-samples",
        severity="note" if summary.requests.ok else "problem",
        evidence=f"Too few requests finished for a p95 to be trusted: {counts}. It takes {ENOUGH_FOR_P95} or more.",
        advice="Measure for longer with --duration or --requests.",
    )


def _growth(run: Run, counter: str) -> float | None:
    """Over all engines, from before the first request to after the last. None if one lacks it or has restarted."""
    series = [[getattr(sample, counter) for sample in engine.samples] for engine in run.engines]
    if not series or any(len(values) < 2 or None in values or values != sorted(values) for values in series):
        return None
    return float(sum(values[-1] - values[0] for values in series))
