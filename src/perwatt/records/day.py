"""A long trace, cut into levels of load."""

from msgspec import Struct

PEAK, IDLE = "peak", "idle"


class Level(Struct, frozen=True, kw_only=True):
    name: str
    rate_per_s: float
    share_of_time: float
    work: float  # as a share of the peak's
    starts_s: list[float] = []  # of the real stretches that stand for it, the best first; none without a long trace
    extreme: bool = False  # It is there for the limits: some demand is at its highest.
    scaled: bool = False  # The traffic is played faster or slower, to reach `rate_per_s`.


class Timeline(Struct, frozen=True, kw_only=True):
    """The trace in equal steps: each one's rate, and its level."""

    step_s: float
    rates_per_s: list[float]
    levels: list[str]


class Day(Struct, frozen=True, kw_only=True):
    levels: list[Level]  # the peak last
    usual: str  # the level that the search ranks settings at
    timeline: Timeline | None = None
