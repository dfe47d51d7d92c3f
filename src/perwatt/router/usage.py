"""A reply's token counts, read as its bytes pass by."""

import re

TAIL_BYTES = 4096  # engines put the usage at the end, and only timings after it
BARE_EVENTS = 2  # of a stream, that hold no token: the role or the finish, and [DONE]
# In generated text the quotes are escaped, so no reply can pose as a count.
_COUNT = re.compile(rb'"(prompt|input|cache_read_input|cache_creation_input|completion|output)_tokens":\s*(\d{1,9})\b')


class Usage:
    def __init__(self) -> None:
        self._events, self._tail = 0, b""

    def feed(self, data: bytes) -> None:
        self._events += data.count(b"data:")
        self._tail = self._tail[-TAIL_BYTES:] + data[-TAIL_BYTES:]

    def tokens(self) -> tuple[int | None, int]:
        """Of the prompt, where the server said, and of the output, where an event counts as one if it did not."""
        found = {name: int(count) for name, count in _COUNT.findall(self._tail)}
        # In the Messages API, input_tokens leaves out the tokens that were read from the cache or written to it.
        prompt = found.get(b"prompt") or sum(count for name, count in found.items() if name.endswith(b"input"))
        by_events = max(self._events - BARE_EVENTS, min(self._events, 1))
        return prompt or None, found.get(b"completion", found.get(b"output", by_events))
