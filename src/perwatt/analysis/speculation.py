"""How much speculation gained, from an engine's own counters."""

from collections.abc import Sequence

from perwatt.analysis.engine_state import counter_growth
from perwatt.records.run import Run


def tokens_per_step(runs: Sequence[Run]) -> float | None:
    """None where the engine does not count accepted drafts, as one that does not speculate doesn't."""
    decoded = accepted = 0.0
    for run in runs:
        made, kept = counter_growth(run, "output_tokens"), counter_growth(run, "accepted_tokens")
        if made is None or kept is None:
            return None
        # A request's first token comes from its prompt's step.
        decoded += made - (counter_growth(run, "first_tokens") or counter_growth(run, "finished") or 0)
        accepted += kept
    return step_yield(decoded, accepted)


def step_yield(decoded: float, accepted: float) -> float | None:
    """Each step gives a request one token besides its accepted drafts, so steps that had no draft count too."""
    return decoded / (decoded - accepted) if decoded > accepted else None
