"""What `perwatt tune` prints with --json and keeps as result.json."""

from typing import Any, Literal

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.day import Timeline
from perwatt.records.fidelity import Fidelity
from perwatt.records.finding import Finding
from perwatt.records.note import Note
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
    fidelity: Fidelity | None = None  # where the settings change the arithmetic, and that was measured


class Part(Struct, frozen=True, kw_only=True):
    name: str
    gain: float | None
    p95_changes: dict[str, float | None]  # of ttft, tpot and e2e, as a share, in the class and level that fare worst


class Interaction(Struct, frozen=True, kw_only=True):
    """The gains of changes alone and together. `None` is a gain that was not measured."""

    knobs: list[str]
    alone: dict[str, float | None]
    together: float | None
    parts: list[Part] = []  # each change alone, and last all of them
    text: str


class KnobVerdict(Struct, frozen=True, kw_only=True):
    knob: str
    kept: bool
    unproved: bool = False  # It is in the recipe, but no run has shown that the recipe is worse without it.
    text: str
    classes: dict[str, dict[str, float | None]] = {}  # class, figure, change as a share of the figure without it


class Offer(Struct, frozen=True, kw_only=True):
    """A gain that the limits ruled out, or that needs the user's consent."""

    settings: dict[str, Any]
    gain: float
    slo: str  # the value of --slo that would allow it; empty where no limit is in the way
    flag: str | None = None  # another flag that would allow it, such as --quantize or --headroom 0%
    text: str


class LevelResult(Struct, frozen=True, kw_only=True):
    name: str
    rate_per_s: float
    share_of_time: float
    baseline: Summary
    best: Summary
    runs: list[str]  # behind `best`
    replicas: int | None  # of the recipe's kind, that carry this level with headroom


class PerDay(Struct, frozen=True, kw_only=True):
    baseline_kwh: float
    best_kwh: float
    baseline_cost: float | None
    best_cost: float | None
    baseline_rent: float | None = None  # the part of the cost that is the price per GPU-hour; the rest is electricity
    best_rent: float | None = None
    idle_kwh: float | None = None  # what the baseline's GPUs would draw in a day with no request


class Capacity(Struct, frozen=True, kw_only=True):
    baseline_per_s: float
    best_per_s: float
    peak_per_s: float | None = None


class FreedGpu(Struct, frozen=True, kw_only=True):
    uuid: str
    index: int | None
    host: str


class TuneResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["tune"] = "tune"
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
    offers: list[Offer] = []
    levels: list[LevelResult] = []
    usual_level: str | None = None  # the one that the trials' summaries are from
    timeline: Timeline | None = None
    per_day: PerDay | None = None
    capacity: Capacity | None = None
    freed_gpus: list[FreedGpu] = []
    notes: list[str] = []
    note_details: list[Note] = []  # the same notes, with their codes and importance
    profile_grade: str | None = None  # simulated rigs only
    spent_s: float
