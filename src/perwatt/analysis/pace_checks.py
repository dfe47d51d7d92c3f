"""Whether a pace that was asked for took effect."""

from collections.abc import Mapping

from perwatt.records.summary import Summary

# A paced stream's TPOT lands within a few percent of its pace, and this leaves room for short spells at full speed.
LEAST_SHARE_OF_PACE = 0.75


def pace_ignored(summary: Summary, periods_s: Mapping[str, float]) -> bool:
    """Every class that has a pace ran well ahead of it: the engine refused to pace, or had to let go."""
    # Under speculation only the streams whose drafts fail most keep the pace, and their steps carry the others ahead.
    shares = [
        ((summary.tokens_per_step and part.tpot_s.p95) or part.tpot_s.p50) / periods_s[name]
        for name, part in summary.classes.items()
        if periods_s.get(name) and part.tpot_s.p50
    ]
    return bool(shares) and max(shares) < LEAST_SHARE_OF_PACE
