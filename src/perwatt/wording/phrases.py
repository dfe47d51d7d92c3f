"""Figures and verdicts in words, the same in the terminal and on the page."""

import math
import re

from perwatt.analysis.score import to_share
from perwatt.records.bench_result import BenchResult
from perwatt.records.check_result import CheckResult
from perwatt.records.metric import Metric
from perwatt.records.settings import Settings, format_settings
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import Gain, KnobVerdict, TuneResult
from perwatt.records.units import format_seconds

NOT_MEASURED = "n/a"
SIMULATED = "These figures are simulated{grade}. Confirm them on the real machine."
NO_CHANGE = 0.0005  # It would be written as 0.0%.
TIMES_UP, TIMES_DOWN = 3.0, 5.0  # "+200%" and "-80%" are where shares stop being easy.
WIDEST_INTERVAL = 10  # Where its ends differ by more than this factor, the far one says nothing.
LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "End-to-end"}
# Escape sequences and bidirectional overrides let a model's text, or a file's, redraw what is around it.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_markdown(text: str) -> str:
    """A model's reply or a server's error must not become a link, a mention or a tag in a pull request."""
    escaped = re.sub(r"[\\`*_\[\]<>|#~&!$]", r"\\\g<0>", " ".join(printable(text).split()))
    return re.sub(r"@|://|(?<=www)\.", lambda found: f"\u200b{found[0]}\u200b", escaped)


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


def size_of(ratio: float) -> str:
    """How far a figure moved, written one way everywhere: as a share, or in times where that is easier to grasp."""
    if ratio >= TIMES_UP or 0 < ratio <= 1 / TIMES_DOWN:
        times = max(ratio, 1 / ratio)
        return f"{times:.{1 if times < 9.95 else 0}f} times"
    return percent(abs(ratio - 1))


def change(before: float | None, after: float | None) -> str:
    if before is None or after is None or before <= 0:
        return ""
    if abs((ratio := after / before) - 1) < NO_CHANGE:
        return "same"
    if (size := size_of(ratio)).endswith("%"):
        return f"{'+' if ratio > 1 else '-'}{size}"
    return f"{size} {'higher' if ratio > 1 else 'lower'}"


def gain_change(gain: Gain, goal: str) -> str:
    return change(1, _ratio(gain.estimate, goal))


def _ratio(gain: float, goal: str) -> float:
    """A gain is positive where better, which is up for throughput and down for all else."""
    return 1 + gain if goal == "throughput" else 1 - gain


def change_share(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None


def in_words(figure: str, gained: float | None) -> str:
    """A difference in score, such as "26% worse" or "25 times better"."""
    if gained is None:
        return "not measured"
    if abs(share := to_share(Metric.parse(figure), gained)) < NO_CHANGE:
        return "unchanged"
    return f"{size_of(_ratio(share, figure))} {'better' if share > 0 else 'worse'}"


def goal_figure(goal: str) -> str:
    """What the goal measures: `chat.ttft_p95` is "TTFT p95 of chat"."""
    if goal in ("energy", "throughput"):
        return "energy per output token" if goal == "energy" else "throughput"
    metric = Metric.parse(goal)
    of_class = f" of {metric.request_class}" if metric.request_class else ""
    at_level = f" at the level {metric.level}" if metric.level else ""
    return f"{LATENCY_NAMES.get(metric.quantity, metric.quantity)} {metric.statistic}{of_class}{at_level}"


def each_setting(settings: Settings) -> list[str]:
    return [format_settings({knob: value}) for knob, value in settings.items()]


def goal_line(goal: str) -> str:
    meanings = {"energy": "fewest joules per output token, GPUs only", "throughput": "most output tokens a second"}
    return f"Goal: {goal} ({meanings.get(goal) or f'lowest {goal_figure(goal)}'})"


def gain_line(gain: Gain, goal: str) -> str:
    ratio, ends = _ratio(gain.estimate, goal), f"{percent(gain.low)} to {percent(gain.high)}"
    least, most = (_ratio(end, goal) for end in (gain.low, gain.high))
    if (size := size_of(ratio)).endswith("times") and least > 0:
        low, high = (end if ratio > 1 else 1 / end if end > 0 else math.inf for end in (least, most))
        ends = f"at least {low:.1f} times" if high > WIDEST_INTERVAL * low else f"{low:.1f} to {high:.1f} times"
    elif gain.low < -1:  # A share of millions of percent says nothing.
        ends = "too wide to tell"
    figure, side = goal_figure(goal), "higher" if ratio > 1 else "lower"
    return f"{figure[0].upper()}{figure[1:]} is {size} {side} (95% interval: {ends})."


def verdict_line(result: TuneResult) -> str:
    """Where the baseline broke an SLO, earlier releases left the gain out of the reason."""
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
    grade = f" (profile grade: {result.profile_grade})" if result.profile_grade else ""
    return SIMULATED.format(grade=grade) if result.simulated else None
