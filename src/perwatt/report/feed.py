"""A batch job in the terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.live import Live

from perwatt.feed.run import FeedResult
from perwatt.records.units import format_seconds
from perwatt.report.console import open_console, paragraph, plain
from perwatt.report.progress import PIPED_EVERY_S
from perwatt.report.screen import Screen
from perwatt.wording.phrases import number
from perwatt.wording.table import Table

Show = Callable[[str], None]


@contextmanager
def progress_line() -> Iterator[tuple[Show, Show]]:
    """For stderr: how to print a line that stays, and how to show progress, which a pipe gets only now and then."""
    console = open_console(stderr=True)
    stays = partial(paragraph, console)
    if console.is_interactive:
        with Live("", console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
            yield stays, lambda text: live.update(plain(text), refresh=True)
        return
    next_s, gap_s = 0.0, 2.0

    def now_and_then(text: str) -> None:
        nonlocal next_s, gap_s
        if time.monotonic() >= next_s:
            next_s, gap_s = time.monotonic() + gap_s, min(2 * gap_s, PIPED_EVERY_S)
            stays(text)

    yield stays, now_and_then


def show_feed(result: FeedResult, out: Path) -> None:
    screen, counts = Screen(), result.requests
    screen.text(f"{out} has {result.rows_ok:,} ok and {result.rows_failed:,} failed.")
    if counts.ok:
        rates = [(result.requests_per_s, "requests/s"), (result.output_tokens_per_s, "output tokens/s")]
        rates += [(result.joules_per_output_token, "J/token"), (result.gpu_utilization_pct, "% GPU utilisation")]
        shown = ", ".join(number(value, unit).replace(" %", "%") for value, unit in rates if value is not None)
        screen.text(
            f"This run: {counts.ok:,} ok in {format_seconds(result.duration_s)}, {counts.retries:,} retries, {shown}."
        )
        rows = [(each.url, f"{each.ok:,}", f"{each.concurrency:,}") for each in result.replicas]
        screen.table(Table("", ("Replica", "Ok", "Concurrency"), rows), detail=len(rows) == 1)
    screen.gap()
    for error in result.errors:
        screen.text(f"{error.count:,} failed with {error.code}, such as {error.example}")
    if result.rows_failed:
        mend = "once the bad lines are fixed, " if any(e.code == "invalid_line" for e in result.errors) else ""
        screen.next(f"{mend}--retry-failed sends the failed ones again.")
    screen.text(result.limited_by)
    screen.findings(result.findings, notes="evidence")
    screen.show()
