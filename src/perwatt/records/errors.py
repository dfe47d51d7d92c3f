"""The errors that a user sees as a message and an exit status, never as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

# `pacing-file` means that the engine could not load perwatt's pacing module.
CrashCause = Literal["pacing-file", "other"]


class PerwattError(Exception):
    """There is no usable result."""

    exit_status = 1


class InputError(PerwattError):
    """The user's input is wrong or unsafe. The message says where, what, and the way out."""

    exit_status = 2


class Crashed(PerwattError):
    """The engine failed to start, hung or died. The message quotes its log."""

    def __init__(self, message: str, cause: CrashCause = "other") -> None:
        super().__init__(message)
        self.cause = cause


class OutOfTime(PerwattError):
    """The budget ended first. It says nothing about the settings."""


class Outage(PerwattError):
    """A server that we did not start went away, and is back. The run is to be repeated."""


class NodeLost(PerwattError):
    """A node of the cluster is gone. It says nothing about the settings."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them where none is near."""
    known = list(choices)
    if near := get_close_matches(str(word).lower(), known, n=1):
        return f'Did you mean "{near[0]}"?'
    return f"Choose from: {', '.join(known)}."
