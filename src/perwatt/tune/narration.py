"""A line for each event of a study, for those who watch it."""

from perwatt.analysis.score import lead
from perwatt.records.settings import format_settings
from perwatt.results.journal import Crash, Event, InterimTest, Judged, Measured, Probed
from perwatt.tune.history import History
from perwatt.tune.losses import losses
from perwatt.tune.wording.reasons import IDLE_PACE, reason_text, trial_line
from perwatt.wording.phrases import number

STAGE_LINES = {
    "baseline": "Measuring the baseline.",
    "search": "Searching for better settings.",
    "prune": "Testing which of the leader's changes are needed.",
    "explain": "Measuring the recipe's changes one by one.",
}


def line_for(event: Event, history: History) -> str | None:
    match event:
        case Measured(stage="search") if event.settings:
            line = _trial_line(event, history)
            return f"{line} (simulated)" if history.facts.simulated else line
        case Crash():
            return f"{format_settings(event.settings)}: crashed. {event.reason}".partition("\n")[0]
        case InterimTest():
            recipe = format_settings(event.settings)
            return f"Confirming {recipe} against the baseline on {event.pairs} fresh pairs of runs."
        case Probed():
            rate = number(event.rate_per_s, "requests/s")
            return f"{format_settings(event.settings)} {'holds' if event.held else 'does not hold'} at {rate}."
        case Judged():
            return f"After {event.pairs} pairs, {event.outcome}: {reason_text(event.reason)}"
    return None


def _trial_line(run: Measured, history: History) -> str:
    baseline, goal = history.runs[0], history.goal
    if run.cut:
        return f"{format_settings(run.settings)}: cut short, {reason_text(run.cut)}"
    if run.idle_cap and len(run.settings) == 1:
        return f"{format_settings(run.settings)}: the cap is not binding"
    if run.idle_pace:
        return f"{format_settings(run.settings)}: {IDLE_PACE}"
    broken = (breach for breach in history.breaches(run.summary, baseline.summary) if breach.metric != goal.name)
    fault = losses([run], [baseline], history.study.tolerance) or next(broken, None)
    return trial_line(run.settings, goal.name, lead(goal, baseline.summary, run.summary), fault)
