"""The sequences that decode, under speculation. Each step gives each of them a different number of tokens.

A sequence draws all its steps when it joins, and adds them to the group's totals for the steps ahead. So a step still
takes constant time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from perwatt.sim.acceptance import draw_path
from perwatt.sim.decode_group import DecodeGroup
from perwatt.sim.sequence import BLOCK_TOKENS, Sequence

SPARE_STEPS = 4096


class StepSeries:
    """A number for each step from the current one on. Steps that nothing was written to hold `blank`."""

    def __init__(self, blank: float) -> None:
        self._blank, self._first = blank, 0
        self._values = np.full(SPARE_STEPS, blank)

    def ahead(self, step: int, count: int) -> NDArray[Any]:
        """A view of so many steps from the current one. Earlier steps may be forgotten."""
        start = step - self._first
        if start + count > len(self._values):
            spare = np.full(count + SPARE_STEPS, self._blank)
            self._values, self._first, start = np.concatenate([self._values[start:], spare]), step, 0
        return self._values[start : start + count]

    def at(self, step: int) -> Any:
        index = step - self._first
        return self._values.item(index) if index < len(self._values) else self._blank


class DraftGroup(DecodeGroup):
    def __init__(self, drafts: int, draws: np.random.Generator) -> None:
        super().__init__()
        self.drafts = drafts  # for the sequences that join from now on
        self.dropouts = 0  # how many have left before their end
        self._draws = draws
        self._contexts, self._blocks = StepSeries(0), StepSeries(0)

    def gained(self, sequence: Sequence) -> int:
        return sequence.path.item(self.steps - sequence.group_start)

    def context_after(self, steps: float) -> float:
        context: int = self._contexts.at(self.steps + int(steps))
        return context

    def blocks_needed(self, steps: int) -> int:
        needed: int = self._blocks.at(self.steps + steps) - self._blocks.at(self.steps)
        return needed

    def advance(self, steps: int) -> int:
        self.steps += steps
        gained: int = self._contexts.at(self.steps) - self._contexts.at(self.steps - steps)
        return gained

    def leave(self, sequence: Sequence) -> None:
        super().leave(sequence)
        sequence.decode_steps += self.steps - sequence.group_start
        self.dropouts += sequence.produced < sequence.output_tokens

    def _steps_for(self, sequence: Sequence) -> int:
        sequence.path = draw_path(self._draws, sequence.acceptance, self.drafts, super()._steps_for(sequence))
        return len(sequence.path) - 1

    def _count(self, sequence: Sequence, change: int) -> None:
        self.size += change
        held = sequence.path[self.steps - sequence.group_start :] + sequence.computed
        contexts, blocks = self._contexts.ahead(self.steps, len(held)), self._blocks.ahead(self.steps, len(held))
        if change > 0:
            contexts += held
            blocks -= held // -BLOCK_TOKENS  # rounds up
        else:
            contexts -= held
            blocks += held // -BLOCK_TOKENS
