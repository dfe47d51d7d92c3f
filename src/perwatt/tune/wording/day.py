"""Notes and findings on the load that a study covered, and on the headroom that its recipe leaves."""

from collections.abc import Iterator

from perwatt.knobs.families import IDLE_SWITCH
from perwatt.records.day import Day
from perwatt.records.finding import Finding
from perwatt.records.note import Note
from perwatt.records.reasons import Headroom
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.tune_result import PerDay
from perwatt.results.migrate import BEGUN_WITHOUT_LEVELS
from perwatt.tune.catalogue.idle_switch import has_idle_switch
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
    elif (
        study.requests
        and goal != "throughput"
        and any(request_class.trace for request_class in study.workload.values())
    ):
        yield Note(
            "trace-cut",
            "warning",
            f"Only the trace's first {study.requests:,} rows are played. Without --requests, all of it counts.",
        )
    is_given = study.peak_rate and not any(kind.prometheus for kind in study.workload.values())
    if is_given and not (day and day.levels[-1].scaled):
        yield Note("peak-rate-unused", "advice", "--peak-rate adds nothing: the study's own load is as high.")


def short_of_headroom(wanted_per_s: float, share: float) -> str:
    return f"it does not hold at {number(wanted_per_s)} requests/s, which is {percent(share)} above the peak"


def headroom_finding(room: Headroom, share: float) -> Finding:
    """Of a recipe that has won all the same: the baseline has no headroom either, or the load is a closed loop."""
    evidence = f"With the recipe, {short_of_headroom(room.wanted_per_s, share)}."
    if room.baseline_per_s:
        evidence += f" It holds up to about {number(room.held_per_s)}, and the baseline {number(room.baseline_per_s)}."
    advice = "If traffic may grow, add a replica, or tune again with the --peak-rate that you expect."
    return Finding(code="no-headroom", severity="problem", evidence=evidence, advice=advice)


def mostly_idle_note(bill: PerDay, recipe: Settings) -> Note:
    share = min(1.0, (bill.idle_kwh or 0) / bill.baseline_kwh)
    if has_idle_switch(recipe):
        switch = f"The recipe's {IDLE_SWITCH}=1 removes only a part of it."
    else:
        switch = f"The recipe does not add {IDLE_SWITCH}=1. That removes a part of it, but delays first tokens, and "
        switch += "so needs room in an SLO, such as --slo ttft_p95=1s."
    return Note(
        "mostly-idle",
        "warning",
        f"Idle draw is {percent(share)} of this day's energy. {switch} "
        "What would help most: stop the engine when nobody needs it, share the GPU with other work, or use a GPU that "
        "idles lower.",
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
