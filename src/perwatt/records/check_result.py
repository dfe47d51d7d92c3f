"""What `perwatt check` prints with --json."""

from typing import Any, Literal

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding

CheckVerdict = Literal["same", "better", "worse", "inconclusive"]


class CheckedFigure(Struct, frozen=True, kw_only=True):
    """`change` and its interval are shares of the stored figure, positive where the figure rose."""

    figure: str  # named as a goal is
    level: str | None = None  # where the study had levels of load
    stored: float
    now: float | None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: CheckVerdict


class CheckResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["check"] = "check"
    simulated: bool
    verdict: CheckVerdict
    tolerance: float
    rounds: int  # of fresh runs, each on a start of its own where perwatt starts the engine
    settings: dict[str, Any]  # those that were applied
    figures: list[CheckedFigure]
    findings: list[Finding] = []
    notes: list[str] = []
    profile_grade: str | None = None  # simulated rigs only
