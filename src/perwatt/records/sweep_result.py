"""What `perwatt sweep` prints with --json and keeps as result.json."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding
from perwatt.records.note import Note
from perwatt.records.summary import Summary


class Point(Struct, frozen=True, kw_only=True):
    rate_per_s: float
    summary: Summary
    meets_slo: bool | None  # None where the study has no SLO
    shortfall: str | None = None  # why the server does not keep up at this rate
    needs_duration_s: float | None = None  # where the run was too short to show whether it does
    run: str  # its file, relative to the result folder


class Capacity(Struct, frozen=True, kw_only=True):
    """The highest rate at which the server kept up. It clearly did at `low`, and clearly did not at `high`."""

    rate_per_s: float
    low: float
    high: float


class SweepResult(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["sweep"] = "sweep"
    simulated: bool
    settings: dict[str, Any] = {}
    points: Annotated[list[Point], Meta(min_length=1)]  # by rate
    capacity: Capacity | None
    needs_duration_s: float | None = None  # where the runs were too short to show a capacity
    replicas: int = 1  # that were measured together
    peak_rate_per_s: float | None = None
    replicas_needed: int | None = None
    findings: list[Finding] = []  # of the lowest rate at which the server did not keep up
    notes: list[str] = []
    note_details: list[Note] = []  # the same notes, with their codes and importance
    profile_grade: str | None = None  # simulated rigs only

    @property
    def goal(self) -> str:
        return "energy" if self.fullest.summary.energy else "throughput"

    @property
    def fullest(self) -> Point:
        """The busiest point at which the server kept up, or else the lightest."""
        return next((point for point in reversed(self.points) if not point.shortfall), self.points[0])


class SweepComparison(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["report"] = "report"
    simulated: bool
    a: SweepResult
    b: SweepResult
    change: dict[str, float | None]  # B's `capacity` as a share of A's, less one
    notes: list[str]
