"""The KV cache as vLLM keeps it: counted blocks, shared by prefix, and reused in the order in which they were freed."""

from collections import OrderedDict
from collections.abc import Hashable

from perwatt.sim.cache_size import CacheSize
from perwatt.sim.sequence import BLOCK_TOKENS, Sequence, blocks_for


class BlockPool:
    def __init__(self, size: CacheSize, *, caching: bool) -> None:
        self.total = self.free = total = size.blocks
        self._side_blocks = size.side_blocks if size.window or size.state_blocks else None
        self.queries = self.hits = 0  # tokens
        self._caching = caching
        self._users: dict[Hashable, int] = {}
        # Free blocks keep their text until they are reused: first the blank ones, then the queue from its front.
        self._blank = total
        self._queue: OrderedDict[Hashable, int] = OrderedDict()

    def take(self, blocks: int) -> None:
        self.free -= blocks
        self._blank -= blocks
        while self._blank < 0:
            key = next(iter(self._queue))
            reused = min(self._queue[key], -self._blank)
            self._blank += reused
            self._queue[key] -= reused  # a text loses its end first
            if not self._queue[key]:
                del self._queue[key]

    def admit(self, sequence: Sequence, spare: int, most_tokens: float) -> bool:
        """Allocate blocks for the whole prompt, if `spare` stay free and at most `most_tokens` need computing."""
        length = sequence.prompt_tokens + sequence.produced
        whole, part_key, found, in_use = 0, None, 0, 0
        if self._caching and (sequence.segments or sequence.produced):
            whole, part_key, found, in_use = self._look_up(sequence, length)
        computed = min(found, (length - 1) // BLOCK_TOKENS) * BLOCK_TOKENS  # the last token is always computed
        needed = blocks_for(length)
        side = self._side_blocks(sequence.prompt_tokens, sequence.output_tokens) if self._side_blocks else 0
        if needed + side - in_use > self.free - spare or length - computed > most_tokens:
            return False
        sequence.shared, sequence.published = sequence.segments[:whole], whole
        for key, _, _ in sequence.shared:
            self._users[key] = self._users.get(key, 0) + 1
            self._blank += self._queue.pop(key, 0)
        self._blank += self._queue.pop(part_key, 0)
        self.take(needed + side - in_use)
        sequence.blocks, sequence.side_blocks, sequence.computed = needed, side, computed
        if self._caching and not sequence.produced:
            sequence.cached_tokens = computed
            self.queries += length
            self.hits += computed
            if computed < sequence.template_tokens < length:
                sequence.computed = sequence.template_tokens
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Add the sequence's segments that lie within these first tokens to the prefix cache."""
        segments = sequence.segments
        while self._caching and sequence.published < len(segments):
            key, _, end = segment = segments[sequence.published]
            if end * BLOCK_TOKENS > tokens:
                return
            sequence.published += 1
            if key not in self._users:
                self._users[key] = 1
                self._blank += self._queue.pop(key, 0)
                sequence.shared += (segment,)

    def release(self, sequence: Sequence, *, returning: bool) -> None:
        """Free its blocks, last first. One that is `returning` may find its own text still there."""
        own = sequence.blocks + sequence.side_blocks
        if sequence.segments:
            # A reply's last token is never computed. Counting it in keeps the reply's segment whole.
            self.publish(sequence, sequence.computed if returning else sequence.computed + 1)
            own -= sum(end - start for _, start, end in sequence.shared)
        self.free += own
        kept = sequence.computed // BLOCK_TOKENS - _own_start(sequence) if returning and self._caching else 0
        if own > (kept := max(kept, 0)):
            if self._queue:
                self._queue[object()] = own - kept
            else:
                self._blank += own - kept
        if kept:
            self._blank += self._queue.pop(sequence, 0)
            self._queue[sequence] = kept
        for key, start, end in reversed(sequence.shared):
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._queue[key] = end - start
                self.free += end - start
        sequence.blocks, sequence.shared, sequence.published = 0, (), 0

    def _look_up(self, sequence: Sequence, length: int) -> tuple[int, Hashable, int, int]:
        """Return the fully cached segments, the key of a partly cached one, the blocks found, and those in use."""
        in_use = 0
        for whole, (key, start, end) in enumerate(sequence.segments):
            if end * BLOCK_TOKENS > length:
                return whole, None, start, in_use
            if key in self._users:
                in_use += end - start
            elif (left := self._queue.get(key, 0)) < end - start:
                return whole, key, start + left, in_use
        return len(sequence.segments), sequence, _own_start(sequence) + self._queue.get(sequence, 0), in_use


def _own_start(sequence: Sequence) -> int:
    return sequence.segments[-1][2] if sequence.segments else 0
