"""From the journal to `result.json` and the recipe."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from perwatt.analysis.gpu_checks import cap_not_binding
from perwatt.deploy.recipe import recipe_of
from perwatt.doctor.after_run import diagnose_run
from perwatt.knobs.families import POWER_LIMIT
from perwatt.knobs.requests import contract
from perwatt.records.finding import Finding
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, format_settings, settings_key, without
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.report.folder import RECIPE_FILES
from perwatt.report.parts import blocked_note, interaction, knob_verdict
from perwatt.report.reasons import budget_flag, conclusion_text, passed_over_note
from perwatt.system.files import write_file
from perwatt.tune.gate import gate_notes
from perwatt.tune.journal import Began
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof import parts
from perwatt.tune.proof.budget import FEWEST_PAIRS
from perwatt.tune.proof.confirm import pairs_of, pooled
from perwatt.tune.proof.verdict import conclude, passed_over
from perwatt.tune.runner import TrialRunner
from perwatt.tune.trials import trials_of

NO_BASELINE = "the budget ended before the baseline was measured"


def result_of(runner: TrialRunner, space: Space, notes: list[str], elsewhere: Mapping[str, Trial]) -> TuneResult:
    facts, won = _facts(runner), runner.winner
    result = partial(
        TuneResult,
        simulated=facts.simulated,
        goal=runner.goal,
        gain=won.gain if won else None,
        profile_grade=facts.profile_grade,
        spent_s=runner.journal.spent_s,
    )
    if not runner.runs:
        cut = Trial(settings={}, status="cut-short", reason=NO_BASELINE, summary=None)
        advice = budget_flag(runner.budget_for((2 + 2 * FEWEST_PAIRS) * runner.trial_s))
        reason = f"{NO_BASELINE.capitalize()}. Repeat the command with {advice}."
        return result(verdict="inconclusive", reason=reason, baseline=cut, best=cut, trials=[cut], notes=notes)
    surrogate = Surrogate(runner, space)
    searched = trials_of(surrogate)
    trials, recipe = dict(searched), won.settings if won else {}
    if won:  # Before and after are the confirmation's runs: the search's flatter the setting that they picked.
        pairs = pairs_of(runner, recipe)[: won.pairs]
        for side, (settings, summary) in enumerate(zip(({}, recipe), pooled(runner, pairs), strict=True)):
            key = settings_key(settings)
            trials[key] = replace(trials[key], summary=summary, runs=[pair[side].file for pair in pairs])
    changes = [{knob: value} for trial in trials.values() for knob, value in trial.settings.items()]
    verdict, conclusion = conclude(surrogate, {**elsewhere, **searched})
    baseline, best = trials[settings_key({})], trials[settings_key(recipe)]
    together = parts.combinations(surrogate, searched, recipe)
    contrasts = parts.contrasts(surrogate, searched, baseline, best)
    knobs = [knob_verdict(each, runner.goal, recipe, settled=verdict != "inconclusive") for each in contrasts]
    return result(
        verdict=verdict,
        reason=conclusion_text(conclusion, runner.goal),
        findings=_findings(runner, facts, baseline, best),
        baseline=baseline,
        best=best,
        trials=[*trials.values(), *(trial for key, trial in elsewhere.items() if key not in trials)],
        interactions=[interaction(runner.goal, searched[settings_key({})], *each) for each in together],
        contract=contract(recipe, facts.priorities),
        knobs=sorted(knobs, key=lambda knob: not knob.kept),
        notes=[
            *_forgone(surrogate, searched, recipe),
            *_never_started(space, {**elsewhere, **searched}),
            *dict.fromkeys(note for one in changes for note in gate_notes(runner.study, one, facts)),
            *notes,
        ],
    )


def write_recipe(runner: TrialRunner, result: TuneResult) -> None:
    """The files of `best`, which is the baseline unless it was beaten."""
    facts, settings = _facts(runner), result.best.settings
    unsent = settings_key(parts.unsent(settings))
    not_sent = next((trial.summary for trial in result.trials if settings_key(trial.settings) == unsent), None)
    files = recipe_of(replace(runner.study, goal=runner.goal), facts, result.best, not_sent)
    for name in dict.fromkeys((*RECIPE_FILES, *files)):
        path = runner.journal.folder / "recipe" / name
        if text := files.get(name):
            write_file(path, text, executable=name.endswith(".sh"))
        else:
            path.unlink(missing_ok=True)  # of an earlier winner


def _facts(runner: TrialRunner) -> RigFacts:
    """A resume that starts no engine knows the version and the model only from the journal."""
    facts = runner.rig.facts
    for began in runner.journal.all(Began):
        known = {name: getattr(began.facts, name) for name in ("version", "model") if getattr(facts, name) is None}
        facts = replace(facts, **known, cards=facts.cards or began.facts.cards)
    return facts


def _findings(runner: TrialRunner, facts: RigFacts, baseline: Trial, best: Trial) -> list[Finding]:
    found: dict[tuple[str, str], Finding] = {}
    for trial in [best, baseline] if best.settings else [baseline]:
        measured = next(run for run in runner.runs if run.file == trial.runs[0])
        known = {code for code, _ in found}
        for finding in diagnose_run(runner.journal.run(measured), measured.summary, facts, trial.settings):
            under = "" if not best.settings else "With the recipe: " if trial is best else "Under the baseline: "
            if finding.code not in known:
                found[finding.code, finding.evidence] = replace(finding, evidence=under + finding.evidence)
    # Beside settings that were not kept, an idle cap says nothing of the user's card.
    beside = [settings_key(settings) for settings in ({}, best.settings)]
    capped = [run for run in runner.runs if run.idle_cap]
    if idle := [run for run in capped if settings_key(without(run.settings, POWER_LIMIT)) in beside]:
        plainest = min(idle, key=lambda run: (len(run.settings), run.settings[POWER_LIMIT]))
        if cap := cap_not_binding([runner.journal.run(plainest)], plainest.settings[POWER_LIMIT]):
            under = f"With {format_settings(plainest.settings)}: " if len(plainest.settings) > 1 else ""
            found[cap.code, cap.evidence] = replace(cap, evidence=under + cap.evidence)
    return list(found.values())


def _forgone(surrogate: Surrogate, trials: Mapping[str, Trial], recipe: Settings) -> list[str]:
    """What more time would buy, and what relaxing a limit would: the nearest to passing, and the best."""
    goal, better = surrogate.runner.goal, passed_over(surrogate)
    notes = [passed_over_note(better, goal)] if better else []
    if blocked := parts.blocked(surrogate, trials, recipe):
        best = max(blocked, key=lambda each: (each.rescues, each.gained))
        notes += dict.fromkeys(blocked_note(each, goal, recipe) for each in (blocked[0], best))
    return notes


def _never_started(space: Space, trials: Mapping[str, Trial]) -> list[str]:
    untried = space.untried(trial.settings for trial in trials.values())
    refused = [({knob: value}, space.refusal({knob: value})) for knob, values in untried.items() for value in values]
    notes = [f"{format_settings(one)} was never started. {why}" for one, why in refused if why]
    if left := [format_settings(one) for one, why in refused if not why]:
        notes.append(f"Not tried, for lack of time or of promise: {', '.join(left)}.")
    return notes
