"""One diagnosis, with its evidence and what to do."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Literal["problem", "note"]
    evidence: str
    advice: str
    confidence: Literal["certain", "likely", "possible"] = "certain"
