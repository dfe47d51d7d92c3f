"""A value that is never written or shown."""

from msgspec import Struct


class Secret(Struct, frozen=True):
    variable: str  # the name that stands for it in a script
    value: str
    place: str | None = None  # the flag or variable whose value holds it in a command
    # False for an ordinary setting that is secret only because of the file it came from, such as `HF_HOME=/data`.
    # It is hidden at its place, and the same text may stand elsewhere.
    anywhere: bool = True

    def __repr__(self) -> str:
        return f"Secret({self.variable})"
