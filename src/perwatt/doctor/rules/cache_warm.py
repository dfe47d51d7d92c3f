"""The prefix cache served more of the prompts than the workload shares, which flatters the run."""

from perwatt.analysis.engine_state import counter_growth
from perwatt.doctor.rule import run_rule
from perwatt.records.finding import Finding
from perwatt.records.run import Run
from perwatt.records.summary import Summary

NOTABLE_CACHE_SHARE = 0.10


def cache_warm(run: Run, summary: Summary) -> Finding | None:
    read = [request for request in run.requests if request.prompt_tokens and request.first_token_s is not None]
    total = sum(request.prompt_tokens or 0 for request in read)
    if run.simulated or not total:
        return None
    expected = sum(min(request.shared_tokens, request.prompt_tokens or 0) for request in read) / total
    hits, queries = counter_growth(run, "cache_hits"), counter_growth(run, "cache_queries")
    cached = max(sum(request.cached_tokens or 0 for request in read) / total, hits / queries if hits and queries else 0)
    # A preempted request finds its own blocks again.
    if cached - expected < NOTABLE_CACHE_SHARE or counter_growth(run, "preemptions"):
        return None
    return Finding(
        code="cache-warm",
        severity="problem",
        evidence=f"The server's prefix cache held {cached:.0%} of the prompt tokens, where the workload shares at most "
        f"{expected:.0%}. TTFT and throughput look better than fresh prompts would find them.",
        advice="Look for other traffic on the server, or for a gateway that adds its own prompt or caches replies.",
    )


RULES = [run_rule(cache_warm, "cache-warm")]
