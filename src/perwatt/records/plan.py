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


class Lever(Struct, frozen=True):
    """One change to the engine or the GPUs, in steps from the mildest to the strongest. Each is tried with a pace."""

    steps: list[dict[str, Any]]
    first: int = 0  # the index of the step to try first
    speeds_up: bool = False  # The levers that make the engine faster get their first trial together.

    @property
    def knobs(self) -> set[str]:
        return {knob for step in self.steps for knob in step}


class Plan(Struct, frozen=True, kw_only=True):
    knobs: list[Proposal]  # the most promising first
    companions: list[dict[str, Any]] = []  # settings to try as one move, since each part may be useless or bad alone
    left_out: list[LeftOut] = []
    levers: list[Lever] = []
    paces: dict[str, str] = {}  # the pace knobs that the search fits, the shared one first, each with its first value
    with_pace: dict[str, Any] = {}  # settings that come and go with the shared pace
