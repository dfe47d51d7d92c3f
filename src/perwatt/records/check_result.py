"""What `perwatt check` prints with --json."""

from typing import Any, Literal

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding

# The stored study fixes the load, so a check takes only the flags that say where to send it.
TARGET_FLAGS = (
    *("url", "from_", "simulate", "nodes", "model", "kind", "tokenizer", "start_timeout"),
    *("trace", "prompts", "gpus", "dcgm", "allow_live", "gpu_control"),
)

CheckVerdict = Literal["same", "better", "worse", "inconclusive"]
# `no-worse` is for a figure that looks better by more than the tolerance, but within its noise.
FigureVerdict = Literal["same", "better", "no-worse", "worse", "inconclusive"]


class CheckedFigure(Struct, frozen=True, kw_only=True):
    """`change` and its interval are shares of the stored figure, positive where the figure rose."""

    figure: str  # named as a goal is
    level: str | None = None  # where the study had levels of load
    stored: float
    now: float | None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: FigureVerdict
    missed_slo_s: float | None = None  # the SLO that the stored figure met, and this one does not


class CheckResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["check"] = "check"
    simulated: bool
    verdict: CheckVerdict
    tolerance: float
    rounds: int  # of fresh runs, each on a start of its own where perwatt starts the engine
    settings: dict[str, Any]  # those that were applied
    figures: list[CheckedFigure]
    reason: str = ""  # for the verdict, where it does not follow from the figures
    findings: list[Finding] = []
    notes: list[str] = []
    profile_grade: str | None = None  # simulated rigs only
