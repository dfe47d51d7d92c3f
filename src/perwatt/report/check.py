"""A check's verdict and figures, for the terminal and for a pull request."""

from perwatt.records.check_result import CheckedFigure, CheckResult
from perwatt.records.units import format_seconds
from perwatt.report.screen import Screen
from perwatt.report.tables import figure_of
from perwatt.wording.phrases import NOT_MEASURED, as_markdown, change, goal_figure, percent, simulated_line
from perwatt.wording.table import Table, Tone

_TONES: dict[str, Tone] = {"worse": "bad", "inconclusive": "", "better": "good", "same": "", "no-worse": ""}


def show_check(result: CheckResult) -> None:
    screen = Screen()
    screen.text(f"Verdict: {result.verdict}", style="bold red" if result.verdict == "worse" else "bold")
    screen.text(_reason(result))
    screen.text(simulated_line(result), style="yellow")
    screen.findings(result.findings)
    screen.items("Notes", result.notes)
    screen.table(_table(result.figures))
    if result.verdict == "worse":
        screen.next("hold the change back, or run `perwatt tune` on the new target.")
    elif result.verdict == "inconclusive":
        screen.next("store longer runs or use a quieter machine. --allow-inconclusive lets this verdict pass.")
    screen.show()


def markdown(result: CheckResult) -> str:
    table = _table(result.figures)
    rows = [
        table.headers,
        ["---", *["---:"] * (len(table.headers) - 1)],
        *([*map(as_markdown, row)] for row in table.rows),
    ]
    remarks = [simulated_line(result), *(f"{f.code}: {f.evidence}" for f in result.findings), *result.notes]
    parts = [
        f"### perwatt check: {result.verdict}",
        as_markdown(_reason(result)),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "\n".join(f"- {as_markdown(remark)}" for remark in remarks if remark),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _reason(result: CheckResult) -> str:
    if result.reason:
        return result.reason
    basis = f"{result.rounds} rounds of runs"
    named = [_name(figure) for figure in result.figures if figure.verdict == result.verdict]
    first = f"{named[0]} and {len(named) - 1} more" if named[1:] else "".join(named)
    if missed := [each for each in result.figures if each.missed_slo_s and each.verdict == result.verdict == "worse"]:
        now, slo = figure_of(missed[0].figure, missed[0].now).text, format_seconds(missed[0].missed_slo_s or 0)
        return f"{_name(missed[0])} is now {now} in {basis}, past the SLO of {slo} that the stored result met."
    if result.verdict == "same":
        return f"No figure came out more than {percent(result.tolerance)} worse than the stored one, in {basis}."
    if result.verdict == "inconclusive":
        return f"{basis} could not settle {first}." if named else "There is no figure to compare."
    return f"Clearly {result.verdict}, by more than {percent(result.tolerance)} in {basis}: {first}."


def _table(figures: list[CheckedFigure]) -> Table:
    rows = [
        (
            _name(each),
            figure_of(each.figure, each.stored).text,
            figure_of(each.figure, each.now).text,
            change(each.stored, each.now),
            NOT_MEASURED if each.low is None or each.high is None else f"{each.low:+.0%} to {each.high:+.0%}",
            f"{each.verdict}, past its SLO" if each.missed_slo_s else each.verdict,
        )
        for each in figures
    ]
    return Table("", ("", "stored", "now", "change", "interval", ""), rows, [_TONES[f.verdict] for f in figures])


def _name(figure: CheckedFigure) -> str:
    return f"{goal_figure(figure.figure)}{f' at {figure.level}' if figure.level else ''}"
