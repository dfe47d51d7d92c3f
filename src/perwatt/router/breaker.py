"""A circuit breaker for one replica. It has no I/O, and the caller gives it the time.

A replica that fails at once always has the fewest requests in flight, so every policy would favour it. Its health check
may pass all the while. The breaker therefore judges it by its replies.
"""

from dataclasses import dataclass

FAILURES_TO_OPEN = 5  # in a row
FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 30.0  # between trial requests


@dataclass(slots=True)
class Breaker:
    """While it is open, the replica gets only an occasional trial request. One that succeeds closes it."""

    _failures: int = 0
    _opened_s: float | None = None
    _wait_s: float = 0.0
    _next_trial_s: float = 0.0

    @property
    def is_open(self) -> bool:
        return self._opened_s is not None

    def failed(self, now_s: float) -> None:
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN and not self.is_open:
            self._opened_s, self._wait_s, self._next_trial_s = now_s, FIRST_WAIT_S, now_s + FIRST_WAIT_S

    def succeeded(self, sent_s: float) -> None:
        """A request that was sent before the breaker opened does not show that the replica has recovered."""
        if self._opened_s is None or sent_s >= self._opened_s:
            self._failures, self._opened_s = 0, None

    def trial_is_due(self, now_s: float) -> bool:
        return self.is_open and now_s >= self._next_trial_s

    def begin_trial(self, now_s: float) -> None:
        """The next trial is scheduled now, so that one which hangs or is cancelled can't keep the replica out."""
        self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S)
        self._next_trial_s = now_s + self._wait_s
