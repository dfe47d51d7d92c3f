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
from perwatt.report.phrases import number
from perwatt.report.progress import PIPED_EVERY_S
from perwatt.report.terminal import say, show_findings, show_table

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
    counts = result.requests
    say(f"{out} has {result.rows_ok:,} ok and {result.rows_failed:,} failed.")
    if counts.ok:
        rates = [(result.requests_per_s, "requests/s"), (result.output_tokens_per_s, "output tokens/s")]
        rates += [(result.joules_per_output_token, "J/token"), (result.gpu_utilization_pct, "% GPU utilisation")]
        shown = ", ".join(number(value, unit).replace(" %", "%") for value, unit in rates if value is not None)
        say(f"This run: {counts.ok:,} ok in {format_seconds(result.duration_s)}, {counts.retries:,} retries, {shown}.")
        rows = [(each.url, f"{each.ok:,}", f"{each.concurrency:,}") for each in result.replicas]
        show_table("", ("Replica", "Ok", "Concurrency"), rows)
    for error in result.errors:
        say(f"{error.count:,} failed with {error.code}, such as {error.example}")
    if result.rows_failed:
        mend = "Once the bad lines are mended, " if any(e.code == "invalid_line" for e in result.errors) else ""
        say(f"{mend}--retry-failed sends the failed ones again.")
    if result.limited_by:
        say(result.limited_by)
    show_findings(result.findings)
