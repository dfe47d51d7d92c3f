"""What `perwatt tune` prints with --json and keeps as result.json."""

from typing import Any, Literal

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding
from perwatt.records.summary import Summary

Verdict = Literal["improved", "no-change", "inconclusive", "infeasible"]
Status = Literal["ok", "crashed", "over-limit", "bad-output", "cut-short"]


class Gain(Struct, frozen=True, kw_only=True):
    """A share of the baseline's figure, positive where better, with its 95% interval."""

    estimate: float
    low: float
    high: float


class Trial(Struct, frozen=True, kw_only=True):
    settings: dict[str, Any]
    status: Status
    reason: str | None
    summary: Summary | None
    runs: list[str] = []  # files, relative to the result folder
    node: str | None = None  # where several nodes searched side by side


class Interaction(Struct, frozen=True, kw_only=True):
    """The gains of changes alone and together. `None` is a gain that was not measured."""

    knobs: list[str]
    alone: dict[str, float | None]
    together: float | None
    text: str


class KnobVerdict(Struct, frozen=True, kw_only=True):
    knob: str
    kept: bool
    text: str
    classes: dict[str, dict[str, float | None]] = {}  # class, figure, change as a share of the figure without it


class TuneResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated: bool
    verdict: Verdict
    reason: str  # the verdict in a sentence or two
    goal: str
    gain: Gain | None
    findings: list[Finding] = []
    baseline: Trial
    best: Trial
    trials: list[Trial]
    interactions: list[Interaction] = []
    contract: dict[str, dict[str, Any]] = {}
    knobs: list[KnobVerdict] = []
    notes: list[str] = []
    profile_grade: str | None = None  # simulated rigs only
    spent_s: float
