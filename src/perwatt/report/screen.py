"""A command's answer in the terminal. Details are left to --verbose; nothing else is ever left out or cut."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rich.text import Text

from perwatt.records.finding import Finding
from perwatt.report.console import Lines, open_console, output, plain, print_lines, table_lines, wrapped
from perwatt.wording.table import Table

COLUMNS = 100


@dataclass
class _Group:
    """Lines under one head, after a blank line. Without any, the head is not shown either."""

    head: Lines
    body: Lines = field(default_factory=list)


class Screen:
    """Parts are shown in the order in which they are added."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = open_console(stderr=stderr)
        self._width = min(COLUMNS, self._console.width) if self._console.is_terminal else COLUMNS
        self._groups = [_Group([])]
        self._ending: Lines = []
        self._has_more = False
        self._unshown_notes: list[str] = []

    def gap(self, title: str = "") -> None:
        """What follows stands apart, under this title."""
        self._groups.append(_Group(wrapped(plain(title, "bold"), self._width)))

    def text(
        self, text: str | Text | None, style: str = "", indent: int = 0, hang: int = 0, *, detail: bool = False
    ) -> None:
        if text:
            self._add(wrapped(plain(text, style) if isinstance(text, str) else text, self._width, indent, hang), detail)

    def items(self, title: str, items: Iterable[str], *, detail: bool = False) -> None:
        self.gap(title)
        for item in items:
            self.text(item, indent=2, hang=2, detail=detail)

    def table(self, table: Table, *, detail: bool | Sequence[bool] = False) -> None:
        """`detail` is said of the whole table, or of each row."""
        if table.rows:
            head, rows = table_lines(table, self._width)
            self._groups.append(_Group(head))
            for row, is_detail in zip(rows, [detail] * len(rows) if isinstance(detail, bool) else detail, strict=True):
                self._add(row, is_detail)

    def findings(self, findings: Iterable[Finding], notes: Literal["code", "evidence", "whole"] = "code") -> None:
        """Problems come first, and always show whole. `notes` says how much of the others shows without --verbose."""
        self.gap()
        for finding in sorted(findings, key=lambda finding: finding.severity != "problem"):
            problem = finding.severity == "problem"
            shown = "whole" if problem else notes
            doubt = "" if finding.confidence == "certain" else f" ({finding.confidence})"
            label = plain(f"{finding.severity}: {finding.code}{doubt}.", "bold red" if problem else "bold cyan")
            self.text(Text() + label + plain(f" {finding.evidence}"), hang=2, detail=shown == "code")
            self.text(finding.advice, indent=2, detail=shown != "whole")
            if shown == "code":
                self._unshown_notes.append(finding.code)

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
        groups = [*self._groups, _Group([], [*self._more(), *self._ending])]
        lines = [line for group in groups if group.body for line in (Text(), *group.head, *group.body)]
        print_lines(self._console, lines[1:])

    def _add(self, lines: Lines, detail: bool) -> None:
        if detail and not output.verbose:
            self._has_more = True
        else:
            self._groups[-1].body += lines

    def _more(self) -> Lines:
        if not self._has_more:
            return []
        codes = ", ".join(dict.fromkeys(self._unshown_notes))
        return wrapped(
            plain(f"More with --verbose{f' (notes: {codes})' if codes else ''}.", "dim"), self._width, hang=2
        )
