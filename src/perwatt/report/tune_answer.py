"""The answer of `tune`: the verdict, what it saves and costs, any problem, the recipe, and what to run next."""

from collections import Counter
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from perwatt.knobs.families import is_pace
from perwatt.records.metric import Metric
from perwatt.records.settings import format_settings, format_value
from perwatt.records.tune_result import Interaction, Trial, TuneResult
from perwatt.records.units import format_seconds
from perwatt.report import tables
from perwatt.report.console import TONES, plain
from perwatt.report.day import levels_table
from perwatt.report.headline import LEADING_NOTE, headlines, standing_findings
from perwatt.report.screen import Screen
from perwatt.report.terminal import add_before_and_after, add_measurement, add_notes
from perwatt.wording.phrases import (
    LATENCY_NAMES,
    change,
    gain_change,
    goal_line,
    knob_line,
    simulated_line,
    verdict_line,
)
from perwatt.wording.runs import IN_A_NEW_FOLDER
from perwatt.wording.table import Table

NOTABLE_OFFER = 0.03  # beyond the recipe's own gain
TOPIC_WIDTH = len("Capacity: ")
VERDICT_STYLES = {"improved": "bold green", "inconclusive": "bold yellow", "infeasible": "bold red"}


def show_tune(result: TuneResult, folder: Path | None = None) -> None:
    screen, improved = Screen(), result.verdict == "improved"
    notes = [note for note in result.note_details if note.code not in ("offer", LEADING_NOTE)]
    screen.text(f"Verdict: {result.verdict}", style=VERDICT_STYLES.get(result.verdict, "bold"))
    screen.text(next((note.text for note in result.note_details if note.code == LEADING_NOTE), None), style="yellow")
    screen.text(verdict_line(result))
    screen.text(simulated_line(result), style="yellow")
    screen.text(goal_line(result.goal), detail=improved)
    screen.gap()
    for each in headlines(result):
        topic, answer = plain(f"{each.topic}:".ljust(TOPIC_WIDTH), "bold"), plain(f"{each.answer}.", TONES[each.tone])
        screen.text(plain("") + topic + answer + plain(f" {each.detail}"), hang=TOPIC_WIDTH)
    screen.findings(standing_findings(result))
    for note in (note for note in notes if note.importance == "warning"):
        screen.text(plain("") + plain(f"warning: {note.code}.", "bold yellow") + plain(f" {note.text}"), hang=2)
    screen.gap()
    if improved:
        screen.text(
            plain(f"Recipe{_place(result.best)}: ", "bold") + plain(format_settings(result.best.settings), "cyan")
        )
    for name, fields in result.contract.items():
        screen.text(f"Clients must send, for {name}: {format_value(fields)}" if fields else None)
    _add_figures(screen, result)
    if improved and result.interactions and any(map(is_pace, result.best.settings)):
        screen.table(_parts_table(result.interactions[0], result))
    screen.gap()
    offers = sorted(result.offers, key=lambda offer: -offer.gain)
    slower = [offer for offer in offers if not offer.flag]
    for offer in offers:
        notable = not result.gain or offer.gain - result.gain.estimate >= NOTABLE_OFFER
        screen.text(f"Offer: {offer.text}", hang=2, detail=not (notable and (offer.flag or offer is slower[0])))
    screen.gap("Failed trials")
    for trial in (trial for trial in result.trials if trial.status in ("crashed", "bad-output")):
        cause, _, log = (trial.reason or "").partition("\n")
        screen.text(f"{trial.status}{_place(trial)}: {format_settings(trial.settings)}. {cause}", indent=2, hang=2)
        screen.text(log, indent=4, detail=True)
    screen.items("Alone and together", (interaction.text for interaction in result.interactions), detail=True)
    screen.items("Knobs", map(knob_line, result.knobs), detail=improved or bool(result.offers))
    add_notes(screen, [note for note in notes if note.importance != "warning"])
    screen.gap()
    screen.text(_trials_line(result), detail=True)
    if folder:
        screen.path("Report", folder / "report.html")
        if improved:
            screen.path("Diff", folder / "recipe" / "changes.diff")
        screen.next(_next(result, folder))
    screen.show()


def _add_figures(screen: Screen, result: TuneResult) -> None:
    before, after = result.baseline.summary, result.best.summary
    screen.table(levels_table(result))
    if result.levels:
        for table in tables.of_tune(result):
            screen.table(replace(table, title=f"At the level {result.usual_level}. {table.title}"), detail=True)
    elif before and after and result.verdict == "improved":
        key = tables.key_figures(before, after, ("baseline", "recipe"), result.goal)
        # The proof's gain is a mean over pairs, and these figures pool the runs. Two sizes of one gain would confuse.
        if result.gain and key.rows and key.rows[0][-1] != gain_change(result.gain, result.goal):
            key = replace(key, rows=[(*key.rows[0][:-1], "(see verdict)"), *key.rows[1:]])
        add_before_and_after(screen, key, list(tables.of_tune(result)))
    elif before:
        add_measurement(screen, before)


def _parts_table(found: Interaction, result: TuneResult) -> Table:
    """A pace and what makes room for it do little apart, which the recipe alone would not show."""
    lower = Metric.parse(result.goal).lower_is_better
    rows = [
        [
            part.name,
            "not measured" if part.gain is None else change(1, 1 - part.gain if lower else 1 + part.gain),
            *("" if share is None else change(1, 1 + share) for share in part.p95_changes.values()),
        ]
        for part in (found.parts if set(found.knobs) == set(result.best.settings) else ())
    ]
    headers = ["In the search", result.goal, *(f"{LATENCY_NAMES[name]} p95" for name in ("ttft", "tpot", "e2e"))]
    return Table("", headers, rows)


def _next(result: TuneResult, folder: Path) -> str | list[object]:
    recipe = folder / "recipe"
    if result.verdict == "inconclusive":
        out = "a new --out" if IN_A_NEW_FOLDER in result.reason else f"--out {quote(str(folder))}"
        return f"repeat the command as the verdict says, with {out}"
    if result.verdict != "improved":
        best = max(result.offers, key=lambda offer: offer.gain, default=None)
        if best:
            return f"to take the offer, repeat the command with {best.flag or f'--slo {best.slo}'}, and a new --out"
        return ["perwatt", "doctor", folder]
    has_steps = (recipe / "changes.diff").exists() or any(map(is_pace, result.best.settings))
    if has_steps and (recipe / "README.md").exists():
        return ["cat", recipe / "README.md"]
    if (recipe / "gpu.sh").exists():
        return f"sudo sh {quote(str(recipe / 'gpu.sh'))} && sh {quote(str(recipe / 'serve.sh'))}"
    return ["sh", recipe / "serve.sh"]


def _trials_line(result: TuneResult) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in result.trials).most_common())
    spent = f"{format_seconds(result.spent_s)}{' of simulated time' if result.simulated else ''}"
    return f"Trials: {counts or 'none'}, in {spent}"


def _place(trial: Trial) -> str:
    return f" (on {trial.node})" if trial.node else ""
