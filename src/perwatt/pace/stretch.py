"""The pacing rule for many steps at once, for the simulator."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from perwatt.pace.rule import LONGEST_GAP_CHUNKS, UNNOTICED_GAP_S, Stream

ROUNDING_S = 1e-9


def cadence(start_s: float, streams: Iterable[Stream], step_s: float) -> tuple[float, float]:
    """A decode step starts at `start_s`. Returns the time from each start to the next, and how many steps keep to it.

    A step gives each stream one token. The count includes the first step, and may be infinite.
    It holds until a request arrives or ends, or a guard begins to hold.
    """
    end_s = start_s + step_s
    # For each stream: the time from this step's end until its next is due, what a step adds to that, its longest gap.
    leads = [(stream.on_pace_s(2) - end_s, stream.period_s, stream.longest_gap_s) for stream in streams]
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


def deadlines(stream: Stream, gained: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For uneven steps. `gained` is what the stream will have gained before each of its next steps, starting with 0.

    Returns, for each of those steps, `on_pace_s(1)` and `longest_gap_s`, for a stream that has no `max_tokens`.
    """
    steps = np.arange(len(gained)) + stream.steps
    steps[0] = steps[0] or 1
    usual = (gained + (stream.made - 1)) / steps
    usual[0] = stream.tokens_per_step
    chunks = usual.copy()
    chunks[0] = max(usual[0], stream.last_chunk)
    np.maximum(usual[1:], gained[1:] - gained[:-1], out=chunks[1:])
    on_pace_s = stream.scheduled_s + (gained + usual) * stream.period_s
    return on_pace_s, np.maximum(UNNOTICED_GAP_S, LONGEST_GAP_CHUNKS * stream.period_s * chunks)


def step_starts(start_s: float, on_pace_s: list[float], longest_gaps_s: list[float], step_s: float) -> list[float]:
    """A step starts at `start_s`. Returns its start and those of the next, given each one's earliest deadlines."""
    starts_s = [start_s]
    for due_s, gap_s in zip(on_pace_s, longest_gaps_s, strict=True):
        every_s = due_s - step_s - start_s
        start_s += step_s if every_s < step_s or gap_s < step_s else every_s if every_s < gap_s else gap_s
        starts_s.append(start_s)
    return starts_s


def _steps_open(gap_s: float, closing_s: float) -> float:
    """For how many steps a gap stays open, when each step closes it by so much."""
    if gap_s < -ROUNDING_S:
        return 0
    return 1 + (gap_s + ROUNDING_S) // closing_s if closing_s > ROUNDING_S else math.inf
