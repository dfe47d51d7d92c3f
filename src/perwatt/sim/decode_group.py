"""The sequences that decode, when each gains a token a step. They share one counter, so a step takes constant time."""

import heapq

from perwatt.sim.sequence import BLOCK_TOKENS, Sequence, blocks_for


class DecodeGroup:
    def __init__(self) -> None:
        self.size = 0
        self.steps = 0
        self.entries = 0  # how many sequences have ever joined
        self._ends: list[tuple[int, int, Sequence]] = []
        self._context = 0
        # How many need a new block at each position within a block; twice over, so that a slice can wrap.
        self._at_edge = [0] * (2 * BLOCK_TOKENS)

    def join(self, sequence: Sequence) -> None:
        self.entries += 1
        sequence.group_entry, sequence.group_start = self.entries, self.steps
        heapq.heappush(self._ends, (self.steps + self._steps_for(sequence), self.entries, sequence))
        self._count(sequence, 1)

    def leave(self, sequence: Sequence) -> None:
        """Update the sequence's own counters."""
        self._count(sequence, -1)
        gained = self.gained(sequence)
        sequence.computed += gained
        sequence.produced += gained
        sequence.blocks, sequence.group_entry = blocks_for(sequence.computed), 0

    def gained(self, sequence: Sequence) -> int:
        """The tokens that it has made since it joined."""
        return self.steps - sequence.group_start

    def context_after(self, steps: float) -> float:
        """The tokens that they will have in the cache. `steps` must not reach past the first one's end."""
        return self._context + self.size * steps

    def blocks_needed(self, steps: int) -> int:
        whole, rest = divmod(steps, BLOCK_TOKENS)
        start = self.steps % BLOCK_TOKENS
        return whole * self.size + sum(self._at_edge[start : start + rest])

    def steps_to_first_end(self) -> int:
        ends = self._ends
        while ends[0][1] != ends[0][2].group_entry:
            heapq.heappop(ends)
        return ends[0][0] - self.steps

    def advance(self, steps: int) -> int:
        """Returns the tokens that they gained."""
        self.steps += steps
        self._context += steps * self.size
        return steps * self.size

    def ended(self) -> list[Sequence]:
        ended, ends = [], self._ends
        while ends and ends[0][0] <= self.steps:
            _, entry, sequence = heapq.heappop(ends)
            if entry == sequence.group_entry:
                ended.append(sequence)
        return ended

    def _steps_for(self, sequence: Sequence) -> int:
        """How many steps a sequence that joins will take to its end."""
        return sequence.output_tokens - sequence.produced

    def _count(self, sequence: Sequence, change: int) -> None:
        self.size += change
        self._context += change * (sequence.computed + self.steps - sequence.group_start)
        edge = (sequence.group_start - sequence.computed) % BLOCK_TOKENS
        self._at_edge[edge] += change
        self._at_edge[edge + BLOCK_TOKENS] += change
