"""How much speculation gained, from an engine's own counters."""

from collections.abc import Sequence

from perwatt.analysis.engine_state import counter_growth
from perwatt.records.run import Run


def tokens_per_step(runs: Sequence[Run]) -> float | None:
    """None where the engine does not count accepted drafts, as one that does not speculate doesn't."""
    decoded = accepted = 0.0
    for run in runs:
        made = counter_growth(run, "output_tokens")
        if made is None or (kept := _accepted(run)) is None:
            return None
        # A request's first token comes from its prompt's step.
        decoded += made - (counter_growth(run, "first_tokens") or counter_growth(run, "finished") or 0)
        accepted += kept
    return step_yield(decoded, accepted)


def _accepted(run: Run) -> float | None:
    """An engine shows no such counter until its first draft."""
    ends = [(engine.samples[0].accepted_tokens, engine.samples[-1].accepted_tokens) for engine in run.engines]
    if all(last is None for _, last in ends):
        return None
    return max(0.0, sum((last or 0) - (first or 0) for first, last in ends))


def step_yield(decoded: float, accepted: float) -> float | None:
    """Each step gives a request one token besides its accepted drafts, so steps that had no draft count too."""
    return decoded / (decoded - accepted) if decoded > accepted else None
