"""What is going on and how long it will take, on stderr: one live bar in a terminal, and a line a stage in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from perwatt.records.listener import Listener
from perwatt.records.run import Progress
from perwatt.records.units import format_seconds
from perwatt.report.console import open_console, output, paragraph, plain
from perwatt.wording.phrases import number

PIPED_EVERY_S = 120.0  # A long silence in a log looks like a hang.
BAR_CELLS = 20


class LiveProgress(Listener):
    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._clock = console, clock
        self._step = self._stage = ""
        self._printed_at = clock()
        self._run: Progress | None = None
        self._budget: tuple[float, float, float] | None = None  # the seconds spent and allowed, and when that was so
        self._first_budget: tuple[float, float, float] | None = None

    def step(self, text: str) -> None:
        self._step, self._run = text, None
        if output.verbose and not self._console.is_interactive:
            self.say(self._status())

    def say(self, text: str) -> None:
        self._printed_at = self._clock()
        paragraph(self._console, text, hang=2)

    def stage(self, text: str) -> None:
        if text != self._stage and (output.verbose or not self._console.is_interactive):
            self._say_with_time_left(text)
        self._stage = text

    def trial(self, text: str) -> None:
        if output.verbose:
            self._say_with_time_left(text)

    def _say_with_time_left(self, text: str) -> None:
        self.say(f"[{self._done_and_left()[1]}] {text}" if self._budget else text)

    def budget(self, spent_s: float, total_s: float) -> None:
        self._budget = (spent_s, total_s, self._clock())
        self._first_budget = self._first_budget or self._budget

    def watch(self, progress: Progress) -> bool:
        self._run = progress
        if not self._console.is_interactive and self._clock() - self._printed_at >= PIPED_EVERY_S:
            self.say(self._status())
        return False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        done = round(BAR_CELLS * min(1.0, max(0.0, self._done_and_left()[0])))
        line = Text.assemble(("#" * done, "green"), ("-" * (BAR_CELLS - done), "dim"), " ", plain(self._status()))
        line.truncate(options.max_width, overflow="ellipsis")
        yield line

    def _done_and_left(self) -> tuple[float, str]:
        """Of the study's budget, or else of the one run."""
        if self._budget:
            spent_s, total_s, at_s = self._budget
            # A simulated study spends its budget far faster than the clock runs.
            first_spent_s, _, first_at_s = self._first_budget or self._budget
            speed = max(1.0, (spent_s - first_spent_s) / (at_s - first_at_s)) if at_s > first_at_s else 1.0
            spent_s += self._clock() - at_s
            return spent_s / total_s, f"at most {format_seconds(max(1, round((total_s - spent_s) / speed)))} left"
        if (run := self._run) and run.share_done > 0 and run.elapsed_s > 0:
            return run.share_done, f"{format_seconds(max(1, round(run.elapsed_s * (1 / run.share_done - 1))))} left"
        return 0.0, ""

    def _status(self) -> str:
        parts = [self._done_and_left()[1], " ".join(self._step.split()), _describe(self._run) if self._run else ""]
        return ", ".join(filter(None, parts))


def _describe(run: Progress) -> str:
    if run.elapsed_s <= 0:
        return "warming up"
    parts = [f"{min(1.0, run.share_done):.0%}", f"{run.requests_ok:,} ok"]
    if run.requests_failed:
        parts.append(f"{run.requests_failed:,} failed")
    if run.output_tokens:
        parts.append(number(run.output_tokens / run.elapsed_s, "tokens/s"))
    if run.joules and run.output_tokens:
        parts.append(number(run.joules / run.output_tokens, "J/token"))
    return ", ".join(parts)


@contextmanager
def live_progress() -> Iterator[LiveProgress]:
    console = open_console(stderr=True)
    progress = LiveProgress(console)
    if not console.is_interactive:
        yield progress
        return
    # stdout is left alone: with --json it may be a pipe while stderr is the terminal.
    with Live(progress, console=console, transient=True, refresh_per_second=2, redirect_stdout=False):
        yield progress
