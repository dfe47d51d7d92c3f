"""Power, clock, queue and TTFT over a run's window, one above the other on one time axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from perwatt.analysis.latency import latency_s, measured
from perwatt.records.run import Run
from perwatt.report.charts import AMBER, BLUE, GREEN, GREY, RED, Chart, label

POINTS = 400
MOST_REQUESTS = 600  # of one class in one run
ROW_PIXELS = 135
SYMBOLS = ("circle", "triangle-up", "square", "diamond", "cross")

Trace = dict[str, Any]


def timelines(runs: Mapping[str, Run]) -> Chart | None:
    """`runs` holds one run, or the two to compare. A row that nothing was measured for is left out."""
    colours = (GREY, GREEN) if len(runs) > 1 else (BLUE,)
    rows: list[tuple[str, Callable[[Run], Iterator[Trace]]]] = [
        ("GPU power,<br>total (W)", _power),
        ("SM clock,<br>mean (MHz)", _clock),
        ("Queue: awaiting<br>a first token", lambda run: _requests(run, waiting=True)),
        ("Requests<br>streaming", lambda run: _requests(run, waiting=False)),
        ("TTFT (s)", lambda run: _ttft(run, alone=len(runs) == 1)),
    ]
    data: list[Trace] = []
    titles: list[str] = []
    for title, traces_of in rows:
        traces = [
            {"legendgroup": name, "showlegend": "name" in trace, "yaxis": f"y{len(titles) + 1}"}
            | trace
            | {
                "name": ": ".join(filter(None, [label(name) if len(runs) > 1 else "", trace.get("name")])),
                "line": {"color": colour, "width": 1.6},
                "marker": {"color": colour, "size": 6, "opacity": 0.75} | trace.get("marker", {}),
            }
            for (name, run), colour in zip(runs.items(), colours, strict=False)
            for trace in traces_of(run)
        ]
        data += traces
        titles += [title] if traces else []
    if not titles:
        return None
    for name in runs if len(runs) > 1 else ():
        next((trace for trace in data if trace["legendgroup"] == name), {})["showlegend"] = True
    layout: dict[str, Any] = {
        "height": 100 + ROW_PIXELS * len(titles),
        "xaxis": {"title": {"text": "Seconds since the window opened"}, "anchor": f"y{len(titles)}"},
    }
    for place, title in enumerate(titles):
        top = 1 - place / len(titles)
        domain = [max(0, top - 0.88 / len(titles)), top]
        layout[f"yaxis{place + 1}"] = {"title": {"text": title}, "domain": domain, "rangemode": "tozero"}
    return {"data": data, "layout": layout}


def _grid(run: Run) -> Any:
    return np.linspace(run.window_start_s, run.window_end_s, POINTS)


def _line(run: Run, values: Any) -> Trace:
    times = _grid(run) - run.window_start_s
    return {"x": times.round(3).tolist(), "y": values.round(1).tolist(), "mode": "lines"}


def _total(run: Run, histories: Sequence[Any], field: str) -> Any:
    """Over all GPUs or replicas. None unless each has readings: a part would pass for the whole."""
    total = np.zeros(POINTS)
    for history in histories:
        pairs = [(sample.t_s, value) for sample in history.samples if (value := getattr(sample, field)) is not None]
        if not pairs:
            return None
        times, values = zip(*pairs, strict=True)
        total += np.interp(_grid(run), times, values, left=np.nan, right=np.nan)
    return total if histories and not np.isnan(total).all() else None


def _power(run: Run) -> Iterator[Trace]:
    if (watts := _total(run, run.gpus, "power_w")) is not None:
        yield _line(run, watts)


def _clock(run: Run) -> Iterator[Trace]:
    if (clocks := _total(run, run.gpus, "sm_clock_mhz")) is not None:
        yield _line(run, clocks / len(run.gpus))


def _requests(run: Run, *, waiting: bool) -> Iterator[Trace]:
    """Counted at the client, since an engine's gauges stand still during a long step and miss a router's queue."""
    sent = [request.scheduled_s for request in run.requests]
    ends = [np.inf if request.status == "unfinished" else request.ended_s for request in run.requests]
    firsts = [end if r.first_token_s is None else r.first_token_s for r, end in zip(run.requests, ends, strict=True)]
    entered, left = (
        np.searchsorted(np.sort(t), _grid(run), "right") for t in ((sent, firsts) if waiting else (firsts, ends))
    )
    if sent:
        yield _line(run, entered - left)


def _ttft(run: Run, *, alone: bool) -> Iterator[Trace]:
    for place, name in enumerate(sorted(run.load.classes)):
        waits = [(r.scheduled_s - run.window_start_s, latency_s(r, "ttft")) for r in measured(run, name)]
        points = sorted((at, wait) for at, wait in waits if wait is not None)
        # Thinning keeps the worst of each stretch, since the tail is what this row is for.
        stride = -(-len(points) // MOST_REQUESTS) or 1
        kept = [max(points[at : at + stride], key=lambda point: point[1]) for at in range(0, len(points), stride)]
        marker = {"symbol": SYMBOLS[place % len(SYMBOLS)]}
        if alone:
            marker["color"] = (BLUE, AMBER, GREEN, RED, GREY)[place % 5]
        if kept:
            xs, ys = ([round(value, 4) for value in column] for column in zip(*kept, strict=True))
            title = f"{label(name)}{f', worst TTFT of each {stride}' if stride > 1 else ''}"
            yield {"x": xs, "y": ys, "mode": "markers", "marker": marker, "name": title}
