"""What `perwatt bench` prints with --json and keeps as result.json."""

from typing import Any, Literal

from perwatt.records.finding import Finding
from perwatt.records.note import Note
from perwatt.records.summary import Summary

FORMAT = 1


class BenchResult(Summary, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["bench"] = "bench"
    simulated: bool
    goal: str
    settings: dict[str, Any] = {}
    findings: list[Finding]
    notes: list[str] = []
    note_details: list[Note] = []  # the same notes, with their codes and importance
    run: str | None = None  # the file of the run that these figures are from, relative to the result folder
    profile_grade: str | None = None  # simulated rigs only
    highest_rate_per_s: float | None = None  # with `rate: auto`
