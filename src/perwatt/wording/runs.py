"""What went wrong with a run, in words."""

from perwatt.records.load import Timing
from perwatt.records.run import Run
from perwatt.records.units import format_seconds

IN_A_NEW_FOLDER = "in a new folder"  # Another duration is another study, which its old folder would refuse.


def why_none_succeeded(run: Run) -> str:
    error = run.first_error
    return f"The first error: {error}" if error else "None ended in time: give a longer --duration."


def repeating_for_longer(timing: Timing) -> str:
    window, warmup = format_seconds(timing.duration_s), format_seconds(timing.warmup_s)
    return f"That run did not reach a steady state. It is repeated for {window}, after a warm-up of {warmup}."


def duration_flag(duration_s: float) -> str:
    return f"--duration {duration_s / 60:g}m" if duration_s >= 120 else f"--duration {duration_s:g}s"


def longer_duration_advice(needed_s: float) -> str:
    return f"Give {duration_flag(needed_s)}, or leave out --duration and --warmup to have them chosen."
