"""A tune's charts, as the plain data that Plotly draws."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from perwatt.analysis.score import from_share
from perwatt.records.day import PEAK
from perwatt.records.metric import Metric
from perwatt.records.study import Study
from perwatt.records.tune_result import Interaction, Trial, TuneResult
from perwatt.report.tables import goal_value
from perwatt.wording.phrases import each_setting, goal_figure, in_words, printable

Chart = dict[str, Any]

GREY, GREEN, BLUE, AMBER, RED = "#8a93a0", "#12a06a", "#3b82c4", "#dd9a1c", "#d6493e"
_LEVEL_COLOURS = (GREY, BLUE, GREEN, AMBER, "#8e6bbf", "#2aa7b0", "#a8733f")
MOST_CLASSES = 3
LOG_AXIS = {"type": "log", "minorloglabels": "complete"}  # else 20 is written as a small 2
_STATUS_MARKS = {
    "ok": ("ok", BLUE, "circle"),
    "over-limit": ("over limit", AMBER, "circle-open"),
    "cut-short": ("cut short", GREY, "circle-open"),
    "bad-output": ("bad output", RED, "x"),
}


def label(text: str) -> str:
    """Plotly reads a little HTML in every label, links included."""
    return html.escape(printable(text), quote=False)


def frontiers(result: TuneResult, study: Study | None) -> Iterator[Chart]:
    """Energy against each class's tail latencies; throughput stands in where energy was not measured."""
    if not (baseline := result.baseline.summary) or sum(trial.summary is not None for trial in result.trials) < 2:
        return
    cost = "energy" if baseline.energy and result.goal != "throughput" else "throughput"
    goal_class = Metric.parse(result.goal).class_key
    for name in sorted(baseline.classes, key=lambda name: name != goal_class)[:MOST_CLASSES]:
        limits: dict[Any, float] = study.workload[name].limits if study and name in study.workload else {}
        for figure in ("ttft_p95", "tpot_p95"):
            if chart := _frontier(result, f"{name}.{figure}", cost, limits.get(figure)):
                yield chart


def day(result: TuneResult) -> Chart | None:
    """The trace's rate over time, in the colour of each moment's level."""
    if not (timeline := result.timeline):
        return None
    unit, unit_s = ("Hours", 3600) if timeline.step_s * len(timeline.levels) > 2 * 3600 else ("Minutes", 60)
    data = []
    for level, colour in zip(result.levels, itertools.cycle(_LEVEL_COLOURS)):
        steps = [step for step, name in enumerate(timeline.levels) if name == level.name]
        bars = {"type": "bar", "name": label(level.name), "width": timeline.step_s / unit_s, "offset": 0}
        bars |= {
            "x": [step * timeline.step_s / unit_s for step in steps],
            "y": [timeline.rates_per_s[s] for s in steps],
        }
        data.append(bars | {"marker": {"color": RED if level.name == PEAK else colour, "line": {"width": 0}}})
    axes = {"xaxis": {"title": {"text": f"{unit} since the trace begins"}}, "yaxis": {"title": {"text": "Requests/s"}}}
    return {"data": data, "layout": axes | {"height": 280, "barmode": "overlay"}}


def undominated(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other point beats on both axes, where lower is better."""
    kept: list[tuple[float, float]] = []
    for x, y in sorted(points):
        if not kept or y < kept[-1][1]:
            kept.append((x, y))
    return kept


def interaction(found: Interaction, goal: str) -> Chart:
    gains = [*found.alone.values(), found.together]
    names = [f"{label(knob)} alone" for knob in found.alone] + ["<b>together</b>"]
    reach = 100 * max((abs(gain) for gain in gains if gain), default=0.1)
    lowest = 100 * min([0, *(gain for gain in gains if gain)])
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "x": [100 * (gain or 0) for gain in gains],
        "text": [in_words(goal, gain and from_share(Metric.parse(goal), gain)) for gain in gains],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "marker": {"color": [GREEN if (gain or 0) > 0 else RED for gain in gains]},
    }
    span = [lowest - 0.3 * reach if lowest else 0, 1.3 * reach]
    axis = {
        "title": {"text": f"Gain in {label(goal_figure(goal))}"},
        "ticksuffix": "%",
        "range": span,
        "zeroline": True,
    }
    layout = {"height": 80 + 38 * len(gains), "xaxis": axis, "yaxis": {"autorange": "reversed", "showgrid": False}}
    return {"data": [bars], "layout": layout | {"showlegend": False}}


def _frontier(result: TuneResult, latency: str, cost: str, limit_s: float | None) -> Chart | None:
    def points(trials: Sequence[Trial]) -> list[tuple[float, float, str]]:
        pairs = [(goal_value(t.summary, latency), goal_value(t.summary, cost), t) for t in trials]
        return [
            (
                x.value,
                y.value,
                "<br>".join([*map(label, each_setting(trial.settings) or ["baseline"]), f"{x.text}, {y.text}"]),
            )
            for x, y, trial in pairs
            if x.value and y.value
        ]

    if not (everything := points(result.trials)):
        return None
    sign = 1 if cost == "energy" else -1
    sound = points([trial for trial in result.trials if trial.status in ("ok", "over-limit")])
    edge = undominated([(x, sign * y) for x, y, _ in sound])
    scale, unit = (1000, "ms") if max(x for x, _, _ in everything) < 2 else (1, "s")
    line = {"color": GREY, "width": 1.5, "shape": "hv", "dash": "dot"}
    data: list[dict[str, Any]] = [{"x": [scale * x for x, _ in edge], "y": [sign * y for _, y in edge]}]
    data[0] |= {"mode": "lines", "line": line, "showlegend": False, "hoverinfo": "skip"}
    others = [trial for trial in result.trials if trial.settings and trial.settings != result.best.settings]
    groups = [([t for t in others if t.status == status], *mark, 8) for status, mark in _STATUS_MARKS.items()]
    groups.append(([result.baseline], "baseline", GREY, "diamond", 13))
    groups.append(([result.best] if result.best.settings else [], "recipe", GREEN, "star", 18))
    for trials, name, colour, symbol, size in groups:
        if found := points(trials):
            xs, ys, texts = zip(*found, strict=True)
            marker = {"color": colour, "symbol": symbol, "size": size}
            data.append({"x": [scale * x for x in xs], "y": ys, "text": texts, "name": name, "marker": marker})
            data[-1] |= {"mode": "markers", "hoverinfo": "text"}
    wide = max(x for x, _, _ in everything) > 8 * min(x for x, _, _ in everything)
    layout: dict[str, Any] = {
        "height": 310,
        "xaxis": {"title": {"text": f"{label(goal_figure(latency))} ({unit})"}} | (LOG_AXIS if wide else {}),
        "yaxis": {"title": {"text": "GPU J per output token" if cost == "energy" else "Output tokens/s"}},
    }
    if limit_s:
        costs = [y for _, y, _ in everything]
        data.append({"x": [scale * limit_s] * 2, "y": [min(costs), max(costs)], "mode": "lines", "name": "SLO"})
        data[-1] |= {"line": {"color": RED, "width": 1.5, "dash": "dash"}, "hoverinfo": "skip"}
    return {"data": data, "layout": layout}
