"""From the journal to `result.json` and the recipe."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from perwatt.deploy.write.recipe import recipe_of
from perwatt.deploy.write.recipe_folder import write_files
from perwatt.doctor.after_run import diagnose_run, findings_after_study
from perwatt.doctor.rules.power_limit import cap_not_binding
from perwatt.engines.command import parse_command
from perwatt.engines.known import spec_of
from perwatt.hardware.gpus import BATCH_SIZE_ERROR
from perwatt.knobs.families import GPU, IDLE_SWITCH, POWER_LIMIT, is_pace
from perwatt.knobs.requests import contract
from perwatt.pace.support import needed_releases
from perwatt.records.finding import Finding
from perwatt.records.metric import ENERGY
from perwatt.records.note import Note, with_notes
from perwatt.records.reasons import Conclusion, TooShort
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, format_settings, settings_key, without
from perwatt.records.tune_result import Capacity, Trial, TuneResult
from perwatt.results.journal import Began, Skipped
from perwatt.tune.bill import freed_gpus, level_results, per_day
from perwatt.tune.budget import TIME_MARGIN, Budget
from perwatt.tune.catalogue.fewer_gpus import replicas_of
from perwatt.tune.catalogue.idle_switch import idle_switch_notes
from perwatt.tune.day import usual_only
from perwatt.tune.flat.offers import speedup_offers
from perwatt.tune.gate import gate_notes, recipe_notes
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.offers import gain_of, offers_of
from perwatt.tune.proof import parts
from perwatt.tune.proof.confirm import pairs_of, pooled
from perwatt.tune.proof.headroom import headroom
from perwatt.tune.proof.idle_switch import saved_at_rest
from perwatt.tune.proof.sizing import MIN_PAIRS, search_time_s
from perwatt.tune.proof.unproved import unproved_changes
from perwatt.tune.proof.verdict import conclude, passed_over, untried
from perwatt.tune.space import Space
from perwatt.tune.trials import trials_of
from perwatt.tune.wording.day import LOST_REDUNDANCY, headroom_finding, headroom_note, mostly_idle_note
from perwatt.tune.wording.knob_effects import knob_verdict
from perwatt.tune.wording.parts import interaction
from perwatt.tune.wording.reasons import (
    IDLE_PACE,
    UNCHECKED_CLOCKS,
    budget_flag,
    conclusion_text,
    passed_over_note,
    skipped_note,
    unproved_note,
    untried_note,
)
from perwatt.wording.runs import longer_duration_advice
from perwatt.wording.traffic import traffic_notes

NO_BASELINE = "the budget ended before the baseline was measured"
MOSTLY_IDLE = 0.6  # of a day's energy


def result_of(history: History, budget: Budget, notes: list[Note], other_trials: Mapping[str, Trial]) -> TuneResult:
    facts, won, notes = _facts(history), history.winner, [*notes, *_skipped(history), *history.facts.notes]
    result = partial(
        TuneResult,
        simulated=facts.simulated,
        goal=history.goal.name,
        gain=won.gain if won else None,
        profile_grade=facts.profile_grade,
        spent_s=history.events[-1].spent_s if history.events else 0.0,
    )
    if not history.runs:
        cut = Trial(settings={}, status="cut-short", reason=NO_BASELINE, summary=None)
        advice = budget_flag(budget.suggested_s((2 + 2 * MIN_PAIRS) * budget.trial_s))
        reason = f"{NO_BASELINE.capitalize()}. Repeat the command with {advice}."
        return with_notes(result(verdict="inconclusive", reason=reason, baseline=cut, best=cut, trials=[cut]), notes)
    surrogate, recipe = Surrogate(history), won.settings if won else {}
    at_levels = trials_of(surrogate)
    searched = {
        key: replace(trial, summary=usual_only(trial.summary) if trial.summary else None)
        for key, trial in at_levels.items()
    }
    trials = dict(searched)
    if won:  # Before and after are the confirmation's runs: the search's flatter the setting that they picked.
        pairs = pairs_of(history, recipe)[: won.pairs]
        for side, (settings, summary) in enumerate(zip(({}, recipe), pooled(history, pairs), strict=True)):
            key = settings_key(settings)
            trials[key] = replace(trials[key], summary=usual_only(summary), runs=[pair[side].file for pair in pairs])
    changes: list[Settings] = [{knob: value} for trial in trials.values() for knob, value in trial.settings.items()]
    all_lanes = {**other_trials, **at_levels}
    verdict, conclusion = conclude(surrogate, budget, all_lanes)
    baseline, best = trials[settings_key({})], trials[settings_key(recipe)]
    together = parts.combinations(surrogate, at_levels, recipe)
    unchanged = at_levels[settings_key({})].summary or history.baseline
    gain = partial(gain_of, history, baseline=unchanged)
    contrasts = parts.contrasts(surrogate, searched, baseline, best)
    unproved, settled = unproved_changes(surrogate, recipe), verdict != "inconclusive"
    unproved = [knob for knob in unproved if knob != IDLE_SWITCH or not saved_at_rest(history, recipe)]
    knobs = [knob_verdict(each, history.goal.name, recipe, unproved, settled=settled) for each in contrasts]
    offers, on_offers = offers_of(surrogate, at_levels, recipe)
    with_consent, asking = speedup_offers(history, recipe, won.gain.estimate if won and won.gain else 0.0)
    better = passed_over(surrogate, budget)
    found = result(
        verdict=verdict,
        reason=conclusion_text(conclusion, history.goal.name, simulated=facts.simulated),
        findings=[_agreeing(finding, conclusion) for finding in _findings(history, facts, baseline, best)],
        baseline=baseline,
        best=best,
        trials=[*trials.values(), *(trial for key, trial in other_trials.items() if key not in trials)],
        interactions=[interaction(history.goal.name, unchanged, *each, gain) for each in together],
        contract=contract(recipe, facts),
        knobs=sorted(knobs, key=lambda knob: not knob.kept),
        offers=[*offers, *with_consent],
    )
    notes = [
        *([passed_over_note(better, history.goal.name)] if better else []),
        *on_offers,
        *asking,
        *([unproved_note(recipe, unproved)] if unproved else []),
        *_doubts(surrogate, budget, all_lanes, recipe),
        *_unpaced(history),
        *idle_switch_notes(recipe),
        *_unknown_version(facts, recipe),
        *_never_started(history.space, {**other_trials, **searched}),
        *recipe_notes(history.load, best, trials.values(), facts),
        *_unchecked_text(changes, recipe, facts),
        *notes,
        *traffic_notes(history.study),
    ]
    return _for_the_day(history, facts, with_notes(found, notes))


def _for_the_day(history: History, facts: RigFacts, result: TuneResult) -> TuneResult:
    won, recipe, day = history.winner, result.best.settings, history.day
    pairs = pairs_of(history, recipe)[: won.pairs] if won else [(history.runs[0], history.runs[0])]
    room = headroom(history, recipe) if history.goal == ENERGY and (won or day) else None
    levels = level_results(history, [pair[0] for pair in pairs], [pair[1] for pair in pairs], room)
    findings, notes, capacity = list(result.findings), list(result.note_details), None
    if room and room.held_per_s and room.baseline_per_s:
        capacity = Capacity(baseline_per_s=room.baseline_per_s, best_per_s=room.held_per_s, peak_per_s=room.peak_per_s)
    elif room and won:
        notes.append(headroom_note(room))
    if room and won and room.too_little:
        findings.append(headroom_finding(room, history.study.headroom))
    if replicas_of(recipe, facts) == 1 < replicas_of({}, facts):
        notes.insert(0, LOST_REDUNDANCY)
    freed = freed_gpus(facts, recipe)
    bill = per_day(history, levels, result.baseline, result.best, len(freed))
    if bill and (bill.idle_kwh or 0) > MOSTLY_IDLE * bill.baseline_kwh and history.goal == ENERGY:
        notes.insert(0, mostly_idle_note(bill, recipe))
    return replace(
        with_notes(result, notes),
        levels=levels,
        usual_level=day.usual if day else None,
        timeline=day.timeline if day else None,
        per_day=bill,
        capacity=capacity,
        freed_gpus=freed,
        findings=findings,
    )


def write_recipe(history: History, result: TuneResult, folder: Path) -> TuneResult:
    """Write the files of `best`, which is the baseline unless it was beaten. Returns the result with notes on them."""
    facts, settings = _facts(history), result.best.settings
    unsent = settings_key(parts.without_priorities(settings))
    not_sent = next((trial.summary for trial in result.trials if settings_key(trial.settings) == unsent), None)
    recipe = recipe_of(replace(history.study, goal=history.goal.name), facts, result, not_sent)
    on_files = [*write_files(folder / "recipe", recipe.files), *recipe.notes]
    return with_notes(result, [*(Note("recipe-file", "warning", text) for text in on_files), *result.note_details])


def _facts(history: History) -> RigFacts:
    """A resume that starts no engine knows the version and the model only from the journal."""
    facts = history.facts
    for began in history.all(Began):
        known = {name: getattr(began.facts, name) for name in ("version", "model") if getattr(facts, name) is None}
        facts = replace(facts, **known, gpus=facts.gpus or began.facts.gpus)
    return facts


def _findings(history: History, facts: RigFacts, baseline: Trial, best: Trial) -> list[Finding]:
    def diagnosed(trial: Trial) -> list[Finding]:
        measured = next(run for run in history.runs if run.file == trial.runs[0])
        return diagnose_run(history.read_run(measured.file), usual_only(measured.summary), facts, trial.settings)

    tried = {knob for run in history.runs for knob in run.settings}
    findings = findings_after_study(diagnosed(best), diagnosed(baseline) if best.settings else None, tried)
    found = {(finding.code, finding.evidence): finding for finding in findings}
    # Beside settings that were not kept, an idle cap says nothing of the user's GPU.
    beside = [settings_key(settings) for settings in ({}, best.settings)]
    capped = [run for run in history.runs if run.idle_cap]
    if idle := [run for run in capped if settings_key(without(run.settings, POWER_LIMIT)) in beside]:
        plainest = min(idle, key=lambda run: (len(run.settings), run.settings[POWER_LIMIT]))
        if cap := cap_not_binding([history.read_run(plainest.file)], plainest.settings[POWER_LIMIT]):
            under = f"With {format_settings(plainest.settings)}: " if len(plainest.settings) > 1 else ""
            found[cap.code, cap.evidence] = replace(cap, evidence=under + cap.evidence)
    return list(found.values())


def _unchecked_text(changes: list[Settings], recipe: Settings, facts: RigFacts) -> list[Note]:
    """A knob that was tried and left out is no warning to whoever deploys the recipe."""
    return [
        note if change.keys() <= recipe.keys() else replace(note, importance="detail")
        for change in changes
        for note in gate_notes(change, facts)
    ]


def _agreeing(finding: Finding, conclusion: Conclusion) -> Finding:
    """A finding knows only its own run. The verdict's duration also allows for the paces that will be tried."""
    if finding.code == "too-short" and isinstance(conclusion, TooShort):
        return replace(finding, advice=longer_duration_advice(conclusion.needs_duration_s))
    return finding


def _doubts(surrogate: Surrogate, budget: Budget, trials: Mapping[str, Trial], recipe: Settings) -> list[Note]:
    """What a win may hide: values that the user named and that had no run, and a clock that rests on other GPUs."""
    history, notes = surrogate.history, []
    left = untried(surrogate, budget, trials) if recipe and history.study.knobs else None
    if left and search_time_s(surrogate, budget)[0] < TIME_MARGIN * budget.trial_s:
        notes.append(untried_note(left))
    if any(map(GPU.owns, recipe)) and history.facts.gain_errors.get(GPU.name) == BATCH_SIZE_ERROR:
        notes.append(UNCHECKED_CLOCKS)
    return notes


def _skipped(history: History) -> list[Note]:
    """The knobs that had no trial because the simulator sees no gain in them."""
    skipped = history.last(Skipped)
    knobs = [knob for knob in skipped.knobs if knob in history.untried_knobs()] if skipped else []
    return [skipped_note(knobs)] if knobs else []


def _unpaced(history: History) -> list[Note]:
    facts = history.facts
    if facts.pace_obstacle and history.goal == ENERGY and spec_of(facts.engine).pacing:
        return [Note("not-paceable", "warning", f"No pace was tried. {facts.pace_obstacle}")]
    paced = [run for run in history.runs if any(map(is_pace, run.settings))]
    return (
        [Note("pace-idle", "warning", f"In every trial that had one, {IDLE_PACE}.")]
        if paced and all(run.idle_pace for run in paced)
        else []
    )


def _unknown_version(facts: RigFacts, recipe: Settings) -> list[Note]:
    """A real trial shows whether an image can be paced. A simulated one takes it on trust."""
    docker = parse_command(facts.command, facts.engine).docker if facts.simulated and facts.command else None
    if not docker or docker.is_engines_own or not any(map(is_pace, recipe)):
        return []
    text = (
        f"The image's tag does not show the engine's version. Pacing needs {needed_releases()}: "
        "an older one runs at full speed, and saves nothing."
    )
    return [Note("version-unknown", "warning", text)]


def _never_started(space: Space, trials: Mapping[str, Trial]) -> list[Note]:
    untried = space.untried(trial.settings for trial in trials.values())
    refused = [({knob: value}, space.refusal({knob: value})) for knob, values in untried.items() for value in values]
    notes = [
        Note("setting-refused", "advice", f"{format_settings(one)} was never started. {why}")
        for one, why in refused
        if why
    ]
    if left := [format_settings(one) for one, why in refused if not why]:
        notes.append(Note("not-tried", "detail", f"Not tried, for lack of time or of promise: {', '.join(left)}."))
    return notes
