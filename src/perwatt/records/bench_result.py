"""What `perwatt bench` prints with --json and keeps as result.json."""

from typing import Any

from perwatt.records.finding import Finding
from perwatt.records.summary import Summary

FORMAT = 1


class BenchResult(Summary, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated: bool
    goal: str
    settings: dict[str, Any] = {}
    findings: list[Finding]
    notes: list[str] = []
    profile_grade: str | None = None  # simulated rigs only
    highest_rate_per_s: float | None = None  # with `rate: auto`
