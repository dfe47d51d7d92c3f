"""Prompts as chains of hashes, and bounded memories of them. No text is kept."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V")

BLOCK_BYTES = 256
BLOCK_GROWTH = 16  # further into a long message, a block is this fraction of what lies before it
MAX_MESSAGES = 2048  # later ones count as one
MAX_HASHED_BYTES = 4 << 20  # about a million tokens, and 3 ms of the loop's time


class Prefix(NamedTuple):
    """Each key stands for the whole prompt up to its end, which is in tokens."""

    keys: list[int]
    ends: list[int]


NO_PREFIX = Prefix([], [])


def prefix_of_json(prompt: bytes, tokens: int, start: int) -> Prefix:
    """A client writes the earlier messages of a conversation with the same bytes each turn, so none is decoded.

    A block also ends with each message, so that a short turn after a long system prompt has a key of its own.
    """
    keys, ends, key, before = [], [], start, 0
    tokens_per_byte = tokens / max(len(prompt), 1)
    # Inside a string, quotes are escaped. The last message ends in `}]`, and next turn in `},{`.
    for piece in prompt[:MAX_HASHED_BYTES].split(b'"role"', MAX_MESSAGES):
        message, at = piece.rstrip(b"[]{}, \t\r\n"), 0
        while at < len(message):
            block = message[at : at + max(BLOCK_BYTES, at // BLOCK_GROWTH)]
            key, at = hash((key, block)), at + len(block)
            keys.append(key)
            ends.append(int((before + at) * tokens_per_byte))
        before += len(piece)
    return Prefix(keys, ends)


def prefix_of_blocks(blocks: Iterable[tuple[str, int]]) -> Prefix:
    """Of a simulated prompt, whose pieces have names."""
    keys, sizes, key = [], [], 0
    for name, tokens in blocks:
        keys.append(key := hash((key, name)))
        sizes.append(tokens)
    return Prefix(keys, list(accumulate(sizes)))


class Recent(Generic[V]):
    """It keeps the last `size` keys or more, and about twice as many at most. Forgetting costs no time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._young: dict[int, V] = {}
        self._old: dict[int, V] = {}

    def get(self, key: int) -> V | None:
        return self._young[key] if key in self._young else self._old.get(key)

    def update(self, items: dict[int, V]) -> None:
        if len(self._young) >= self.size:
            self._young, self._old = {}, self._young
        self._young.update(items)

    def depth(self, keys: list[int]) -> int:
        """How many of a chain's keys it has. Chains are added whole, so those are its first."""
        return bisect_left(keys, True, key=lambda key: key not in self._young and key not in self._old)
