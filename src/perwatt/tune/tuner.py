"""The loop of a study: the baseline, the search, pruning, the proof, and the runs that explain the winner.

Every decision is a pure function of a History and a Budget. This loop asks those functions what to do next, and has
the runner do it on the rig.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from perwatt.analysis.capacity import shortfall
from perwatt.analysis.settling import needed_duration_s
from perwatt.host.files import write_json
from perwatt.knobs.families import needs_restart
from perwatt.records.errors import OutOfTime
from perwatt.records.listener import Listener
from perwatt.records.note import Note
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import Study
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.records.units import format_seconds
from perwatt.results.journal import Ended, InterimTest, Journal, Judged, Probed, Skipped
from perwatt.rigs.protocol import Rig
from perwatt.tune.budget import Budget
from perwatt.tune.estimate import estimate
from perwatt.tune.history import History
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.prior import Forecasts
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.open_budget import grown_budget_s, opening_budget_s
from perwatt.tune.proof.confirm import judge, next_proof_run, open_test, plan_interim_test, shortened_test
from perwatt.tune.proof.headroom import Probe, headroom_probe, next_probe
from perwatt.tune.proof.idle_switch import with_idle_switch
from perwatt.tune.proof.parts import next_part
from perwatt.tune.proof.prune import pruned, pruning_repeat, pruning_trial, removal_order
from perwatt.tune.proof.sizing import next_to_prove, proof_s
from perwatt.tune.propose import propose, skipped_on_forecast
from perwatt.tune.result import result_of, write_recipe
from perwatt.tune.runner import ONLY_LANE, Lane, TrialRunner
from perwatt.tune.search.guide import Guide
from perwatt.tune.search.simulator import fit_simulator
from perwatt.tune.search.state import ALONE, Choice, OtherLanes
from perwatt.tune.setup import open_history
from perwatt.tune.wording.day import day_notes
from perwatt.tune.wording.outlook import outlook_lines

GATE_SHARE = 0.03  # A trial's text is checked at once only if that takes less than this share of the time left.
GUIDED = "The simulator, scaled to the runs so far, orders the trials."
UNGUIDED = "The runs contradict the simulator, so it is set aside."


class Tuner:
    """Making one starts nothing and writes nothing. The caller must hold the folder: see `study_folder.claimed`.

    `run` is the whole study. The steps that measure are public for `side_by_side`, and raise OutOfTime.
    """

    def __init__(self, study: Study, rig: Rig, folder: Path, lane: Lane = ONLY_LANE) -> None:
        journal = Journal(folder, lane.name)
        history, self._notes = open_history(study, rig.facts, journal)
        self._runner, self._folder = TrialRunner(history, rig, journal, lane), folder
        self._budget_grows = study.budget_s is None and rig.facts.simulated
        if self._budget_grows:
            self._runner.extend_budget(opening_budget_s(journal))
        self._forecasts: Forecasts | None = None  # those behind the latest proposal

    @property
    def history(self) -> History:
        return self._runner.history

    @property
    def budget(self) -> Budget:
        return self._runner.budget

    @property
    def notes(self) -> list[Note]:
        history = self.history
        return [*self._notes, *day_notes(history.study, history.goal.name, history.day)]

    @property
    def has_ended(self) -> bool:
        """A study that has ended goes on only with a larger budget."""
        return any(ended.budget_s >= self.history.budget_s for ended in self.history.all(Ended))

    def outlook(self, other_lanes: OtherLanes = ALONE) -> list[str]:
        """What the study will take, in sentences."""
        return outlook_lines(estimate(self.budget, other_lanes))

    def report_to(self, listener: Listener) -> None:
        self._runner.report_to(listener)

    def run(self, listener: Listener | None = None) -> TuneResult:
        self.report_to(listener or Listener())
        began_s = time.monotonic()
        while not self.has_ended:
            with suppress(OutOfTime):
                self.begin()
                self.finish()
            if self._budget_grows and (budget_s := grown_budget_s(self.budget, time.monotonic() - began_s)):
                self._runner.say(f"The verdict is not settled, so the budget grows to {format_seconds(budget_s)}.")
                self._runner.extend_budget(budget_s)
            else:
                if self._budget_grows and self.history.winner and self.history.plan.paces:
                    # Its parts and its capacity are much of the answer, and they cost little real time.
                    self._runner.extend_budget(2 * self.history.budget_s)
                    with suppress(OutOfTime):
                        self._explain()
                self.end()
        return self.write(self.result())

    def begin(self) -> None:
        """Measure the baseline, unless that has been done."""
        if not self.history.runs:
            self._runner.measure({}, "baseline")
        self._runner.check_text({})

    def next_trial(self, other_lanes: OtherLanes = ALONE) -> Choice:
        if self.history.baseline_too_short:
            return None
        was_guided = self._forecasts is not None
        self._forecasts = self._guide.forecasts(self.history, self.budget) if self._guide else None
        if was_guided != (self._forecasts is not None):
            self._runner.say(UNGUIDED if was_guided else GUIDED)
        return propose(self.history, self.budget, self._forecasts, other_lanes)

    def try_out(self, settings: Settings) -> None:
        """One trial of the search."""
        run, budget = self._runner.measure(settings, "search"), self.budget
        # The engine is up now, so a check is cheap. Where it generates slowly, only the recipe's text is checked.
        if run and not run.cut and budget.gate_s(settings) <= GATE_SHARE * budget.left_s:
            self._runner.check_text(settings)

    def finish(self, other_lanes: OtherLanes = ALONE) -> None:
        """Search, prune and test until a recipe wins or none is left. Then measure its headroom and its parts."""
        if self.history.baseline_too_short:
            return
        # A win ends the study, until a larger budget lets it look for a better one.
        while not ((won := self.history.winner) and won.budget_s >= self.history.budget_s):
            if (test := open_test(self.history) or self._plan_next_test(other_lanes)) is None:
                break
            self._run_interim_test(test)
        self._explain()

    def _explain(self) -> None:
        while probe := next_probe(self.history, self.budget):
            self._run_probe(probe)
        while (part := next_part(self.history, self.budget)) is not None:
            self._runner.measure(part, "explain")

    def rest(self) -> None:
        self._runner.rest()

    def end(self) -> None:
        self._runner.record(Ended(budget_s=self.history.budget_s))

    def result(self, other_trials: Mapping[str, Trial] | None = None) -> TuneResult:
        """`other_trials` are those of other lanes. They count as tried, and are compared with nothing here."""
        return result_of(self.history, self.budget, self.notes, other_trials or {})

    def write(self, result: TuneResult) -> TuneResult:
        result = write_recipe(self.history, result, self._folder)
        write_json(self._folder / "result.json", result)
        return result

    @cached_property
    def _guide(self) -> Guide | None:
        """It is made at the first proposal, because the simulator is fitted to the baseline's run."""
        simulator = fit_simulator(self.history) if self.history.space.knobs else None
        return Guide(self.history, simulator, self._runner.now_s) if simulator else None

    def _plan_next_test(self, other_lanes: OtherLanes) -> InterimTest | None:
        last = self.history.last(Judged)
        unsure = last.settings if last and last.outcome == "unsure" else None
        recipe = unsure or self._add_idle_switch(self._find_recipe(other_lanes))
        if recipe is None or (test := plan_interim_test(self.history, self.budget, recipe)) is None:
            return None
        self._runner.record(test)
        return test

    def _find_recipe(self, other_lanes: OtherLanes) -> Choice:
        """Search, and return the pruned leader if its text is sound, it has headroom and it may beat the winner."""
        while True:
            self._search(other_lanes)
            surrogate, won = Surrogate(self.history), self.history.winner
            if (leader := next_to_prove(surrogate, self.budget)) is None:
                return None
            if won and surrogate.gain_of(leader, over=won.settings)[0] < surrogate.min_gain:
                return None
            recipe = self._prune(surrogate, leader)
            self._runner.check_text(recipe)
            if won and settings_key(recipe) == settings_key(won.settings):
                return None
            if recipe in self.history.short_of_headroom:
                return None
            if not Faults(self.history).banned(recipe) and self._has_headroom(surrogate, recipe):
                return recipe

    def _add_idle_switch(self, recipe: Choice) -> Choice:
        if (self.history.winner and not recipe) or not (switched := with_idle_switch(self.history, recipe or {})):
            return recipe
        if not self.history.runs_of(switched):
            spare_s = self.budget.left_s - proof_s(Surrogate(self.history), self.budget, switched)
            if not self.budget.fits(switched, spare_s) or not self._runner.measure(switched, "prune"):
                return recipe
            self._runner.check_text(switched)
        return with_idle_switch(self.history, recipe or {}) or recipe

    def _has_headroom(self, surrogate: Surrogate, recipe: Settings) -> bool:
        """One run tells, so it comes before the proof. If only the proof fits the budget, it is left until after."""
        while probe := headroom_probe(self.history, self.budget, recipe, proof_s(surrogate, self.budget, recipe)):
            self._run_probe(probe)
        return recipe not in self.history.short_of_headroom

    def _run_probe(self, probe: Probe) -> None:
        run = self._runner.probe(probe.settings, probe.load, probe.rate_per_s)
        held = run is not None and shortfall(run, self.history.baseline) is None and not needed_duration_s(run)
        self._runner.record(Probed(settings=dict(probe.settings), rate_per_s=probe.rate_per_s, held=held))

    def _search(self, other_lanes: OtherLanes) -> None:
        while (settings := self.next_trial(other_lanes)) is not None:
            self.try_out(settings)
        skipped = skipped_on_forecast(self.history, self.budget, self._forecasts)
        if skipped and skipped not in [earlier.knobs for earlier in self.history.all(Skipped)]:
            self._runner.record(Skipped(knobs=skipped))

    def _prune(self, surrogate: Surrogate, leader: dict[str, Any]) -> dict[str, Any]:
        recipe = leader
        for knobs in removal_order(surrogate, leader):
            if not recipe.keys() & knobs:
                continue
            if trial := pruning_trial(surrogate, self.budget, recipe, knobs):
                self._runner.measure(trial, "prune")
                surrogate = Surrogate(self.history)
            recipe = pruned(surrogate, leader, recipe, knobs)
            while recipe.keys() & knobs and (trial := pruning_repeat(surrogate, self.budget, recipe, knobs)):
                # Runs on one start share its noise, so a repeat on the same start would tell little.
                self._runner.measure(trial, "prune", fresh_start=any(map(needs_restart, knobs)))
                surrogate = Surrogate(self.history)
                recipe = pruned(surrogate, leader, recipe, knobs)
        return recipe

    def _run_interim_test(self, test: InterimTest) -> None:
        try:
            while run := next_proof_run(self.history, test):
                self._runner.measure(
                    run.settings, "confirm", seed=run.seed, fresh_start=run.fresh_start, against=test.settings
                )
        except OutOfTime:
            if (shortened := shortened_test(self.history, test)) is None:
                raise
            test = shortened
        self._runner.record(judge(self.history, test))
