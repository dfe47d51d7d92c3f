"""What is going on and how long it will take, on stderr: redrawn in a terminal, a line now and then in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from perwatt.records.run import Progress
from perwatt.records.units import format_seconds
from perwatt.report.console import open_console, paragraph, plain
from perwatt.report.listener import Listener
from perwatt.report.phrases import number

PIPED_EVERY_S = 15.0
PIPED_STEP_EVERY_S = 1.0  # a simulated study takes hundreds of steps a second
BAR_CELLS = 16


class LiveProgress(Listener):
    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._clock = console, clock
        self._step = ""
        self._step_began = clock()
        self._printed_at: float | None = None
        self._run: Progress | None = None
        self._budget: tuple[float, float] | None = None  # the seconds left, and when that was so

    def step(self, text: str) -> None:
        self._step, self._step_began, self._run = text, self._clock(), None
        self._print_if_piped(PIPED_STEP_EVERY_S)

    def say(self, text: str) -> None:
        paragraph(self._console, text, hang=2)

    def budget(self, spent_s: float, total_s: float) -> None:
        self._budget = (total_s - spent_s, self._clock())

    def watch(self, progress: Progress) -> bool:
        self._run = progress
        self._print_if_piped(PIPED_EVERY_S)
        return False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        run = self._run
        lines = [plain(" ".join(self._step.split()), "bold")]
        if run and options.max_width >= 70:
            done = round(BAR_CELLS * min(1.0, max(0.0, run.share_done)))
            lines.append(Text.assemble(("#" * done, "green"), ("-" * (BAR_CELLS - done), "dim"), " ", _describe(run)))
        elif run:
            lines.append(Text(_describe(run)))
        lines.append(Text(", ".join([f"{self._clock() - self._step_began:.0f} s on this step", *self._left()]), "dim"))
        yield from lines

    def _left(self) -> list[str]:
        if not self._budget:
            return []
        left_s, at = self._budget
        return [f"at most {format_seconds(max(1, round(left_s - (self._clock() - at))))} left"]

    def _print_if_piped(self, every_s: float) -> None:
        now = self._clock()
        if self._console.is_interactive or (self._printed_at is not None and now - self._printed_at < every_s):
            return
        self._printed_at = now
        self.say(", ".join(filter(None, [self._step, _describe(self._run) if self._run else "", *self._left()])))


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
