"""What each knob did, alone and together, and what a limit blocked, in words."""

import math
from collections.abc import Sequence
from functools import partial

from perwatt.analysis.score import lead, to_share
from perwatt.records.metric import Metric
from perwatt.records.reasons import Blocked, Breach, Contrast
from perwatt.records.settings import Settings, format_settings, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import KnobVerdict, Trial
from perwatt.records.units import format_seconds
from perwatt.tune.wording.reasons import IDLE_CAP, reason_text
from perwatt.wording.phrases import change, change_share, goal_figure, in_words, percent

NOTABLE = 0.05  # a change in a class's metric that is worth a word
SLO_MARGIN = 1.01  # so that rounding never suggests an SLO below what was measured


def knob_verdict(
    contrast: Contrast, goal: str, recipe: Settings, unproved: Sequence[str], *, settled: bool
) -> KnobVerdict:
    knob, trial, other = contrast.knob, contrast.trial, contrast.other
    kept, name = knob in recipe, format_settings({knob: trial.settings[knob]})
    fate = "kept, but unproved" if knob in unproved else "kept" if kept else "left out" if settled else "not proved"
    verdict = partial(KnobVerdict, knob=knob, kept=kept, unproved=knob in unproved)
    reason = (trial.reason or "").partition("\n")[0]
    if contrast.idle_cap:
        return verdict(text=f"{name}, {fate}: {IDLE_CAP}.")
    if not (other and other.summary and trial.summary):
        return verdict(text=f"{name}: {trial.status}. {reason}".strip())
    classes = _class_changes(other.summary, trial.summary)
    notable = [
        f"{goal_figure(f'{request_class}.{metric}')} {change(1, 1 + share)}"
        for request_class, changes in classes.items()
        for metric, share in changes.items()
        if share and abs(share) >= NOTABLE and metric != "throughput" and f"{request_class}.{metric}" != goal
    ]
    effect = f"{goal_figure(goal)} {in_words(goal, lead(Metric.parse(goal), other.summary, trial.summary))}"
    where = "in confirmation" if contrast.confirmed else "in the search"
    sentences = [f"{name}, {fate}: {effect}", f"Measured {where}, {_setting(contrast, other, recipe)}"]
    if notable:
        sentences.append(f"Also {', '.join(notable)}")
    if reason and not kept:
        sentences.append(reason if trial.status == "ok" else f"That trial is {trial.status}: {reason}")
    elif kept and other.settings and other.reason:
        sentences.append(f"Without it, {other.reason.splitlines()[0]}")
    first, *rest = (f"{sentence.rstrip('.')}." for sentence in sentences)
    text = " ".join([first, *(sentence[0].upper() + sentence[1:] for sentence in rest)])
    return verdict(text=text, classes=classes)


def near_limit(breach: Breach) -> str:
    """A metric beyond its limit by less than one short run can tell."""
    if breach.slo_s is None:
        seen, limit = in_words(breach.metric, breach.gained), f"a tolerance of {percent(breach.tolerance)}"
    else:
        seen, limit = format_seconds(breach.seen), f"an SLO of {format_seconds(breach.slo_s)}"
    return f"{goal_figure(breach.metric)} is too near its limit for a short run to tell: {seen}, against {limit}"


def blocked_note(blocked: Blocked, goal: str, recipe: Settings, how: str = "", name: str = "") -> str:
    """`how` gives the SLOs that would allow it, in place of a list of them."""
    slos = [breach for breach in blocked.breaches if breach.slo_s is not None]
    needs = [f"an SLO of {format_seconds(SLO_MARGIN * slo.seen)} for {goal_figure(slo.metric)}" for slo in slos]
    if worse := [
        -to_share(Metric.parse(breach.metric), breach.gained or 0) for breach in blocked.breaches if breach not in slos
    ]:
        needs.append(f"a tolerance of {math.ceil(100 * max(worse))}%")
    buys = f"has {goal_figure(goal)} {in_words(goal, blocked.gained)} than the {'recipe' if recipe else 'baseline'}"
    remedy = how or f"It would take {' and '.join(needs)}."
    if how and not slos:
        remedy += f" or allow {needs[0]}."
    name = name or format_settings(blocked.trial.settings)
    return (
        f"{name} {'meets every SLO' if blocked.rescues else buys} (not yet proved), "
        f"but {reason_text(blocked.breaches[0])}. {remedy}"
    )


def _setting(contrast: Contrast, other: Trial, recipe: Settings) -> str:
    """What else was in force where the knob was judged."""
    if contrast.also_changed:
        return f"with {', '.join(contrast.also_changed)} changed too"
    if contrast.trial.settings == recipe:
        return "against the recipe without it"
    places = {"with": without(contrast.trial.settings, contrast.knob, *other.settings), "added to": other.settings}
    return ", ".join(f"{word} {format_settings(part)}" for word, part in places.items() if part) or "alone"


def _class_changes(before: Summary, after: Summary) -> dict[str, dict[str, float | None]]:
    return {
        name: {
            tail: change_share(Metric.parse(tail, name).value(before), Metric.parse(tail, name).value(after))
            for tail in ("ttft_p95", "tpot_p95", "e2e_p95")
        }
        | {"throughput": change_share(was.output_tokens_per_s, after.classes[name].output_tokens_per_s)}
        for name, was in before.classes.items()
    }
