"""What the search and the proof conclude, as values. `report/` puts them into words.

`gained` is always a difference in score: see `analysis/score.py`.
"""

from typing import Literal

from msgspec import Struct, field

from perwatt.records.settings import Settings
from perwatt.records.tune_result import Gain, Trial


class Breach(Struct, frozen=True, tag=True):
    """A metric that is past its SLO, or past the tolerance where it has none."""

    metric: str = field(name="figure")
    seen: float
    gained: float | None  # over the baseline
    slo_s: float | None
    tolerance: float


class Loss(Struct, frozen=True, tag=True):
    class_name: str
    lost: int
    sent: int
    usual_share: float


class Starved(Struct, frozen=True, tag=True):
    class_name: str
    share: float | None  # of the baseline's tokens; None where no request finished


class Cut(Struct, frozen=True, tag=True):
    """Why a run was ended early: what it had reached, beside what the baseline did."""

    metric: str = field(name="figure")  # `duration`, `failures`, `throughput` or a latency
    seen: float
    usual: float


class Gained(Struct, frozen=True, tag=True):
    goal: str
    gain: Gain


class Missed(Struct, frozen=True, tag=True):
    """A proof that failed, though no limit broke."""

    how: Literal["crashed", "unmeasured", "too-small", "behind", "unpaced"]
    goal: str
    min_gain: float


class Rescued(Struct, frozen=True, tag=True):
    baseline: Breach
    gained: Gained | None = None  # what the recipe does to the goal. Earlier releases did not store it.


class Erratic(Struct, frozen=True, tag=True):
    """A latency kept its limit, but varies too much between runs for that to be trusted."""

    metric: str


class TooShort(Struct, frozen=True, tag=True):
    """The runs of these settings did not reach a steady state."""

    settings: Settings
    needs_duration_s: float


# Text is an engine's own words, or a sentence that an earlier release wrote into a journal.
Reason = str | Breach | Loss | Starved | Cut | Gained | Missed | Rescued | Erratic | TooShort


class Proved(Struct, frozen=True):
    reason: Reason
    pairs: int


class Unproved(Struct, frozen=True):
    recipe: Settings
    gained: float  # in the search
    pairs: int  # that have been judged
    reason: Reason | None  # of that judgement
    pairs_needed: int
    budget_s: float | None  # that should settle it; None where more pairs would not


class Untried(Struct, frozen=True):
    settings: list[Settings]
    budget_s: float


class NoGain(Struct, frozen=True):
    tried: int
    min_gain: float
    bad_output: list[Settings] = []  # of those tried


class Infeasible(Struct, frozen=True):
    tried: int
    baseline: Breach | None
    bad_output: list[Settings] = []


Conclusion = Proved | Unproved | Untried | NoGain | Infeasible | TooShort


class Contrast(Struct, frozen=True):
    """The two trials that differ most nearly in one knob alone."""

    knob: str
    trial: Trial
    other: Trial | None = None  # None where no trial can be compared
    also_changed: list[str] = []
    confirmed: bool = False  # They are the proof's two sides.
    idle_cap: bool = False


class Blocked(Struct, frozen=True):
    """A setting that would have won but for these limits, the furthest past first."""

    trial: Trial
    gained: float  # over the recipe
    breaches: list[Breach]
    rescues: bool  # It meets every SLO, which no recipe does.
    needs: dict[str, float]  # by CLASS.METRIC, the latencies that SLOs would have to allow; empty if none would do


class Headroom(Struct, frozen=True, kw_only=True):
    """In requests a second, with the peak's mix."""

    peak_per_s: float
    wanted_per_s: float
    held_per_s: float | None  # the highest at which the recipe held; None where it was not checked
    baseline_per_s: float | None  # None unless the edge was found on both sides
    too_little: bool
