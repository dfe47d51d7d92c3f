"""One diagnosis, with its evidence and what to do."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Literal["problem", "note"]
    evidence: str
    advice: str
    confidence: Literal["certain", "likely", "possible"] = "certain"


class RuledOut(Struct, frozen=True, kw_only=True):
    """A cause that the evidence speaks against."""

    code: str
    evidence: str


class Undecided(Struct, frozen=True, kw_only=True):
    """A cause that the evidence can't decide, and the one command that would."""

    code: str
    missing: str
    command: str


Outcome = Finding | RuledOut | Undecided
