"""Results, findings and plans in the terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console

from perwatt.knobs.catalogue.plan import Plan
from perwatt.records.bench_result import BenchResult
from perwatt.records.finding import Finding
from perwatt.records.settings import format_settings, format_value
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.records.units import format_seconds
from perwatt.report import tables
from perwatt.report.compare import Comparison
from perwatt.report.console import draw_table, heading, open_console, paragraph, plain
from perwatt.report.day import LOST_REDUNDANCY, bill_lines, levels_table
from perwatt.report.phrases import each_setting, goal_line, knob_line, number, simulated_line, verdict_line

VERDICT_STYLES = {
    "improved": "bold green",
    "no-change": "bold",
    "inconclusive": "bold yellow",
    "infeasible": "bold red",
}
MOST_FAULTS_SHOWN = 5


def say(text: str, *, stderr: bool = False) -> None:
    paragraph(open_console(stderr=stderr), text)


def show_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    draw_table(open_console(), tables.Table(title, headers, rows))


def show_findings(findings: Iterable[Finding]) -> None:
    """Problems come before notes."""
    console = open_console()
    for finding in sorted(findings, key=lambda finding: finding.severity != "problem"):
        console.print()
        label = plain(finding.severity, "bold red" if finding.severity == "problem" else "bold cyan")
        doubt = "" if finding.confidence == "certain" else f" ({finding.confidence})"
        paragraph(console, label + plain(f": {finding.code}{doubt}", "not dim"))
        paragraph(console, finding.evidence, indent=2)
        paragraph(console, finding.advice, indent=2)


def show_bench(result: BenchResult, folder: Path | None = None) -> None:
    console = open_console()
    _show_terms(console, result)
    if result.settings:
        paragraph(console, f"Settings: {format_settings(result.settings)}")
    if result.highest_rate_per_s is not None:
        paragraph(console, f"Highest rate within the SLOs: {number(result.highest_rate_per_s, 'requests/s')}", "bold")
    for table in tables.measurement(result):
        draw_table(console, table)
    _show_ending(console, result, folder)


def show_tune(result: TuneResult, folder: Path | None = None) -> None:
    console = open_console()
    paragraph(console, f"Verdict: {result.verdict}", VERDICT_STYLES[result.verdict])
    paragraph(console, verdict_line(result))
    _show_terms(console, result)
    improved = result.verdict == "improved"
    if improved:
        show_list(console, f"Recipe{_place(result.best)}", each_setting(result.best.settings))
    elif result.baseline.summary:
        heading(console, "The baseline stands")
    for line in bill_lines(result):
        paragraph(console, line, indent=2, hang=2)
    if LOST_REDUNDANCY in result.notes:
        paragraph(console, LOST_REDUNDANCY, "yellow", indent=2, hang=2)
    offers = [offer.text for offer in result.offers]
    show_list(console, "With looser limits", offers)
    draw_table(console, levels_table(result))
    if result.usual_level:
        heading(console, f"At the level {result.usual_level}")
    for table in tables.of_tune(result):
        draw_table(console, table)
    if improved:
        paragraph(console, "These figures pool each side's requests; the gain is a mean over pairs of runs.", "dim")
    sends = (f"{name}: {format_value(fields)}" for name, fields in result.contract.items() if fields)
    show_list(console, "Clients must send", sends)
    show_list(console, "Alone and together", (interaction.text for interaction in result.interactions))
    show_list(console, "Knobs", map(knob_line, result.knobs))
    _show_trials(console, result)
    notes = [note for note in result.notes if note not in (*offers, LOST_REDUNDANCY)]
    _show_ending(console, replace(result, notes=notes), folder)


def show_comparison(comparison: Comparison) -> None:
    console, a, b = open_console(), comparison.a, comparison.b
    for name, side in (("A", a), ("B", b)):
        paragraph(console, f"{name} is {side.description}", "yellow" if side.simulated else "")
    show_findings(comparison.findings)
    for table in tables.before_and_after(a.summary, b.summary, ("A", "B"), b.goal):
        draw_table(console, table)
    show_list(console, "Notes", comparison.notes)


def show_plan(plan: Plan, *, goal: str, lines: Sequence[str] = (), stderr: bool = True) -> None:
    console = open_console(stderr=stderr)
    paragraph(console, goal_line(goal))
    if plan.knobs:
        heading(console, "Knobs to try")
    for proposal in plan.knobs:
        values = ", ".join(map(format_value, proposal.values))
        paragraph(console, plain(proposal.knob, "cyan") + plain(f" = {values}", "default"), indent=2)
        if proposal.premise:
            paragraph(console, proposal.premise, "dim", indent=6)
    show_list(console, "First guesses, each tried as one move", map(format_settings, plan.companions))
    show_list(console, "Left out", (f"{left.tip}: {left.why}" for left in plan.left_out))
    console.print()
    for line in lines:
        paragraph(console, line)


def _place(trial: Trial) -> str:
    return f" (on {trial.node})" if trial.node else ""


def _show_terms(console: Console, result: BenchResult | TuneResult) -> None:
    paragraph(console, goal_line(result.goal))
    if simulated := simulated_line(result):
        paragraph(console, simulated, "yellow")


def show_list(console: Console, title: str, items: Iterable[str]) -> None:
    for place, item in enumerate(items):
        if place == 0:
            heading(console, title)
        paragraph(console, item, indent=2, hang=2)


def _show_trials(console: Console, result: TuneResult) -> None:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in result.trials).most_common())
    spent = f"{format_seconds(result.spent_s)}{' of simulated time' if result.simulated else ''}"
    heading(console, f"Trials: {counts or 'none'}, in {spent}")
    faults = [trial for trial in result.trials if trial.status in ("crashed", "bad-output")]
    for trial in faults[:MOST_FAULTS_SHOWN]:
        paragraph(console, f"{trial.status}{_place(trial)}: {format_settings(trial.settings)}", indent=2)
        paragraph(console, trial.reason or "", "dim", indent=4)
    if len(faults) > MOST_FAULTS_SHOWN:
        paragraph(console, f"The report has the other {len(faults) - MOST_FAULTS_SHOWN}.", indent=2)


def _show_ending(console: Console, result: BenchResult | TuneResult, folder: Path | None) -> None:
    show_findings(result.findings)
    show_list(console, "Notes", result.notes)
    if folder:
        console.print()
        for label, path in (("Report", folder / "report.html"), ("Recipe", folder / "recipe")):
            if path.exists():
                console.print(plain(f"{label}: {path}"), soft_wrap=True)
