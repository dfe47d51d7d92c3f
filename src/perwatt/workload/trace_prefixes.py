"""Which prompts of a trace begin with the same text: from its `hash_ids`, or from its counts of cached tokens."""

import itertools
import math
import re
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perwatt.inputs.columns import BadCell

DEFAULT_BLOCK_TOKENS = 512  # Mooncake's
ENGINE_BLOCK_TOKENS = 16  # vLLM's prefix cache holds whole blocks of this size.
RECENT_REQUESTS = 2000  # A cache hit is attributed to one of so many requests before it.

Tokens = NDArray[np.int32]
Blocks = list[tuple[str, int]]


class HashIds:
    """The ids of all rows, in the file's order. As one text they take a tenth of the memory of tuples."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])
        self._unsized_rows, self._unsized_counts = array("i"), array("i")  # of the rows that give no block size
        self.block_tokens = DEFAULT_BLOCK_TOKENS

    def __bool__(self) -> bool:
        return bool(self._text)

    def add(self, ids: Sequence[Any], sizes: Sequence[Any], sessions: Sequence[Any], rows_before: int) -> None:
        self._ends.extend(itertools.repeat(len(self._text), rows_before + 1 - len(self._ends)))
        for row, (cell, size, session) in enumerate(zip(ids, sizes, sessions, strict=True), rows_before):
            if cell and (names := _ids_in(cell, row)):
                if session not in ("", None):
                    label = "_".join(str(session).split())
                    names = [f"{label}/{name}" for name in names]
                if not size:
                    self._unsized_rows.append(row)
                    self._unsized_counts.append(len(names))
                self._text += f"{_block_tokens(size, row) if size else 0} {' '.join(names)}".encode()
            self._ends.append(len(self._text))

    def infer_block_size(self, prompt_tokens: Tokens) -> None:
        """A prompt has an id for each block, and perhaps one for the remainder. That bounds the size of a block."""
        tokens, counts = prompt_tokens[self._unsized_rows], np.array(self._unsized_counts)
        tokens, counts = tokens[(counts > 1) & (tokens > 0)], counts[(counts > 1) & (tokens > 0)]
        if not len(counts):
            return
        # The percentiles keep a few odd rows from deciding.
        least = math.floor(np.percentile(tokens / (counts + 1), 95, method="higher")) + 1
        most = max(1, math.ceil(np.percentile(tokens / (counts - 1), 5, method="lower")) - 1)
        # Ids may cover only the start of each prompt, so a larger size needs the evidence of varied prompts.
        if most >= DEFAULT_BLOCK_TOKENS and (least <= DEFAULT_BLOCK_TOKENS or least > most or len(set(counts)) < 3):
            return
        roundest = (most >> bits << bits for bits in reversed(range(most.bit_length())))
        self.block_tokens = next((size for size in roundest if size >= least), 1 << most.bit_length() - 1)

    def blocks(self, row: int, prompt_tokens: int) -> Blocks:
        if row + 1 >= len(self._ends) or self._ends[row] == self._ends[row + 1]:
            return []
        given, *ids = self._text[self._ends[row] : self._ends[row + 1]].decode().split()
        size = int(given) or self.block_tokens
        starts = range(0, prompt_tokens, size)
        return [(name, min(size, prompt_tokens - start)) for name, start in zip(ids, starts, strict=False)]


def _ids_in(cell: Any, row: int) -> list[str]:
    if isinstance(cell, str):
        return re.sub(r"[\[\],;|'\"]", " ", cell).split()
    if not isinstance(cell, list) or not set(map(type, cell)) <= {int, float, str}:
        raise BadCell(row, "must be a list of ids, one for each block of the prompt")
    return [str(int(name) if type(name) is float else name).replace(" ", "_") for name in cell]


def _block_tokens(size: Any, row: int) -> int:
    text = str(size).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise BadCell(row, f'has a block size of "{text[:60]}", which is not a whole number above 0')
    return int(text)


class CacheHits:
    """Shared prefixes that reproduce the cache hits of a log. Rows are in order of time.

    A log says how many tokens were cached, but not which request had left them there. Each hit is attributed to the
    recent prompt that covers it most closely, which in a conversation is the previous turn.
    """

    def __init__(self, prompt_tokens: Tokens, cached_tokens: Tokens) -> None:
        self.logged_tokens = int(cached_tokens.sum())
        self._shared = array("i")  # A row's own text begins after so many tokens.
        self._parents = array("i")  # the row whose own text holds the last of those shared tokens
        cuts: defaultdict[int, set[int]] = defaultdict(set)
        recent: list[tuple[int, int]] = []  # (tokens, -row), in order
        for row, (tokens, cached) in enumerate(zip(map(int, prompt_tokens), map(int, cached_tokens), strict=True)):
            shared = parent = 0
            if cached and recent:
                parent_tokens, minus_row = recent[min(bisect_left(recent, (cached, -row)), len(recent) - 1)]
                shared, parent = min(cached, parent_tokens) // ENGINE_BLOCK_TOKENS * ENGINE_BLOCK_TOKENS, -minus_row
            if shared:
                while self._shared[parent] >= shared:
                    parent = self._parents[parent]
                cuts[parent].add(shared)
            self._shared.append(shared)
            self._parents.append(parent)
            insort(recent, (tokens, -row))
            if (oldest := row - RECENT_REQUESTS) >= 0:
                del recent[bisect_left(recent, (int(prompt_tokens[oldest]), -oldest))]
        self._cuts = {row: sorted(ends) for row, ends in cuts.items()}  # where later prompts branch off from a row's
        self.replayed_tokens = sum(self._shared)

    def blocks(self, row: int, prompt_tokens: int) -> Blocks:
        blocks: Blocks = []
        end = prompt_tokens
        while end:
            cuts = self._cuts.get(row, [])
            edges = [self._shared[row], *cuts[: bisect_right(cuts, end)]]
            blocks += reversed([(f"{row}:{start}", stop - start) for start, stop in itertools.pairwise(edges)])
            row, end = self._parents[row], self._shared[row]
        return blocks[::-1]
