"""Notes and findings on the load that a study covered, and on the headroom that its recipe leaves."""

from collections.abc import Iterator

from perwatt.records.day import Day
from perwatt.records.finding import Finding
from perwatt.records.note import Note
from perwatt.records.reasons import Headroom
from perwatt.records.study import Study
from perwatt.results.migrate import BEGUN_WITHOUT_LEVELS
from perwatt.wording.phrases import number, percent, seconds
from perwatt.workload.levels import long_traces

LOST_REDUNDANCY = Note(
    "redundancy-lost", "warning", "One replica is left, so redundancy is lost: if it fails or restarts, nothing serves."
)


def day_notes(study: Study, goal: str, day: Day | None) -> Iterator[Note]:
    """What the study's load covers, said before it begins."""
    if day and day.timeline:
        span = seconds(day.timeline.step_s * len(day.timeline.levels))
        levels = (
            f"{level.name} ({number(level.rate_per_s)}/s, {percent(level.share_of_time)})" for level in day.levels
        )
        yield Note("trace-levels", "detail", f"The trace's {span} are played as these levels: {', '.join(levels)}.")
    elif goal != "throughput" and long_traces(study.load):
        yield BEGUN_WITHOUT_LEVELS
    elif study.requests and goal != "throughput" and any(kind.trace for kind in study.workload.values()):
        yield Note(
            "trace-cut",
            "warning",
            f"Only the trace's first {study.requests:,} rows are played. Without --requests, all of it counts.",
        )
    if study.peak_rate and not (day and day.levels[-1].scaled):
        yield Note("peak-rate-unused", "advice", "--peak-rate adds nothing: the study's own load is as high.")


def headroom_finding(room: Headroom, *, peak_given: bool) -> Finding:
    evidence = f"The recipe does not hold at {number(room.wanted_per_s)} requests a second, a quarter above the peak."
    if room.baseline_per_s:
        evidence += f" It holds up to about {number(room.held_per_s)}, and the baseline {number(room.baseline_per_s)}."
    return Finding(
        code="no-headroom",
        severity="note" if peak_given else "problem",
        evidence=evidence,
        advice=f"If traffic may grow, tune again with --peak-rate {room.wanted_per_s:.3g} or more.",
    )


def headroom_note(room: Headroom) -> Note:
    """Where the capacity could not be found."""
    if room.held_per_s is None:
        return Note(
            "headroom-unchecked",
            "warning",
            "No time was left to check the recipe at a higher load. Give a larger --budget, or --peak-rate.",
        )
    held = f"The recipe held at {number(room.held_per_s)} requests a second. " if room.held_per_s else ""
    return Note(
        "capacity-not-found",
        "advice",
        f"{held}Its capacity and the baseline's were not both found: `perwatt sweep` measures them.",
    )
