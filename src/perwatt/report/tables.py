"""The tables of a result, as plain text cells for the terminal and the page alike."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.metric import Metric
from perwatt.records.summary import ClassSummary, Spread, Summary
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.records.units import format_seconds
from perwatt.report.phrases import LATENCY_NAMES, NOT_MEASURED, change, goal_figure, number, seconds

STATISTICS = ("mean", "p50", "p95", "p99", "max")
TAILS = ("ttft_p95", "tpot_p95", "e2e_p95")
TAIL_NAMES = ("TTFT", "TPOT", "End-to-end")
KEY_ROWS = 8  # the goal, energy or throughput, and the tails of two classes
NOTABLE_CHANGE = 0.02

Tone = Literal["good", "bad", ""]


class Table(Struct, frozen=True):
    title: str
    headers: Sequence[str]  # empty for a list of names and values
    rows: Sequence[Sequence[str]]
    tones: Sequence[Tone] = ()  # of each row's last cell
    figures: bool = True  # the cells after the first are figures, and line up on the right


class Figure(Struct, frozen=True):
    name: str
    value: float | None
    unit: str
    better: Literal["lower", "higher", None] = "lower"

    @property
    def text(self) -> str:
        return seconds(self.value) if self.unit == "s" else number(self.value, self.unit)


class Shown(Struct, frozen=True):
    """A figure, and how it has changed."""

    name: str
    value: str
    before: str = ""
    change: str = ""
    tone: Tone = ""


def goal_value(summary: Summary | None, goal: str) -> Figure:
    return figure_of(goal, Metric.parse(goal).value(summary) if summary else None)


def figure_of(goal: str, value: float | None) -> Figure:
    unit = {"energy": "J", "throughput": "tokens/s"}.get(goal, "s")
    return Figure(goal_figure(goal), value, unit, "higher" if goal == "throughput" else "lower")


def measurement(summary: Summary) -> Iterator[Table]:
    yield totals(summary)
    yield from latencies(summary)
    yield slos(summary)
    yield gpus(summary)
    yield hosts(summary)


def totals(summary: Summary) -> Table:
    counts = summary.requests
    unfinished = f", {counts.unfinished:,} unfinished" if counts.unfinished else ""
    source = {"usage": "the server's count", "tokenizer": "counted here", "chunks": "estimated from chunks"}
    rows = [
        ("Requests", f"{counts.ok:,} ok, {counts.failed:,} failed{unfinished} in {format_seconds(summary.duration_s)}"),
        (
            "Tokens",
            f"{number(summary.prompt_tokens)} in, {summary.output_tokens:,} out ({source[summary.token_source]})",
        ),
        ("Throughput", number(summary.output_tokens_per_s, "output tokens/s")),
    ]
    if summary.goodput_per_s is not None:
        rows.append(("Goodput", number(summary.goodput_per_s, "requests/s within their SLO")))
    if not (energy := summary.energy):
        return Table("", (), [*rows, ("Energy", "not measured")], figures=False)
    idle = f", {number(energy.idle_power_w, 'W')} idle" if energy.idle_power_w is not None else ""
    rows += [
        ("Energy", f"{number(energy.joules_per_output_token, 'J')} per output token (GPUs only)"),
        ("Power", f"{number(energy.mean_power_w, 'W')} mean{idle}; {number(energy.joules, 'J')} in all"),
    ]
    if busy := [gpu.utilization_pct for gpu in summary.gpus if gpu.utilization_pct is not None]:
        rows.append(("Utilisation", f"{fmean(busy):.0f}%{f', the mean of {len(busy)} GPUs' if busy[1:] else ''}"))
    if (kwh := energy.kwh_per_million_output_tokens) is not None:
        cost = energy.cost_per_million_output_tokens
        rows.append(("Per 1M out", number(kwh, "kWh") + (f", costing {number(cost)}" if cost is not None else "")))
    return Table("", (), rows, figures=False)


def latencies(summary: Summary) -> Iterator[Table]:
    for name, part in summary.classes.items():
        title = f"{name}: {part.requests.ok:,} ok, {part.requests.failed:,} failed, "
        title += number(part.output_tokens_per_s, "output tokens/s")
        rows = [
            (label, *(seconds(getattr(spread, statistic)) for statistic in STATISTICS))
            for label, spread in _spreads(part)
        ]
        yield Table(title if len(summary.classes) > 1 else "", ("", *STATISTICS), rows)


def tails_by_class(summary: Summary) -> Table:
    rows = [
        (
            name,
            f"{part.requests.ok:,}",
            number(part.output_tokens_per_s),
            *(seconds(Metric.parse(t).latency_s(part)) for t in TAILS),
        )
        for name, part in summary.classes.items()
    ]
    return Table("", ("Class", "ok", "tokens/s", *map(goal_figure, TAILS)), rows)


def slos(summary: Summary, side: str = "measured") -> Table:
    results = [(name, *item) for name, part in summary.classes.items() for item in part.slo.items()]
    rows = [
        (
            goal_figure(f"{name}.{figure}"),
            seconds(slo.limit_s),
            seconds(slo.value_s),
            NOT_MEASURED if slo.share_within is None else f"{slo.share_within:.1%}",
            {True: "met", False: "missed", None: NOT_MEASURED}[slo.met],
        )
        for name, figure, slo in results
    ]
    tones: list[Tone] = ["good" if slo.met else "bad" for _, _, slo in results]
    return Table("", ("SLO", "limit", side, "within", ""), rows, tones)


def gpus(summary: Summary) -> Table:
    several, several_hosts = len(summary.gpus) > 1, len({gpu.host for gpu in summary.gpus}) > 1
    rows = [
        (
            (f"{gpu.host} " if several_hosts else "")
            + (gpu.name or "GPU")
            + (f" (..{gpu.uuid[-4:]})" if several else ""),
            number(gpu.utilization_pct, "%"),
            number(gpu.mean_power_w, "W"),
            number(gpu.power_limit_w, "W"),
            number(gpu.sm_clock_mhz, "MHz"),
            number(gpu.temperature_c, "C"),
        )
        for gpu in summary.gpus
    ]
    return Table("", ("GPU", "busy", "power", "limit", "clock", "temp."), rows)


def hosts(summary: Summary) -> Table:
    """Empty for one host."""
    joules: defaultdict[str, float] = defaultdict(float)
    for gpu in summary.gpus:
        joules[gpu.host] += math.nan if gpu.joules is None else gpu.joules
    parts = [*joules.items(), ("all hosts", sum(joules.values()))] if len(joules) > 1 and summary.energy else []
    rows = [(name, number(part, "J"), number(part / (summary.duration_s or math.nan), "W")) for name, part in parts]
    return Table("", ("Host", "GPU energy", "power"), rows)


def before_and_after(before: Summary, after: Summary, names: tuple[str, str], goal: str = "") -> Iterator[Table]:
    """One table for the whole load, and one for each class that both sides have."""
    shared = [name for name in before.classes if name in after.classes]
    single = len(shared) == len(before.classes) == len(after.classes) == 1
    if not single:
        whole = ([*_energy_figures(side), *_class_figures(side, goal, brief=bool(shared))] for side in (before, after))
        yield _side_by_side("All requests", names, *whole)
    for name in shared:
        own_goal, slo = goal.removeprefix(f"{name}."), list(after.classes[name].slo)
        sides = (
            [*(_energy_figures(side) if single else ()), *_class_figures(side.classes[name], own_goal, slo)]
            for side in (before, after)
        )
        yield _side_by_side("" if single else name, names, *sides)
    yield slos(after, names[1])
    yield replace(hosts(after), title=f"By host: {names[1]}")


def key_figures(before: Summary, after: Summary, names: tuple[str, str], goal: str) -> Table:
    """The goal's figure, then energy and throughput, then each class's tails and whatever else has an SLO."""
    shared = {name: part for name, part in after.classes.items() if name in before.classes}
    of_classes = [f"{name}.{figure}" for name, part in shared.items() for figure in (*TAILS, *part.slo)]
    if len(after.classes) == 1 or not shared:  # A lone class needs no name.
        goal = Metric.parse(goal).short_name
        of_classes = [Metric.parse(name).short_name for name in of_classes or TAILS]
    figures = dict.fromkeys([goal, "energy", "throughput", *of_classes])
    sides = (
        [
            *(_titled(goal_value(side, figure)) for figure in figures),
            Figure("Failed requests", side.requests.failed, ""),
        ]
        for side in (before, after)
    )
    return _side_by_side("", names, *sides)


def of_tune(result: TuneResult) -> Iterator[Table]:
    before, after = result.baseline.summary, result.best.summary
    if before and after and result.verdict == "improved":
        yield from before_and_after(before, after, ("baseline", "recipe"), result.goal)
    elif before:
        yield from measurement(before)


def headlines(before: Summary | None, after: Summary, goal: str) -> list[Shown]:
    """The goal's figure, then those that a reader asks for next."""
    name = Metric.parse(goal).class_key
    others = ["throughput", *(f"{name}.{tail}".lstrip(".") for tail in ("ttft_p95", "tpot_p95"))]
    chosen = list(dict.fromkeys([goal, "energy" if after.energy else goal, *others]))[:4]
    return [_shown(goal_value(before, figure), goal_value(after, figure)) for figure in chosen]


def ranked(tried: Sequence[Trial], baseline: Trial, goal: str) -> list[tuple[Trial, Shown]]:
    """The best first; those without a figure last."""
    base = goal_value(baseline.summary, goal)
    valued = [(goal_value(trial.summary, goal), trial) for trial in tried]
    sign = -1 if base.better == "higher" else 1
    valued.sort(key=lambda pair: (pair[0].value is None, pair[1].status != "ok", sign * (pair[0].value or 0)))
    return [(trial, _shown(base, figure)) for figure, trial in valued]


def _titled(figure: Figure) -> Figure:
    name = figure.name
    return replace(figure, name=f"GPU {name}" if figure.unit == "J" else f"{name[0].upper()}{name[1:]}")


def _shown(old: Figure, new: Figure) -> Shown:
    name = _titled(new).name
    if old.value is None:
        return Shown(name, new.text)
    return Shown(name, new.text, old.text, change(old.value, new.value), _tone(old, new))


def _spreads(part: ClassSummary) -> list[tuple[str, Spread]]:
    return [(label, getattr(part, f"{metric}_s")) for metric, label in LATENCY_NAMES.items()]


def _energy_figures(summary: Summary) -> list[Figure]:
    energy = summary.energy
    return [
        Figure("GPU energy per output token", energy.joules_per_output_token if energy else None, "J"),
        Figure("GPU power", energy.mean_power_w if energy else None, "W", None),
    ]


def _class_figures(part: ClassSummary, goal: str, slo: Sequence[str] = (), *, brief: bool = False) -> list[Figure]:
    usual = () if brief else ("ttft_p50", "ttft_p95", "tpot_p50", "tpot_p95", "e2e_p95")
    return [
        Figure("Output tokens/s", part.output_tokens_per_s, "", "higher"),
        *(
            Figure(f"{label} {statistic}", getattr(getattr(part, f"{metric}_s"), statistic), "s")
            for metric, label in LATENCY_NAMES.items()
            for statistic in STATISTICS
            if f"{metric}_{statistic}" in (*usual, goal, *slo)
        ),
        *(() if brief or part.itl_s.p99 is None else [Figure("Gap between chunks p99", part.itl_s.p99, "s")]),
        Figure("Failed requests", part.requests.failed, ""),
    ]


def _side_by_side(title: str, names: tuple[str, str], before: list[Figure], after: list[Figure]) -> Table:
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old.value or new.value]
    rows = [(old.name, old.text, new.text, change(old.value, new.value)) for old, new in pairs]
    return Table("", (title, *names, "change"), rows, [_tone(old, new) for old, new in pairs])


def _tone(old: Figure, new: Figure) -> Tone:
    if old.value is None or new.value is None or not old.better:
        return ""
    if abs(new.value - old.value) <= NOTABLE_CHANGE * old.value:
        return ""
    return "good" if (new.value > old.value) == (old.better == "higher") else "bad"
