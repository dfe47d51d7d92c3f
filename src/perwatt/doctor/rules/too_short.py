"""A run ended before the server had reached a steady state."""

from perwatt.analysis.settling import needed_duration_s
from perwatt.doctor.rule import run_rule
from perwatt.records.finding import Finding
from perwatt.records.run import Run
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.wording.runs import longer_duration_advice


def too_short(run: Run, summary: Summary) -> Finding | None:
    if (needed_s := needed_duration_s(run)) is None:
        return None
    return Finding(
        code="too-short",
        severity="problem",
        evidence=f"A window of {format_seconds(summary.duration_s)} is too short for these replies to reach a steady "
        "state, so the figures are not those of lasting traffic.",
        advice=longer_duration_advice(needed_s),
    )


RULES = [run_rule(too_short, "too-short")]
