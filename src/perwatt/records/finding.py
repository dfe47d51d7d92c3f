"""One diagnosis, with its evidence and what to do."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Literal["problem", "note"]
    evidence: str
    advice: str
    confidence: Literal["certain", "likely", "possible"] = "certain"
    suggestion: str = ""  # The last sentence of `advice`, if it proposes a study.
    suggested_knobs: list[str] = []  # What that study would vary. `gpu.*` means any knob of that family.
    resolved: bool = False  # Only a study's baseline showed this, and its recipe does not.

    def suggesting(self, sentence: str, *knobs: str) -> "Finding":
        """End the advice with a study to run. Without knobs, any study will do."""
        return replace(self, advice=f"{self.advice} {sentence}", suggestion=sentence, suggested_knobs=list(knobs))

    def with_advice(self, advice: str) -> "Finding":
        return replace(self, advice=advice, suggestion="", suggested_knobs=[])

    def after_study(self, tried: Collection[str]) -> "Finding":
        """Drop the suggestion if the study has tried all the knobs that it names."""
        done = all(any(fnmatchcase(knob, pattern) for knob in tried) for pattern in self.suggested_knobs)
        return self.with_advice(self.advice.removesuffix(self.suggestion).rstrip()) if done else self

    def as_resolved(self) -> "Finding":
        return replace(self.with_advice("The recipe's runs no longer show it."), resolved=True)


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
