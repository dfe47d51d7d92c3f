"""A whole study: the baseline, the search, pruning, proof, the parts, and the result folder."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from perwatt.host.files import write_json
from perwatt.host.secrets import without_secrets
from perwatt.knobs.families import is_pace
from perwatt.records.errors import InputError, OutOfTime
from perwatt.records.listener import Listener
from perwatt.records.metric import ENERGY, THROUGHPUT
from perwatt.records.plan import Plan
from perwatt.records.run import Run
from perwatt.records.settings import settings_key
from perwatt.records.study import Study
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.results.journal import Began, Ended, Journal, Judged, Look, Spared
from perwatt.rigs.protocol import Rig
from perwatt.study.goal import resolve_goal
from perwatt.tune.model.faults import Faults
from perwatt.tune.model.space import Space
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.paces import fit_paces, has_pace, paced_load, paced_warmup_s
from perwatt.tune.proof.budget import FEWEST_PAIRS, USUAL_PAIRS, next_to_prove, search_time_s
from perwatt.tune.proof.confirm import keep_look, open_look, promise_look
from perwatt.tune.proof.headroom import measure_headroom
from perwatt.tune.proof.parts import measure_parts
from perwatt.tune.proof.prune import prune
from perwatt.tune.result import result_of, write_recipe
from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.choose_knobs import choose_knobs
from perwatt.tune.search.guide import Guide, guide_for
from perwatt.tune.search.next_trial import LARGEST_GRID, grid_left, next_trial, try_out
from perwatt.tune.wording.day import day_notes
from perwatt.tune.wording.outlook import Outlook, outlook_lines
from perwatt.tune.wording.reasons import spared_note
from perwatt.workload.levels import find_day, load_at
from perwatt.workload.saturate import saturating


class Tuner:
    """Making one starts nothing and writes nothing. The caller holds the folder: see `folder.claimed`."""

    def __init__(self, study: Study, rig: Rig, folder: Path, lane: str = "") -> None:
        if automatic := [name for name, kind in study.workload.items() if kind.rate == "auto"]:
            raise InputError(f'The rate of {automatic[0]} is "auto", which is for bench. Give tune the rate it finds.')
        if secret := [knob for knob, values in study.knobs.items() if without_secrets(values, knob) != values]:
            raise InputError(
                f"The knob {secret[0]} holds a secret, and results name each value. Put it in the command."
            )
        facts, journal = rig.facts, Journal(folder, lane)
        goal, began = resolve_goal(study, facts.measures_energy), journal.all(Began)
        if began:
            _check_same_rig(began[0], goal.metric.name, rig, folder)
        load, saturated = study.load, None
        if began:
            plan, day, warmup_s = began[0].plan, began[0].day, began[0].paced_warmup_s
        else:
            day = None if goal.metric == THROUGHPUT else find_day(load, study.peak_rate)
            plan = choose_knobs(study, facts, goal.metric, load_at(load, day.levels[-1]) if day else load)
            warmup_s = paced_warmup_s(load, study.knobs) if has_pace(plan) else None
        if warmup_s is not None:
            load = paced_load(load, warmup_s)
        if goal.metric == THROUGHPUT:
            load, saturated = saturating(load, facts, {proposal.knob: proposal.values for proposal in plan.knobs})
        self.notes = list(filter(None, [goal.note, saturated, *day_notes(study, goal.metric.name, day)]))
        self.runner = TrialRunner(study, rig, journal, goal.metric, plan, load, day)
        self.runner.refine = self._refined
        self.agreed: dict[str, Plan] = {"plan": plan} if began else {}  # Lanes share it, and so try the same values.
        self.space = Space(plan, began[0].facts if began else facts, study.workload)

    def outlook(self) -> list[str]:
        """What the study will take, in sentences."""
        runner, space = self.runner, self.space
        start_s, run_s = runner.start_s if space.restarts.any() else 0.0, runner.run_s({})
        count, whole_s = space.size, math.inf
        pair_s = 2 * (start_s + runner.run_s({}, in_proof=True))
        if space.size <= LARGEST_GRID and not runner.runs:
            grid, grid_s = grid_left(runner, space, Faults(runner, space))
            count, whole_s = len(grid), runner.trial_s + grid_s + USUAL_PAIRS * pair_s
        least_s = runner.trial_s + start_s + run_s + FEWEST_PAIRS * pair_s
        outlook = Outlook(
            simulated=runner.rig.facts.simulated,
            budget_s=runner.study.budget_s,
            spent_s=runner.spent_s,
            runs=len(runner.runs),
            run_s=run_s,
            start_s=start_s,
            settings=count,
            whole_s=whole_s if whole_s <= runner.left_s else None,
            least_s=least_s if least_s > runner.left_s else None,
        )
        return outlook_lines(outlook)

    def run(self, listener: Listener | None = None) -> TuneResult:
        runner = self.runner
        runner.listener = listener or Listener()
        if all(ended.budget_s < runner.study.budget_s for ended in runner.journal.all(Ended)):
            with suppress(OutOfTime):
                self.begin()
                self.finish()
            runner.note(Ended(budget_s=runner.study.budget_s))
        return self.write(self.result())

    def result(self, elsewhere: Mapping[str, Trial] | None = None) -> TuneResult:
        """`elsewhere` holds other lanes' trials: they count as tried, and are compared with nothing here."""
        runner = self.runner
        tried = {knob for attempt in runner.journal.attempts() for knob in attempt.settings}
        spared = [knob for event in runner.journal.all(Spared)[-1:] for knob in event.knobs if knob not in tried]
        notes = [*self.notes, *([spared_note(spared)] if spared else []), *runner.rig.facts.notes]
        return result_of(runner, self.space, notes, elsewhere or {})

    def write(self, result: TuneResult) -> TuneResult:
        result = write_recipe(self.runner, result)
        write_json(self.runner.journal.folder / "result.json", result)
        return result

    def begin(self) -> None:
        """Measure the baseline, unless that has been done. Like `finish`, it raises OutOfTime."""
        runner = self.runner
        if not runner.runs:
            runner.measure({}, "baseline")
        # Only now is the engine's version known, and with it what that version refuses.
        self.space = Space(runner.plan, runner.journal.all(Began)[0].facts, runner.study.workload)
        runner.gate({})

    def finish(self) -> None:
        """Search, prune and confirm until a recipe wins or none is left, then measure the winner's parts."""
        runner = self.runner
        # A win ends the study, until a larger budget lets it look for a better one.
        while not ((won := runner.winner) and won.budget_s >= runner.study.budget_s):
            if (look := open_look(runner) or self._next_look()) is None:
                break
            keep_look(runner, self.space, look)
        # Where the baseline stands, its capacity still says how many replicas each level needs.
        if runner.goal == ENERGY and (won or runner.day):
            measure_headroom(runner, won.settings if won else {})
        if won:
            measure_parts(runner, self.space, won.settings)

    def _refined(self, baseline: Sequence[Run]) -> Plan:
        runner = self.runner
        fits = has_pace(runner.plan) and not runner.study.knobs
        return self.agreed.setdefault(
            "plan", fit_paces(runner.plan, runner.class_limits, baseline) if fits else runner.plan
        )

    @cached_property
    def guide(self) -> Guide | None:
        """Only once the baseline has been measured."""
        return guide_for(self.runner, self.space)

    def next_trial(self) -> dict[str, Any] | None:
        """None once only the time for the proof is left, or nothing is left to learn."""
        surrogate = Surrogate(self.runner, self.space)
        runner, (for_grid_s, spare_s) = self.runner, search_time_s(surrogate)
        # Paces come first: they need no restart, and one past the limits shows what looser limits would buy.
        for guess in runner.plan.companions:
            new = all(map(is_pace, guess)) and surrogate.faults.open_to_try(guess) and not runner.elsewhere(guess)
            if new and runner.fits(guess, spare_s):
                return guess
        return next_trial(surrogate, for_grid_s, spare_s, self.guide)

    def _next_look(self) -> Look | None:
        runner, space = self.runner, self.space
        if (last := runner.journal.last(Judged)) and last.outcome == "unsure":
            return promise_look(runner, space, last.settings)
        while True:
            while (settings := self.next_trial()) is not None:
                try_out(runner, settings)
            surrogate, won = Surrogate(runner, space), runner.winner
            if (leader := next_to_prove(surrogate)) is None:
                return None
            if won and surrogate.gain_of(leader, over=won.settings)[0] < surrogate.min_gain:
                return None
            recipe = prune(surrogate, leader)
            runner.gate(recipe)
            if won and settings_key(recipe) == settings_key(won.settings):
                return None
            if not Faults(runner, space).banned(recipe):
                return promise_look(runner, space, recipe)


def _check_same_rig(began: Began, goal: str, rig: Rig, folder: Path) -> None:
    before, now = ({gpu.uuid for gpu in facts.gpus} for facts in (began.facts, rig.facts))
    if began.goal != goal:
        difference = f"its goal was {began.goal}, and would now be {goal}"
    elif before and now and not before & now:
        difference = "it was measured on other GPUs"
    else:
        return
    raise InputError(f"The study in {folder} can't be resumed here: {difference}. Give --out another folder.")
