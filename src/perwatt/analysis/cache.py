"""How much of the prompts a prefix cache held."""

from collections.abc import Sequence

from perwatt.analysis.latency import measured
from perwatt.records.engine import EngineSample
from perwatt.records.run import Run


def looked_up(sample: EngineSample) -> float:
    """SGLang counts only the hits, and its prompt tokens include them."""
    return sample.cache_queries or sample.prompt_tokens or 0


def cached_share(runs: Sequence[Run], class_name: str | None) -> float | None:
    """From the replies' usage. Else from the engines' counters, which can't tell one class from another."""
    read = [r for run in runs for r in measured(run, class_name) if r.prompt_tokens and r.first_token_s is not None]
    if any(request.cached_tokens is not None for request in read):
        # Some servers leave the count out where it is 0. A stream that is unfinished has not had its usage.
        told = [r for r in read if r.cached_tokens is not None or r.status == "ok"]
        return min(sum(r.cached_tokens or 0 for r in told) / sum(r.prompt_tokens or 0 for r in told), 1.0)
    if class_name and any(len(run.load.classes) > 1 for run in runs):
        return None
    hits = queries = 0.0
    for run in runs:
        for engine in run.engines:
            counted = [s for s in engine.samples if s.cache_hits is not None]
            if not counted:
                continue
            # Counters move when a prompt has been read, so the samples must enclose the window.
            first = next((s for s in reversed(counted) if s.t_s <= run.window_start_s), counted[0])
            last = next((s for s in counted if s.t_s >= run.window_end_s), counted[-1])
            hits += (last.cache_hits or 0) - (first.cache_hits or 0)
            queries += looked_up(last) - looked_up(first)
    return hits / queries if 0 <= hits <= queries and queries else None
