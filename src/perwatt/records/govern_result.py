"""What `perwatt govern` measured. What was not measured is `None`."""

from typing import Literal

from msgspec import Struct

from perwatt.records.bench_result import FORMAT

GovernVerdict = Literal["improved", "no-change", "inconclusive", "stopped"]


class Estimate(Struct, frozen=True):
    """With a 95% interval that holds however often it is looked at."""

    estimate: float
    low: float
    high: float


class Arm(Struct, frozen=True, kw_only=True):
    """The governed blocks or the holdout blocks, without their washouts."""

    blocks: int
    requests: int
    mean_power_w: float | None
    ttft_p95_s: float | None
    tpot_p95_s: float | None
    e2e_p95_s: float | None


class Period(Struct, frozen=True, kw_only=True):
    """One block or, in a long run, the mean of several."""

    start_s: float  # in the time that the governor has run
    rate_per_s: float
    governed_w: float | None
    holdout_w: float | None


class GovernResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: str = "govern"
    simulated: bool
    verdict: GovernVerdict
    reason: str
    duration_s: float
    kwh: float | None  # of the whole run
    gain: Estimate | None  # the share of the energy that governing saves
    governed: Arm
    holdout: Arm
    pairs: int  # that the gain rests on
    saved_kwh: Estimate | None  # in the governed blocks so far
    saved_cost: Estimate | None
    saved_kwh_per_year: Estimate | None  # if this traffic went on, and all of it were governed
    price_per_kwh: float | None
    slo_s: dict[str, float]
    flat: list[str]  # the latencies that may be at most `tolerance` above the server's own
    tolerance: float
    block_s: float
    timeline: list[Period]
    notes: list[str]
