"""Sequences that gain the same tokens per step. They share one counter, so a step takes constant time."""

import heapq

from perwatt.sim.sequence import BLOCK_TOKENS, ONE_TOKEN, Sequence, blocks_for


class DecodeGroup:
    def __init__(self, step_yield: int) -> None:
        self.step_yield = step_yield
        self.size = 0
        self.context = 0  # the tokens that they have in the cache
        self._steps = 0
        self._position = 0  # the tokens that a sequence would have gained, had it always been here
        self._entries = 0
        self._ends: list[tuple[int, int, Sequence]] = []
        # How many need a new block at each position within a block; twice over, so that a slice can wrap.
        self._at_edge = [0] * (2 * BLOCK_TOKENS)

    def join(self, sequence: Sequence) -> None:
        self._entries += 1
        sequence.group_entry, sequence.group_start = self._entries, self._position
        end = self._position + sequence.output_tokens - sequence.produced
        heapq.heappush(self._ends, (end, self._entries, sequence))
        self._count(sequence, 1)

    def leave(self, sequence: Sequence) -> int:
        """Update the sequence's own counters. Returns the accepted draft tokens that lay past its end."""
        gained = self.gained(sequence)
        sequence.computed += gained
        sequence.blocks, sequence.group_entry = blocks_for(sequence.computed), 0
        self._count(sequence, -1)
        surplus = max(0, sequence.produced + gained - sequence.output_tokens)
        sequence.produced += gained - surplus
        sequence.computed -= surplus
        return surplus

    def gained(self, sequence: Sequence) -> int:
        return self._position - sequence.group_start

    def blocks_needed(self, steps: int) -> int:
        whole, rest = divmod((self._steps + steps) * self.step_yield // ONE_TOKEN - self._position, BLOCK_TOKENS)
        start = self._position % BLOCK_TOKENS
        return whole * self.size + sum(self._at_edge[start : start + rest])

    def steps_to_first_end(self) -> int:
        ends = self._ends
        while ends[0][1] != ends[0][2].group_entry:
            heapq.heappop(ends)
        return -(-ends[0][0] * ONE_TOKEN // self.step_yield) - self._steps

    def advance(self, steps: int) -> int:
        """Returns the tokens that they gained."""
        self._steps += steps
        position = self._steps * self.step_yield // ONE_TOKEN
        gained, self._position = (position - self._position) * self.size, position
        self.context += gained
        return gained

    def ended(self) -> list[Sequence]:
        ended, ends = [], self._ends
        while ends and ends[0][0] <= self._position:
            _, entry, sequence = heapq.heappop(ends)
            if entry == sequence.group_entry:
                ended.append(sequence)
        return ended

    def _count(self, sequence: Sequence, change: int) -> None:
        self.size += change
        self.context += change * sequence.computed
        edge = (self._position - sequence.computed) % BLOCK_TOKENS
        self._at_edge[edge] += change
        self._at_edge[edge + BLOCK_TOKENS] += change
