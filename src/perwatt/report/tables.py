"""The tables of a result, as plain text cells for the terminal and the page alike."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.metric import Metric
from perwatt.records.summary import ClassSummary, Spread, Summary
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.records.units import format_seconds
from perwatt.wording.comparison import STATISTICS, Reading, compare_summaries, side_by_side, tone_of
from perwatt.wording.phrases import LATENCY_NAMES, NOT_MEASURED, change, goal_figure, number, seconds
from perwatt.wording.table import Table, Tone

TAILS = ("ttft_p95", "tpot_p95", "e2e_p95")
TAIL_NAMES = ("TTFT", "TPOT", "End-to-end")


class Shown(Struct, frozen=True):
    """A figure, and how it has changed."""

    name: str
    value: str
    before: str = ""
    change: str = ""
    tone: Tone = ""


def goal_value(summary: Summary | None, goal: str) -> Reading:
    return figure_of(goal, Metric.parse(goal).value(summary) if summary else None)


def figure_of(goal: str, value: float | None) -> Reading:
    unit = {"energy": "J", "throughput": "tokens/s"}.get(goal, "s")
    return Reading(goal_figure(goal), value, unit, "higher" if goal == "throughput" else "lower")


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
    """Every metric of both sides, and then the SLOs and hosts of the second."""
    yield from compare_summaries(before, after, names, goal)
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
            Reading("Failed requests", side.requests.failed, ""),
        ]
        for side in (before, after)
    )
    return side_by_side("", names, *sides)


def of_tune(result: TuneResult) -> Iterator[Table]:
    before, after = result.baseline.summary, result.best.summary
    if before and after and result.verdict == "improved":
        yield from before_and_after(before, after, ("baseline", "recipe"), result.goal)
    elif before:
        yield from measurement(before)


def tiles(before: Summary | None, after: Summary, goal: str) -> list[Shown]:
    """The goal's figure, then those that a reader asks for next."""
    name = Metric.parse(goal).class_key
    others = ["throughput", *(f"{name}.{tail}".lstrip(".") for tail in ("e2e_p95", "ttft_p95", "tpot_p95"))]
    chosen = list(dict.fromkeys([goal, "energy" if after.energy else goal, *others]))[:5]
    return [_shown(goal_value(before, figure), goal_value(after, figure)) for figure in chosen]


def ranked(tried: Sequence[Trial], baseline: Trial, goal: str) -> list[tuple[Trial, Shown]]:
    """The best first; those without a figure last."""
    base = goal_value(baseline.summary, goal)
    valued = [(goal_value(trial.summary, goal), trial) for trial in tried]
    sign = -1 if base.better == "higher" else 1
    valued.sort(key=lambda pair: (pair[0].value is None, pair[1].status != "ok", sign * (pair[0].value or 0)))
    return [(trial, _shown(base, figure)) for figure, trial in valued]


def _titled(figure: Reading) -> Reading:
    name = figure.name
    return replace(figure, name=f"GPU {name}" if figure.unit == "J" else f"{name[0].upper()}{name[1:]}")


def _shown(old: Reading, new: Reading) -> Shown:
    name = _titled(new).name
    if old.value is None:
        return Shown(name, new.text)
    return Shown(name, new.text, old.text, change(old.value, new.value), tone_of(old, new))


def _spreads(part: ClassSummary) -> list[tuple[str, Spread]]:
    return [(label, getattr(part, f"{metric}_s")) for metric, label in LATENCY_NAMES.items()]
