"""The pacing rule for many steps at once, for the simulator."""

import math
from collections.abc import Iterable
from copy import copy

from perwatt.pace.rule import Stream

ROUNDING_S = 1e-9


def cadence(start_s: float, streams: Iterable[tuple[Stream, float]], step_s: float) -> tuple[float, float]:
    """A decode step starts at `start_s`. Returns the time from each start to the next, and how many steps keep to it.

    Each stream comes with the tokens that a step gives it. The count includes the first step, and may be infinite.
    It holds until a request arrives or ends, or a guard begins to hold.
    """
    end_s = start_s + step_s
    # For each stream: the time from this step's end until its next is due, what a step adds to that, its longest gap.
    leads = []
    for stream, tokens in streams:
        after = copy(stream)
        after.advance(stream.made + tokens, end_s)
        leads.append((after.on_pace_s(1) - end_s, tokens * stream.period_s, after.longest_gap_s))
    every_s = max(step_s, min(min(lead_s, gap_s) for lead_s, _, gap_s in leads))
    near_s = every_s + ROUNDING_S
    pinned = any(gap_s <= near_s for _, _, gap_s in leads)  # One stream may never be silent for longer than this.
    if every_s <= step_s + ROUNDING_S:  # Steps follow each other for as long as any stream is behind.
        if pinned:
            return step_s, math.inf
        return step_s, 1 + max(_steps_open(step_s - lead_s, gain_s - step_s) for lead_s, gain_s, _ in leads)
    if not pinned and all(gain_s > near_s for lead_s, gain_s, _ in leads if lead_s <= near_s):
        return every_s, 2  # The stream that is due first has not settled on its period yet.
    # A stream with a shorter period uses up its lead, and then sets the cadence.
    return every_s, 1 + min(_steps_open(lead_s - every_s, every_s - gain_s) for lead_s, gain_s, _ in leads)


def _steps_open(gap_s: float, closing_s: float) -> float:
    """For how many steps a gap stays open, when each step closes it by so much."""
    if gap_s < -ROUNDING_S:
        return 0
    return 1 + (gap_s + ROUNDING_S) // closing_s if closing_s > ROUNDING_S else math.inf
