"""Why a trial, a proof or a study ended as it did, in words."""

import math
from typing import assert_never

from msgspec.structs import replace

from perwatt.records import reasons
from perwatt.records.note import Note
from perwatt.records.reasons import Conclusion, Reason
from perwatt.records.settings import Settings, format_settings
from perwatt.records.units import format_seconds
from perwatt.wording.phrases import gain_line, goal_figure, in_words, percent
from perwatt.wording.runs import IN_A_NEW_FOLDER, duration_flag

IDLE_CAP = "the cap is not binding: it never held a GPU back"
IDLE_PACE = "the pace had no effect: the engine was too busy to rest, or its log says why it refused"
MOST_NAMED = 3


def reason_text(reason: Reason) -> str:
    match reason:
        case str():
            return reason
        case reasons.Breach(metric, seen, gained, slo_s, tolerance):
            if slo_s is not None:
                return f"{goal_figure(metric)} is {format_seconds(seen)}, past its SLO of {format_seconds(slo_s)}"
            worse = in_words(metric, gained)
            return f"{goal_figure(metric)} is {worse} than the baseline's, past the tolerance of {percent(tolerance)}"
        case reasons.Loss(name, lost, sent, usual):
            return f"{lost} of {sent} requests of {name} failed or hung, against {percent(usual)} in the baseline"
        case reasons.Starved(name, share):
            starved = f"{name} was starved: it got {percent(share or 0)} of the baseline's tokens"
            return f"no request of {name} finished" if share is None else starved
        case reasons.Cut():
            return _cut(reason)
        case reasons.Gained(goal, gain):
            return gain_line(gain, goal)
        case reasons.Missed(how, goal, min_gain):
            return {
                "crashed": "it crashed while it was being confirmed",
                "unmeasured": f"too few of its runs gave a {goal_figure(goal)}",
                "too-small": f"on fresh runs it gained less than {percent(min_gain)}",
                "unpaced": f"as it would be deployed, {IDLE_PACE}",
                "behind": "it fell behind on fresh runs",
            }[how]
        case reasons.Rescued(breach, gained):
            text = f"The recipe meets every SLO. Under the baseline, {reason_text(breach)}."
            return f"{text} {reason_text(gained)}" if gained else text
        case reasons.Erratic(figure):
            return f"{goal_figure(figure)} varies too much from run to run to show that it keeps its limit"
        case reasons.TooShort(_, needs_s):
            return f"its runs were too short to reach a steady state, and need {duration_flag(needs_s)}"
    assert_never(reason)


def conclusion_text(conclusion: Conclusion, goal: str, *, simulated: bool = False) -> str:
    match conclusion:
        case reasons.Proved(reason, pairs):
            text = f"{reason_text(reason)} This is from {pairs} fresh pairs of runs, on which every limit held."
            widened = simulated and isinstance(reason, reasons.Gained | reasons.Rescued)
            return f"{text} The interval includes the simulator's own error." if widened else text
        case reasons.Unproved():
            return _unproved(conclusion, goal)
        case reasons.Untried(settings, budget_s):
            names = _named(settings)
            return f"The budget ended before {names} could be tried. Repeat the command with {budget_flag(budget_s)}."
        case reasons.NoGain(0):
            return "There was no setting to try. Name a knob with --knob KNOB=A,B."
        case reasons.NoGain(tried, _, bad) | reasons.Infeasible(tried, _, bad) if bad:
            rejected = f"{_named(bad)} {'was' if len(bad) == 1 else 'were'} rejected for bad output."
            sound = replace(conclusion, tried=tried - len(bad), bad_output=[])
            return f"{rejected} {conclusion_text(sound, goal) if sound.tried else 'Nothing else was tried.'}"
        case reasons.NoGain(tried, min_gain):
            return f"{_none_of(tried)} improved {goal_figure(goal)} by {percent(min_gain)} within the limits."
        case reasons.Infeasible(tried, breach):
            text = f"{_none_of(tried)} met the SLOs within the other limits" if tried else "There was no setting to try"
            return f"{text}. Under the baseline, {reason_text(breach)}." if breach else f"{text}."
        case reasons.TooShort(settings, needs_s):
            return (
                f"The runs are too short for {format_settings(settings) if settings else 'the baseline'} to reach a "
                f"steady state. Repeat the command with {duration_flag(needs_s)}, {IN_A_NEW_FOLDER}."
            )
    assert_never(conclusion)


def _named(settings: list[Settings]) -> str:
    names, rest = ", ".join(map(format_settings, settings[:MOST_NAMED])), settings[MOST_NAMED:]
    return f"{names} and {len(rest)} more" if rest else names


UNCHECKED_CLOCKS = Note(
    "clock-model-unchecked",
    "warning",
    "On this GPU and model, no measurement has checked what the simulator makes of a lower clock or limit.",
)


def skipped_note(knobs: list[str]) -> Note:
    return Note(
        "knobs-skipped",
        "advice",
        f"No start was spent on {', '.join(knobs)}: the simulator, scaled to the measured baseline, sees no gain there "
        "within the limits. To measure a knob all the same, name it with --knob.",
    )


def unproved_note(recipe: Settings, knobs: list[str]) -> Note:
    names = ", ".join(format_settings({knob: recipe[knob]}) for knob in knobs)
    return Note(
        "change-unproved",
        "warning",
        f"Unproved: {names}. The recipe is proved as a whole, but no run has shown that it needs "
        f"{'this change' if len(knobs) == 1 else 'each of these changes'}.",
    )


def untried_note(left: reasons.Untried) -> Note:
    return Note(
        "named-values-untried",
        "advice",
        f"The budget left no room for {_named(left.settings)}, which you named. "
        f"To try them, repeat the command with {budget_flag(left.budget_s)}.",
    )


def passed_over_note(better: reasons.Unproved, goal: str) -> Note:
    return Note(
        "safer-recipe-proved",
        "advice",
        f"{format_settings(better.recipe)} has {goal_figure(goal)} about {in_words(goal, better.gained)} "
        "than the recipe in the search, but may not keep the limits, so the safer one was proved. "
        f"To try it too, repeat the command with {budget_flag(better.budget_s or 0)}.",
    )


def trial_line(settings: Settings, goal: str, gained: float | None, fault: Reason | None) -> str:
    """A first run's result, for those who watch."""
    line = f"{format_settings(settings)}: {goal_figure(goal)} {in_words(goal, gained)}"
    return f"{line}, {'and' if line.endswith('worse') else 'but'} {reason_text(fault)}" if fault else line


def budget_flag(budget_s: float) -> str:
    minutes = math.ceil(budget_s / 60)
    return f"--budget {minutes}m" if minutes < 180 else f"--budget {math.ceil(minutes / 60)}h"


def _cut(cut: reasons.Cut) -> str:
    if cut.metric == "failures":
        return f"{cut.seen:.0f} requests had failed"
    if cut.metric == "throughput":
        return f"throughput was {cut.seen / cut.usual:.0%} of the baseline's"
    seen, usual = format_seconds(cut.seen), format_seconds(cut.usual)
    if cut.metric == "duration":
        return f"it had taken {seen} over what the baseline did in {usual}"
    return f"{goal_figure(cut.metric)} had reached {seen}, against the baseline's {usual}"


def _none_of(tried: int) -> str:
    return f"None of the {tried} settings tried" if tried > 1 else "The one setting tried never"


def _unproved(leader: reasons.Unproved, goal: str) -> str:
    name = format_settings(leader.recipe)
    if leader.reason:
        seen = f"{name} is not proved after {leader.pairs} fresh pairs of runs: {reason_text(leader.reason)}"
    else:
        gained = f"{goal_figure(goal)} about {in_words(goal, leader.gained)}"
        seen = f"{name} leads ({gained}), but the budget ended before it was confirmed"
    if leader.budget_s is None:
        advice = f"Longer runs would tell more than more pairs: give a larger --duration, {IN_A_NEW_FOLDER}"
    else:
        advice = f"About {leader.pairs_needed} pairs should settle it: repeat the command with "
        advice += budget_flag(leader.budget_s)
    return f"{seen.rstrip('.')}. {advice}."
