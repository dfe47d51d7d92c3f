"""Whether a proof has seen enough of a latency's tail to say that its limit holds.

Near saturation a queue forms in a few runs and not in others, so the same p95 may differ tenfold between two of them.
A few runs that happened to keep the limit then say little about lasting traffic.
"""

import math
from collections.abc import Sequence
from statistics import stdev

from perwatt.records.reasons import Erratic
from perwatt.records.summary import Summary
from perwatt.results.journal import Measured
from perwatt.tune.history import History

ALLOWANCE = math.log(1.25)  # One standard error may reach this far past a limit, which covers a machine's own noise.
ENOUGH_PAIRS = 12  # From here on, the requests of all the runs together decide.


def erratic_tail(
    history: History, pairs: Sequence[tuple[Measured, Measured]], before: Summary, after: Summary
) -> Erratic | None:
    """A latency that keeps its limit over these pairs, but varies too much from run to run for that to be trusted."""
    if len(pairs) >= ENOUGH_PAIRS:
        return None
    # The search's run of the recipe is no evidence for it, but does show how much runs differ.
    searched = [run for run in history.runs_of(pairs[0][1].settings) if run.against is None and not run.cut]
    compared = [*pairs, *((history.runs[0], run) for run in searched[:1])]
    for limit in history.all_limits:
        slacks = [each for base, own in compared if (each := limit.slack(own.summary, base.summary)) is not None]
        if not limit.metric.is_latency or len(slacks) < 2 or (slack := limit.slack(after, before)) is None:
            continue
        if stdev(slacks) / math.sqrt(len(pairs)) > slack + ALLOWANCE:
            return Erratic(limit.metric.name)
    return None
