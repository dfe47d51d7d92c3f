"""A watch in the terminal: a live view, or in a log a line for each change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from perwatt.analysis.energy import JOULES_PER_KWH
from perwatt.records.watch_status import WatchedEngine, WatchedGpu, WatchStatus
from perwatt.report.console import draw_table, open_console, paragraph
from perwatt.wording.phrases import number, seconds
from perwatt.wording.table import Table


@contextmanager
def watch_view() -> Iterator[Callable[[WatchStatus], None]]:
    console = open_console()
    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            sheet = open_console()  # On the live console, each line drawn would bring the last view with it.
            yield lambda status: live.update(_drawn(sheet, status), refresh=True)
        return
    said: dict[str, str] = {}

    def log_changes(status: WatchStatus) -> None:
        news = _news(status)
        for subject in (subject for subject in news if subject not in said):
            paragraph(console, news[subject])
        for subject in (subject for subject in said if subject not in news and subject != "advice"):
            paragraph(console, f"Cleared: {subject}.")
        said.clear()
        said.update(news)

    yield log_changes


def _news(status: WatchStatus) -> dict[str, str]:
    """By subject, so that a figure that moves is not said again."""
    news = {"url": f"Serving {status.url}"} | {note: note for note in status.notes}
    news |= {f"{e.name} is down": f"{e.name} can't be read: {e.fault}." for e in status.engines if e.fault}
    news |= {f"{gpu.uuid} is silent": f"{gpu.uuid} gives no reading." for gpu in status.gpus if gpu.joules is None}
    news |= {f.code: f"problem: {f.code}. {f.evidence}" for f in status.findings if f.severity == "problem"}
    news |= {f"drift in {each.figure}": f"drift: {each.figure}. {each.text}" for each in status.drift if each.drifted}
    return news | ({"advice": status.advice} if status.advice else {})


def _drawn(console: Console, status: WatchStatus) -> Text:
    with console.capture() as capture:
        paragraph(console, _headline(status), "bold")
        if status.estimated_saved_joules is not None:
            paragraph(
                console, f"Saved so far, estimated: {number(status.estimated_saved_joules / JOULES_PER_KWH, 'kWh')}"
            )
        if status.drift and not status.advice:
            paragraph(console, f"As proved: {', '.join(each.figure for each in status.drift)}.", "green")
        if notes := [finding.code for finding in status.findings if finding.severity == "note"]:
            paragraph(console, f"Notes, which `perwatt doctor` explains: {', '.join(dict.fromkeys(notes))}.")
        for line in _news(status).values():
            paragraph(console, line, "red" if line.startswith(("problem", "drift")) else "", hang=2)
        engine_headers = ["Engine", "running", "waiting", "KV cache", "pace", "restarts"]
        draw_table(console, Table("", engine_headers, list(map(_engine_row, status.engines))))
        draw_table(console, Table("", ["GPU", "power W", "SM MHz", "busy", "kWh"], list(map(_gpu_row, status.gpus))))
    return Text.from_ansi(capture.get())


def _headline(status: WatchStatus) -> str:
    if (window := status.window) is None:
        return "Taking the first readings."
    figures = {
        "J/token": window.joules_per_output_token,
        "W": window.power_w,
        "tokens/s": window.output_tokens_per_s,
    }
    parts = [number(value, unit) for unit, value in figures.items() if value is not None]
    parts += [f"{name} {seconds(s)}" for name, s in {"TTFT": window.ttft_s, "TPOT": window.tpot_s}.items() if s]
    return f"Means of the last {seconds(round(window.seconds, 1))}: {', '.join(parts) or 'no source answers'}"


def _engine_row(engine: WatchedEngine) -> list[str]:
    kv_usage = number(engine.kv_usage and round(100 * engine.kv_usage), "%")
    return [
        engine.name,
        *map(number, (engine.running, engine.waiting)),
        kv_usage,
        seconds(engine.pace_s),
        str(engine.restarts),
    ]


def _gpu_row(gpu: WatchedGpu) -> list[str]:
    name = f"{gpu.host} {gpu.uuid if gpu.index is None else gpu.index} {gpu.name.removeprefix('NVIDIA ')}"
    kwh = number(gpu.joules and gpu.joules / JOULES_PER_KWH)
    return [name, number(gpu.power_w), number(gpu.sm_clock_mhz), number(gpu.utilization_pct, "%"), kwh]
