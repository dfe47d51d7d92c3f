"""The pacing rule under speculation, where steps come at uneven times: the unluckiest stream decides each one."""

import math

import numpy as np

from perwatt.pace.rule import Stream, rest_s
from perwatt.pace.stretch import deadlines, step_starts
from perwatt.sim.draft_group import DraftGroup, StepSeries
from perwatt.sim.pacing import Cadence, Pacing
from perwatt.sim.scheduler import Scheduler
from perwatt.sim.sequence import Sequence

STEPS_AHEAD = 32  # An arrival usually ends a stretch sooner, and the rest of its plan is wasted.


class DraftPacing(Pacing):
    """Each stream's deadlines follow from the steps that it drew, so only the earliest for each step is kept."""

    def __init__(self, scheduler: Scheduler, group: DraftGroup) -> None:
        super().__init__(scheduler)
        self._group = group
        self._stepped_s = 0.0
        self._entries = self._dropouts = 0  # the group's counts, when its sequences were last looked through
        self._forget()

    def rest_s(self, now_s: float, step_s: float) -> float:
        if self._dropouts != self._group.dropouts:
            self._forget()
        if self._entries != self._group.entries:
            for sequence in self._scheduler.running:
                if sequence.group_entry > self._entries:
                    self._add(sequence)
            self._entries = self._group.entries
        step = self._group.steps
        return rest_s(now_s, [self._on_pace_s.at(step), self._stepped_s + self._longest_gap_s.at(step)], step_s)

    def cadence(self, now_s: float, step_s: float, most: int) -> Cadence:
        step, steps = self._group.steps, min(most, STEPS_AHEAD)
        on_pace_s, gaps_s = (
            series.ahead(step, steps)[1:].tolist() for series in (self._on_pace_s, self._longest_gap_s)
        )
        starts_s = step_starts(now_s, on_pace_s, gaps_s, step_s)
        every_s = (starts_s[-1] - now_s) / (steps - 1) if steps > 1 else step_s
        return Cadence(every_s, steps, [*((start_s - now_s) / every_s for start_s in starts_s), steps])

    def start_over(self, stepped_s: float) -> None:
        self._stepped_s = stepped_s
        self._forget()

    def _track(self, started: list[Sequence], steps: int, now_s: float) -> None:
        self._stepped_s = now_s
        for sequence in started:
            sequence.stream = Stream(sequence.period_s, now_s)

    def _forget(self) -> None:
        self._on_pace_s, self._longest_gap_s = StepSeries(math.inf), StepSeries(math.inf)
        self._entries, self._dropouts = 0, self._group.dropouts

    def _add(self, sequence: Sequence) -> None:
        step, done = self._group.steps, self._group.steps - sequence.group_start
        path = sequence.path[done:-1]
        on_pace_s, gaps_s = deadlines(self._stream_now(sequence), path - path[0] if done else path)
        for series, own in ((self._on_pace_s, on_pace_s), (self._longest_gap_s, gaps_s)):
            earliest = series.ahead(step, len(own))
            np.minimum(earliest, own, out=earliest)

    def _stream_now(self, sequence: Sequence) -> Stream:
        """Its stream is brought up to date only when it is needed."""
        stream = sequence.stream = sequence.stream or Stream(sequence.period_s, self._stepped_s)
        done = self._group.steps - sequence.group_start
        stream.advance(self._scheduler.produced(sequence), self._stepped_s, sequence.decode_steps + done - stream.steps)
        if done:
            stream.last_chunk = sequence.path.item(done) - sequence.path.item(done - 1)
        return stream
