"""A request inside an engine."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perwatt.pace.rule import Stream

BLOCK_TOKENS = 16  # vLLM's default
_NO_PATH = np.zeros(1, np.int64)

# A stretch of text that others may share: its key, and the blocks at which it starts and ends.
Segment = tuple[Hashable, int, int]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(eq=False, slots=True)
class Sequence:
    number: int  # in order of arrival
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    template_tokens: int = 0  # that open every prompt, so that a prefix cache always has them
    period_s: float = 0.0  # its pace; 0 is full speed
    class_name: str = ""
    acceptance: float = 0.0  # its own chance that a draft token is kept
    segments: tuple[Segment, ...] = ()
    stream: Stream | None = None  # its schedule, in an engine that paces
    owner: Any = None
    # While it decodes, its group keeps the count: ask the scheduler for `produced`.
    produced: int = 0
    computed: int = 0  # the tokens whose keys and values are in the cache
    cached_tokens: int = 0
    blocks: int = 0  # that it holds, shared ones included
    side_blocks: int = 0  # that it holds besides, for sliding windows and recurrent state
    shared: tuple[Segment, ...] = ()
    published: int = 0  # how many of its segments the cache has been told of
    group_entry: int = 0  # 0 unless it decodes
    group_start: int = 0
    # Under speculation: the tokens gained after each step in its group, and the steps of its earlier stays there.
    path: NDArray[np.int64] = field(default_factory=lambda: _NO_PATH)
    decode_steps: int = 0


def segments_of(named: tuple[tuple[str, int], ...], page_tokens: int = BLOCK_TOKENS) -> tuple[Segment, ...]:
    """Only whole pages are cached, and a key stands for all the text before it too."""
    segments, key, end, blocks = [], 0, 0, page_tokens // BLOCK_TOKENS
    for piece in named:
        key, start, end = hash((key, piece)), end, end + piece[1]
        if end // page_tokens > start // page_tokens:
            segments.append((key, start // page_tokens * blocks, end // page_tokens * blocks))
    return tuple(segments)
