"""A server that we did not start can go away in a study. A run that met that says nothing about its settings."""

import time
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from perwatt.records.errors import Outage, PerwattError
from perwatt.records.failure import Failure
from perwatt.records.run import Run
from perwatt.records.units import format_seconds
from perwatt.rigs.protocol import Say

PATIENCE_S = 180.0  # about as long as a server takes to restart
ASK_EVERY_S = 1.0
MOST_REPEATS = 2  # of one run: a server that goes away each time may be brought down by it
IN_A_ROW = 3  # Fewer failures with nothing served between them are a flaky request, not an outage.
_GATEWAY_STATUSES = (502, 503, 504)


class Outages:
    def __init__(self, ask: Callable[[], Failure | None], say: Say) -> None:
        """`ask` sends the server one request, and returns why it failed."""
        self._ask, self._say, self._repeats = ask, say, 0

    def check(self, run: Run, *, troubled: bool, deadline_s: float) -> None:
        """`troubled` says that requests failed or fell silent, so the server may still be away."""
        if cause := outage_in(run) or (troubled and self._ask()):
            self._repeat(cause, deadline_s)
        self._repeats = 0

    def check_now(self, deadline_s: float) -> None:
        if cause := self._ask():
            self._repeat(cause, deadline_s)

    def _repeat(self, cause: Failure, deadline_s: float) -> NoReturn:
        """Raises Outage once the server is back."""
        resume = "No setting is blamed for it. Repeat the command with the same --out to go on."
        self._repeats += 1
        if self._repeats > MOST_REPEATS:
            raise PerwattError(
                f"The server went away in {self._repeats} runs in a row ({cause}). See in its log whether this load "
                f"brings it down. {resume}"
            )
        self._say(f"The server could not be reached ({cause}). That run is dropped, and repeated once it is back.")
        began_s = time.monotonic()
        while self._ask():
            if time.monotonic() > min(began_s + PATIENCE_S, deadline_s):
                waited = format_seconds(time.monotonic() - began_s)
                raise PerwattError(f"The server went away ({cause}), and was not back after {waited}. {resume}")
            time.sleep(ASK_EVERY_S)
        raise Outage(cause.text)


def outage_in(run: Run) -> Failure | None:
    """A failure from a time in which the server served no one. A server that only sheds load still serves others."""
    failed = sorted(((r.ended_s, r.failure) for r in run.requests if r.failure), key=lambda each: each[0])
    served = [(r.sent_s, r.last_token_s) for r in run.requests if not r.error and r.last_token_s is not None]
    starts, ends = (np.sort([span[side] for span in served]) for side in (0, 1))
    streak, last_begun = 0, -1
    for ended_s, failure in failed:
        begun = int(np.searchsorted(starts, ended_s))
        refused = failure.kind == "connect"
        not_serving = failure.kind in ("closed", "stalled") or failure.status in _GATEWAY_STATUSES
        if begun == np.searchsorted(ends, ended_s) and (refused or not_serving):
            streak, last_begun = streak + 1 if begun == last_begun else 1, begun
            if refused or streak >= IN_A_ROW:
                return failure
    return None
