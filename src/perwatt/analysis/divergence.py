"""How far two next-token distributions lie apart, when only the likeliest tokens of each are known."""

import math

from perwatt.records.fidelity import Logprobs

SMALLEST_REST = 1e-6  # Rounding in the engine's logprobs is about this large.


def kl_divergence(baseline: Logprobs, trial: Logprobs) -> float:
    """Tokens that are not in both lists count as one outcome, so this never exceeds the true divergence."""
    pairs = [(logprob, trial[token]) for token, logprob in baseline.items() if token in trial]
    rests = (max(SMALLEST_REST, 1 - sum(math.exp(pair[side]) for pair in pairs)) for side in (0, 1))
    ours, theirs = map(math.log, rests)
    total = sum(math.exp(p) * (p - q) for p, q in [*pairs, (ours, theirs)])
    return 0.0 if total < 0 else total
