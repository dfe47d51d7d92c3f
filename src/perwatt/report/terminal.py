"""The answers of `bench` and `report`, and a study's plan."""

from collections.abc import Sequence
from pathlib import Path

from perwatt.records.bench_result import BenchResult
from perwatt.records.note import Note
from perwatt.records.plan import Plan
from perwatt.records.settings import format_settings, readable_value
from perwatt.records.summary import Summary
from perwatt.report import tables
from perwatt.report.compare import Comparison
from perwatt.report.console import open_console, output, paragraph, plain
from perwatt.report.screen import Screen
from perwatt.wording.phrases import goal_line, number, simulated_line
from perwatt.wording.table import Table


def say(text: str, *, stderr: bool = False) -> None:
    paragraph(open_console(stderr=stderr), text)


def show_bench(result: BenchResult, folder: Path | None = None) -> None:
    screen = Screen()
    if result.highest_rate_per_s is not None:
        screen.text(f"Highest rate within the SLOs: {number(result.highest_rate_per_s, 'requests/s')}", style="bold")
    screen.text(simulated_line(result), style="yellow")
    screen.text(goal_line(result.goal))
    screen.text(f"Settings: {format_settings(result.settings)}" if result.settings else None)
    add_measurement(screen, result)
    screen.findings(result.findings, notes="evidence")
    add_notes(screen, result.note_details)
    if folder:
        screen.path("Report", folder / "report.html")
        troubled = any(finding.severity == "problem" for finding in result.findings)
        screen.next(["perwatt", "doctor", folder] if troubled else ["perwatt", "tune", folder / "study.json"])
    screen.show()


def add_notes(screen: Screen, notes: Sequence[Note]) -> None:
    screen.gap("Notes")
    for note in notes:
        style = "yellow" if note.importance == "warning" else ""
        screen.text(note.text, style, indent=2, hang=2, detail=note.importance == "detail")


def add_measurement(screen: Screen, summary: Summary) -> None:
    screen.table(tables.totals(summary))
    if len(summary.classes) == 1:
        for table in tables.latencies(summary):
            screen.table(table, detail=[row[0] not in tables.TAIL_NAMES for row in table.rows])
    else:
        screen.table(tables.tails_by_class(summary))
        for table in tables.latencies(summary):
            screen.table(table, detail=True)
    screen.table(tables.slos(summary))
    screen.table(tables.gpus(summary), detail=len(summary.gpus) > 2)
    screen.table(tables.hosts(summary))


def add_before_and_after(screen: Screen, key: Table, whole: Sequence[Table]) -> None:
    """`key` has the metrics that answer the question, and `whole` has every metric."""
    screen.table(key)
    for table in whole:
        screen.table(table, detail=True)


def show_comparison(comparison: Comparison) -> None:
    screen, a, b = Screen(), comparison.a, comparison.b
    for name, side in (("A", a), ("B", b)):
        screen.text(f"{name} is {side.description}", style="yellow" if side.simulated else "")
    screen.findings(comparison.findings)
    sides = (a.summary, b.summary, ("A", "B"), b.goal)
    add_before_and_after(screen, tables.key_figures(*sides), list(tables.before_and_after(*sides)))
    screen.items("Notes", comparison.notes)
    screen.show()


def show_plan(plan: Plan, *, goal: str, lines: Sequence[str], dry_run: bool, stderr: bool = True) -> None:
    """`lines` end with the time that it will take."""
    screen = Screen(stderr=stderr)
    screen.text(goal_line(goal))
    if not dry_run and not output.verbose:
        screen.text(f"Knobs: {', '.join(proposal.knob for proposal in plan.knobs) or 'none'}")
        screen.text(lines[-1] if lines else None)
        screen.show()
        return
    screen.gap("Knobs to try")
    for proposal in plan.knobs:
        values = ", ".join(map(readable_value, proposal.values))
        screen.text(plain(proposal.knob, "cyan") + plain(f" = {values}", "default"), indent=2)
    premises = (f"{proposal.knob}: {proposal.premise}" for proposal in plan.knobs if proposal.premise)
    screen.items("Why", premises, detail=True)
    screen.items("First guesses, each tried as one move", map(format_settings, plan.companions), detail=True)
    screen.items("Left out", (f"{left.tip}: {left.why}" for left in plan.left_out), detail=True)
    screen.gap()
    for line in lines:
        screen.text(line)
    if dry_run:
        screen.next("the same command without --dry-run.")
    screen.show()
