"""The metrics of two summaries side by side."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from perwatt.records.summary import ClassSummary, Summary
from perwatt.wording.phrases import LATENCY_NAMES, change, number, seconds
from perwatt.wording.table import Table, Tone

STATISTICS = ("mean", "p50", "p95", "p99", "max")
NOTABLE_CHANGE = 0.02


class Reading(Struct, frozen=True):
    """The value of one metric, with the name that a table gives it."""

    name: str
    value: float | None
    unit: str
    better: Literal["lower", "higher", None] = "lower"

    @property
    def text(self) -> str:
        return seconds(self.value) if self.unit == "s" else number(self.value, self.unit)


def compare_summaries(before: Summary, after: Summary, names: tuple[str, str], goal: str = "") -> Iterator[Table]:
    """One table for the whole load, and one for each class that both sides have."""
    shared = [name for name in before.classes if name in after.classes]
    single = len(shared) == len(before.classes) == len(after.classes) == 1
    if not single:
        whole = (
            [*_energy_readings(side), *_class_readings(side, goal, brief=bool(shared))] for side in (before, after)
        )
        yield side_by_side("All requests", names, *whole)
    for name in shared:
        own_goal, slo = goal.removeprefix(f"{name}."), list(after.classes[name].slo)
        sides = (
            [*(_energy_readings(side) if single else ()), *_class_readings(side.classes[name], own_goal, slo)]
            for side in (before, after)
        )
        yield side_by_side("" if single else name, names, *sides)


def _energy_readings(summary: Summary) -> list[Reading]:
    energy = summary.energy
    return [
        Reading("GPU energy per output token", energy.joules_per_output_token if energy else None, "J"),
        Reading("GPU power", energy.mean_power_w if energy else None, "W", None),
    ]


def _class_readings(part: ClassSummary, goal: str, slo: Sequence[str] = (), *, brief: bool = False) -> list[Reading]:
    usual = () if brief else ("ttft_p50", "ttft_p95", "tpot_p50", "tpot_p95", "e2e_p95")
    return [
        Reading("Output tokens/s", part.output_tokens_per_s, "", "higher"),
        *(
            Reading(f"{label} {statistic}", getattr(getattr(part, f"{metric}_s"), statistic), "s")
            for metric, label in LATENCY_NAMES.items()
            for statistic in STATISTICS
            if f"{metric}_{statistic}" in (*usual, goal, *slo)
        ),
        *(() if brief else [Reading("Gap between chunks p99", part.itl_s.p99, "s")]),
        Reading("Failed requests", part.requests.failed, ""),
    ]


def side_by_side(title: str, names: tuple[str, str], before: list[Reading], after: list[Reading]) -> Table:
    """Both sides list the same metrics. A row is left out where neither has a value, or both have 0."""
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old.value or new.value]
    rows = [(old.name, old.text, new.text, change(old.value, new.value)) for old, new in pairs]
    return Table("", (title, *names, "change"), rows, [tone_of(old, new) for old, new in pairs])


def tone_of(old: Reading, new: Reading) -> Tone:
    if old.value is None or new.value is None or not old.better:
        return ""
    if abs(new.value - old.value) <= NOTABLE_CHANGE * old.value:
        return ""
    return "good" if (new.value > old.value) == (old.better == "higher") else "bad"
