"""Figures and verdicts in words, the same in the terminal and on the page."""

import math
import re

from perwatt.analysis.merit import to_share
from perwatt.records.bench_result import BenchResult
from perwatt.records.check_result import CheckResult
from perwatt.records.settings import Settings, format_settings
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import Gain, KnobVerdict, TuneResult
from perwatt.records.units import format_seconds

NOT_MEASURED = "n/a"
LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "End-to-end"}
# Escape sequences and bidirectional overrides let a model's text, or a file's, redraw what is around it.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def number(value: float | None, unit: str = "") -> str:
    """At least three digits, and no exponent."""
    if value is None or not math.isfinite(value):
        return NOT_MEASURED
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value and not isinstance(value, int) else 0
    return f"{value:,.{decimals}f}{'' if unit in ('', '%') else ' '}{unit}"


def seconds(value: float | None) -> str:
    return NOT_MEASURED if value is None else format_seconds(value)


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:.0%}"


def change(before: float | None, after: float | None) -> str:
    if before is None or after is None or before <= 0:
        return ""
    if after >= 3 * before or 0 < after <= before / 3:
        return f"{max(after / before, before / after):.1f}x {'higher' if after > before else 'lower'}"
    share = after / before - 1
    return "same" if abs(share) < 0.0005 else f"{'+' if share > 0 else '-'}{percent(abs(share))}"


def change_share(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None


def in_words(figure: str, gained: float | None) -> str:
    """A difference in merit, such as "26% worse" or "25 times better"."""
    if gained is None:
        return "not measured"
    share, side = to_share(figure, gained), "better" if gained > 0 else "worse"
    if (times := math.exp(abs(gained))) >= 3:
        return f"{times:.{1 if times < 10 else 0}f} times {side}"
    return "no change" if abs(share) < 0.0005 else f"{percent(abs(share))} {side}"


def goal_figure(goal: str) -> str:
    """What the goal measures: `chat.ttft_p95` is "TTFT p95 of chat"."""
    if goal in ("energy", "throughput"):
        return "energy per output token" if goal == "energy" else "throughput"
    name, _, figure = goal.rpartition(".")
    latency, _, statistic = figure.partition("_")
    name = name.replace("@", " at the level ")
    return f"{LATENCY_NAMES.get(latency, latency)} {statistic}{f' of {name}' if name else ''}"


def each_setting(settings: Settings) -> list[str]:
    return [format_settings({knob: value}) for knob, value in settings.items()]


def goal_line(goal: str) -> str:
    meanings = {"energy": "fewest joules per output token, GPUs only", "throughput": "most output tokens a second"}
    return f"Goal: {goal} ({meanings.get(goal) or f'lowest {goal_figure(goal)}'})"


def gain_line(gain: Gain, goal: str) -> str:
    """A gain is positive where better, which is up for throughput and down for all else."""
    rose = (gain.estimate >= 0) == (goal == "throughput")
    size, ends = percent(abs(gain.estimate)), f"{gain.low:.1%} to {gain.high:.1%}"
    shares = gain.estimate, gain.low, gain.high
    if goal == "throughput" or gain.high < 1:
        times, least, most = (1 + share if goal == "throughput" else 1 / (1 - share) for share in shares)
        if times >= 3:
            size, ends = f"{times:.1f} times", f"{least:.1f} to {most:.1f} times"
    figure, side = goal_figure(goal), "higher" if rose else "lower"
    return f"{figure[0].upper()}{figure[1:]} is {size} {side} (95% interval of the gain: {ends})."


def verdict_line(result: TuneResult) -> str:
    if result.gain and result.verdict == "improved" and "interval" not in result.reason:
        return f"{result.reason} {gain_line(result.gain, result.goal)}"
    return result.reason


def knob_line(verdict: KnobVerdict) -> str:
    return verdict.text if verdict.knob in verdict.text else f"{verdict.knob}: {verdict.text}"


def class_changes(verdict: KnobVerdict) -> list[str]:
    """A line for each class, such as "chat: TTFT p95 -12%, throughput same"."""
    return [
        f"{name}: {', '.join(shown)}"
        for name, figures in verdict.classes.items()
        if (shown := [f"{goal_figure(f)} {change(1, 1 + share)}" for f, share in figures.items() if share is not None])
    ]


def simulated_line(result: BenchResult | TuneResult | SweepResult | CheckResult) -> str | None:
    if not result.simulated:
        return None
    grade = f" (profile grade: {result.profile_grade})" if result.profile_grade else ""
    narrow = ", and the interval leaves out the simulator's own error" if getattr(result, "gain", None) else ""
    return f"These figures are simulated{grade}{narrow}. Confirm them on the real machine."
