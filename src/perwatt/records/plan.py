"""What the catalogue proposes for one study."""

from typing import Any

from msgspec import Struct


class Proposal(Struct, frozen=True):
    knob: str
    values: list[Any]  # the most promising first; the default is not among them
    premise: str = ""  # when and why it helps


class LeftOut(Struct, frozen=True):
    tip: str
    why: str


class Plan(Struct, frozen=True, kw_only=True):
    knobs: list[Proposal]  # the most promising first
    companions: list[dict[str, Any]] = []  # settings to try as one move, since each part may be useless or bad alone
    left_out: list[LeftOut] = []
