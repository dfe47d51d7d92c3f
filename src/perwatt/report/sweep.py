"""A sweep's answer, its table and its curves."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from perwatt.records.errors import InputError
from perwatt.records.settings import format_settings
from perwatt.records.sweep_result import Point, SweepComparison, SweepResult
from perwatt.report.charts import BLUE, GREEN, LOG_AXIS, RED, Chart, label
from perwatt.report.compare import target_of
from perwatt.report.screen import Screen
from perwatt.report.tables import goal_value
from perwatt.report.terminal import add_notes
from perwatt.results.read import Saved
from perwatt.wording.phrases import goal_figure, number, seconds, simulated_line
from perwatt.wording.runs import duration_flag
from perwatt.wording.table import Table, Tone

MOST_ROWS = 10  # in the terminal
DOUBTS = ("bad-output", "client-bound", "requests-failed")  # findings that bear on the curve itself
CURVES = ("energy", "ttft_p95", "tpot_p95", "e2e_p95")


def show_sweep(result: SweepResult, folder: Path | None = None) -> None:
    screen = Screen()
    screen.text(capacity_line(result), style="bold")
    for line in answer_lines(result):
        screen.text(line)
    screen.text(simulated_line(result), style="yellow")
    shown = _thinned(result.points, MOST_ROWS)
    screen.table(points_table(result), detail=[point not in shown for point in result.points])
    # The sweep asked for too much on purpose.
    screen.findings(f if f.code in DOUBTS else replace(f, severity="note") for f in result.findings)
    add_notes(screen, result.note_details)
    if folder:
        screen.path("Report", folder / "report.html")
        screen.next(["perwatt", "report", folder, "ANOTHER_SWEEP", "--html", "curves.html"])
    screen.show()


def compare_sweeps(first: Saved, second: Saved) -> SweepComparison | None:
    """None where neither is a sweep."""
    a, b = first.result, second.result
    if not (isinstance(a, SweepResult) and isinstance(b, SweepResult)):
        if lone := [saved.folder for saved in (first, second) if isinstance(saved.result, SweepResult)]:
            raise InputError(f"Only {lone[0]} is a sweep, and a curve can be laid only over another curve.")
        return None
    notes = []
    if a.simulated != b.simulated:
        notes.append("One side is simulated and the other measured, so a difference may be the simulator's error.")
    if first.study and second.study and first.study.workload != second.study.workload:
        notes.append("The workloads or the SLOs differ, so a difference need not come from the server.")
    grown = b.capacity.rate_per_s / a.capacity.rate_per_s - 1 if a.capacity and b.capacity else None
    return SweepComparison(simulated=a.simulated or b.simulated, a=a, b=b, change={"capacity": grown}, notes=notes)


def show_sweeps(comparison: SweepComparison, first: Saved, second: Saved) -> None:
    screen = Screen()
    for name, saved, result in (("A", first, comparison.a), ("B", second, comparison.b)):
        about = "; ".join(filter(None, [target_of(saved), format_settings(result.settings)]))
        screen.text(f"{name} is {saved.folder}{' (simulated)' if result.simulated else ''}: {about}")
        screen.text(capacity_line(result), style="bold", indent=2)
    screen.table(overlay_table(comparison.a, comparison.b))
    screen.items("Notes", comparison.notes)
    screen.show()


def capacity_line(result: SweepResult) -> str:
    if needs_s := result.needs_duration_s:
        return f"Capacity: not known. The runs are too short to reach a steady state: give {duration_flag(needs_s)}."
    has_slo = any(part.slo for part in result.points[0].summary.classes.values())
    inside = "inside the SLOs" if has_slo else "before a queue grows (no SLO was given)"
    if capacity := result.capacity:
        ends = f"{_rate(capacity.low)} to {_rate(capacity.high)}"
        return f"Capacity: {_rate(capacity.rate_per_s)} requests/s {inside}, in a range of {ends}."
    if (first := result.points[0]).shortfall:
        return f"Capacity: under {_rate(first.rate_per_s)} requests/s, the lowest rate tried: {first.shortfall}."
    return f"Capacity: at least {_rate(result.points[-1].rate_per_s)} requests/s {inside}. No higher rate was tried."


def answer_lines(result: SweepResult) -> list[str]:
    """What follows from the capacity."""
    lines = []
    if result.capacity:
        past = next(point for point in result.points if point.shortfall)
        lines.append(f"At {_rate(past.rate_per_s)} requests/s, {past.shortfall}.")
    if result.replicas_needed and result.capacity and result.peak_rate_per_s:
        needed = f"{result.replicas_needed} replica{'s' if result.replicas_needed > 1 else ''}"
        low = result.capacity.low
        careful = math.ceil(result.replicas * result.peak_rate_per_s / low) if low else 0
        doubt = f" ({careful} at the range's low end)" if careful > result.replicas_needed else ""
        lines.append(
            f"The peak of {_rate(result.peak_rate_per_s)} requests/s needs {needed}{doubt}, with none to spare."
        )
    return lines


def points_table(result: SweepResult) -> Table:
    points = result.points
    metered = any(point.summary.energy for point in points)
    rows = []
    for point in points:
        summary, energy = point.summary, point.summary.energy
        cells = [_rate(point.rate_per_s), number(summary.output_tokens_per_s)]
        cells += [seconds(spread.p95) for spread in (summary.ttft_s, summary.tpot_s, summary.e2e_s)]
        if metered:
            cells += [number(energy.mean_power_w if energy else None, "W"), goal_value(summary, "energy").text]
        rows.append([*cells, "too short" if point.needs_duration_s else "over" if point.shortfall else "ok"])
    headers = ["Requests/s", "tokens/s", "TTFT p95", "TPOT p95", "End-to-end p95"]
    tones: list[Tone] = ["" if point.needs_duration_s else "bad" if point.shortfall else "good" for point in points]
    return Table("", [*headers, *(["power", "per token"] if metered else []), ""], rows, tones)


def overlay_table(a: SweepResult, b: SweepResult) -> Table:
    """Each rate that either measured, with the other's cells empty where it did not."""
    sides = [{point.rate_per_s: point for point in _thinned(result.points, MOST_ROWS - 2)} for result in (a, b)]
    metered = any(point.summary.energy for side in sides for point in side.values())
    figures = {"TTFT p95": "ttft_p95", "TPOT p95": "tpot_p95"} | ({"per token": "energy"} if metered else {})
    rows = [
        [
            _rate(rate),
            *(
                goal_value(side[rate].summary, f).text if rate in side else ""
                for f in figures.values()
                for side in sides
            ),
        ]
        for rate in sorted({*sides[0], *sides[1]})
    ]
    return Table("", ["Requests/s", *(f"{side} {name}" for name in figures for side in "AB")], rows)


def curves(results: Mapping[str, SweepResult]) -> Iterator[Chart]:
    """A chart a figure, with a line for each result by its name. A hollow mark is a rate that was too much."""
    for figure in CURVES:
        data = []
        for (name, result), colour in zip(results.items(), (BLUE, GREEN), strict=False):
            shown = [(p, value) for p in result.points if (value := goal_value(p.summary, figure)).value]
            if shown:
                symbols = ["circle-open" if point.shortfall else "circle" for point, _ in shown]
                data.append(
                    {
                        "x": [point.rate_per_s for point, _ in shown],
                        "y": [value.value for _, value in shown],
                        "text": [f"{_rate(point.rate_per_s)} requests/s: {value.text}" for point, value in shown],
                        "name": label(name),
                        "showlegend": bool(name),
                        "mode": "lines+markers",
                        "hoverinfo": "text",
                        "marker": {"color": colour, "symbol": symbols, "size": 9},
                    }
                )
        if data:
            title = "GPU J per output token" if figure == "energy" else f"{goal_figure(figure)} (s)"
            axes = {"xaxis": {"title": {"text": "Requests/s"}}, "yaxis": {"title": {"text": title}} | LOG_AXIS}
            yield {"data": [*data, *_slo_lines(results, figure)], "layout": {"height": 290, **axes}}


def _slo_lines(results: Mapping[str, SweepResult], figure: str) -> list[Chart]:
    points = [point for result in results.values() for point in result.points]
    limits = {part.slo[figure].limit_s for p in points for part in p.summary.classes.values() if figure in part.slo}
    span = [0, max(point.rate_per_s for point in points)]
    line = {"color": RED, "width": 1.5, "dash": "dash"}
    return [{"x": span, "y": [s, s], "mode": "lines", "name": "SLO", "line": line, "hoverinfo": "skip"} for s in limits]


def _thinned(points: list[Point], most: int) -> list[Point]:
    """Without those that lie closest to a neighbour, but with both ends and both sides of the capacity."""
    points = list(points)
    edge = next((place for place, point in enumerate(points) if point.shortfall), 0)
    kept = points[max(edge - 1, 0) : edge + 1]
    while len(points) > most:
        inner = [place for place in range(1, len(points) - 1) if points[place] not in kept]
        del points[min(inner, key=lambda place: points[place + 1].rate_per_s / points[place - 1].rate_per_s)]
    return points


def _rate(per_s: float) -> str:
    return f"{float(f'{per_s:.3g}'):,g}"
