"""A command's answer, in one screen. What does not fit is left to --verbose, which prints it first."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from rich.text import Text

from perwatt.records.finding import Finding
from perwatt.report.console import Lines, open_console, output, plain, print_lines, table_lines, wrapped
from perwatt.wording.table import Table

ROWS, COLUMNS = 25, 100
LONGEST_PART = 4  # lines: no one sentence, such as a crash's cause, may take the screen


class Rank(IntEnum):
    """The order in which parts get their room. They are shown in the order in which they were added."""

    ANSWER = 0
    PROBLEM = 1
    ADVICE = 2
    USEFUL = 3
    SPARE = 4
    DETAIL = 5  # only with --verbose


@dataclass
class _Part:
    lines: Lines
    rank: Rank
    after: "_Part | None" = None  # It makes no sense without that one.
    name: str = ""  # by which it is mentioned if it is left out
    shown: int = 0  # of its lines


@dataclass
class _Group:
    """Parts under one head, after a blank line."""

    head: Lines
    parts: list[_Part] = field(default_factory=list)

    def lines(self, chosen: Iterable[Lines]) -> Lines:
        body = [line for lines in chosen for line in lines]
        return [Text(), *self.head, *body] if body else []


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = open_console(stderr=stderr)
        self._width = min(COLUMNS, self._console.width) if self._console.is_terminal else COLUMNS
        self._groups = [_Group([])]
        self._ending: Lines = []

    def gap(self, title: str = "") -> None:
        """What follows stands apart, under this title."""
        self._groups.append(_Group(wrapped(plain(title, "bold"), self._width)))

    def text(
        self, text: str | Text | None, rank: Rank = Rank.ANSWER, style: str = "", indent: int = 0, hang: int = 0
    ) -> None:
        if text:
            self._add(plain(text, style) if isinstance(text, str) else text, rank, indent, hang)

    def items(self, title: str, items: Iterable[str], rank: Rank) -> None:
        self.gap(title)
        for item in items:
            self._add(plain(item), rank, indent=2, hang=2)

    def table(self, table: Table, rank: Rank | Sequence[Rank]) -> None:
        """With one rank, or one for each row."""
        if table.rows:
            head, rows = table_lines(table, self._width)
            ranks = [rank] * len(rows) if isinstance(rank, Rank) else rank
            self._groups.append(_Group(head, [_Part(*pair) for pair in zip(rows, ranks, strict=True)]))

    def findings(self, findings: Iterable[Finding], notes: Rank = Rank.DETAIL) -> None:
        """Problems come before notes, which get the rank `notes`."""
        self.gap()
        for finding in sorted(findings, key=lambda finding: finding.severity != "problem"):
            problem = finding.severity == "problem"
            doubt = "" if finding.confidence == "certain" else f" ({finding.confidence})"
            label = plain(f"{finding.severity}: {finding.code}{doubt}.", "bold red" if problem else "bold cyan")
            evidence = self._add(
                Text() + label + plain(f" {finding.evidence}"), Rank.PROBLEM if problem else notes, 0, 2
            )
            evidence.name = f"{finding.code}, a problem" if problem else finding.code
            advice = self._add(plain(finding.advice), Rank.ADVICE if problem else max(notes, Rank.SPARE), 2)
            advice.after = evidence

    def path(self, label: str, path: Path) -> None:
        if path.exists():
            self._ending += wrapped(plain(f"{label}: {path}"), self._width, hang=2)

    def next(self, command: str | Sequence[object]) -> None:
        """A sentence, or the words of a command, whose lines are continued so that it can be pasted."""
        if isinstance(command, str):
            self._ending += wrapped(plain(f"Next: {command}", "bold"), self._width, hang=2)
            return
        lines = ["Next:"]
        for word in (shlex.quote(str(word)) for word in command):
            if len(f"{lines[-1]} {word} \\") > self._width and lines != ["Next:"]:
                lines[-1:] = [f"{lines[-1]} \\", " "]
            lines[-1] += f" {word}"
        self._ending += [plain(line, "bold") for line in lines]

    def show(self) -> None:
        parts = [part for group in self._groups for part in group.parts]
        for part in sorted(parts, key=lambda part: part.rank):
            self._fit(part)
            if part.rank == Rank.PROBLEM and not part.shown:
                break  # No note stands where a problem could not.
        if output.verbose:
            left = [g.lines(p.lines for p in g.parts if p.shown < len(p.lines)) for g in self._groups]
            print_lines(self._console, [*(line for lines in left for line in lines), Text()][1:])
        print_lines(self._console, self._lines())

    def _add(self, text: Text, rank: Rank, indent: int, hang: int = 0) -> _Part:
        self._groups[-1].parts.append(part := _Part(wrapped(text, self._width, indent, hang), rank))
        return part

    def _fit(self, part: _Part) -> None:
        if part.rank == Rank.DETAIL or (part.after and not part.after.shown):
            return
        part.shown = min(len(part.lines), LONGEST_PART)
        if len(self._lines()) > ROWS:
            part.shown = 0

    def _lines(self) -> Lines:
        body = [line for group in self._groups for line in group.lines(map(_shown, group.parts))]
        ending = [*self._rest(), *self._ending]
        return [*body, *([Text(), *ending] if ending else [])][1:]

    def _rest(self) -> Lines:
        left = [part for group in self._groups for part in group.parts if part.shown < len(part.lines)]
        if not left or output.verbose:
            return []
        names = ", ".join(dict.fromkeys(part.name for part in left if part.name and not part.shown))
        line = plain(f"More with --verbose{f' (findings: {names})' if names else ''}.", "dim")
        line.truncate(self._width, overflow="ellipsis")
        return [line]


def _shown(part: _Part) -> Lines:
    lines = part.lines[: part.shown]
    if 0 < part.shown < len(part.lines):
        lines[-1] = lines[-1][: len(lines[-1].plain.rpartition(" ")[0].rpartition(" ")[0])] + Text(" ...")
    return lines
