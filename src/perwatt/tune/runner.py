"""The only part of the tuner that touches the rig: it applies settings, measures them, and writes the journal."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from perwatt.analysis.capping import peak_under_unused_cap_w
from perwatt.analysis.garbled import garbled_replies
from perwatt.analysis.losses import lost_requests
from perwatt.analysis.output_checks import judge_output
from perwatt.analysis.pace_checks import pace_ignored
from perwatt.analysis.settling import MAX_REPEATS, needed_duration_s
from perwatt.analysis.summary import summarize
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import POWER_LIMIT
from perwatt.knobs.pace import pace_s
from perwatt.records.errors import Crashed, Outage, OutOfTime, PerwattError
from perwatt.records.listener import Listener
from perwatt.records.load import Load
from perwatt.records.metric import Metric
from perwatt.records.plan import Plan
from perwatt.records.reasons import Cut
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings, format_settings, settings_key, without_defaults
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.results.journal import Began, Crash, Event, Gated, InterimTest, Journal, Judged, LevelRun, Measured, Stage
from perwatt.rigs.protocol import Rig
from perwatt.tune.budget import Budget, EngineKey, engine_key, usable_s
from perwatt.tune.day import (
    at_level,
    merged,
    merged_metrics,
    merged_summary,
)
from perwatt.tune.fidelity import Reference, compare, write_reference
from perwatt.tune.gate import sample_output
from perwatt.tune.history import History
from perwatt.tune.limits import latency_bounds
from perwatt.tune.narration import STAGE_LINES, line_for
from perwatt.tune.paces import has_pace
from perwatt.tune.search.cutoff import hopeless
from perwatt.tune.setup import plan_after_baseline, with_longer_runs
from perwatt.tune.space import Space
from perwatt.wording.phrases import goal_figure, number
from perwatt.wording.runs import repeating_for_longer, why_none_succeeded
from perwatt.workload.levels import load_at
from perwatt.workload.timing import timing_of

DOING = {"baseline": "Measuring", "search": "Trying", "prune": "Pruning", "confirm": "Confirming", "explain": "Parts"}
# A start has hung once it has taken both this many usual starts and this share of the budget.
HUNG_STARTS, HUNG_SHARE = 10, 0.25


class Lane(NamedTuple):
    """One of several rigs that search side by side."""

    name: str
    spent_s: float  # The lanes share one budget, and this much of it was spent before a resume.
    agree_on_plan: Callable[[Plan], Plan]  # returns the plan that all the lanes use, given this lane's own


ONLY_LANE = Lane("", 0.0, lambda plan: plan)


class TrialRunner:
    """It decides nothing. What it has done is read from `history` and `budget`, which are immutable."""

    def __init__(self, history: History, rig: Rig, journal: Journal, lane: Lane = ONLY_LANE) -> None:
        self._history, self._rig, self._journal, self._lane = history, rig, journal, lane
        self._listener = Listener()
        self._origin_s = rig.now_s() - max(journal.spent_s, lane.spent_s)
        self._deadline_s = self._origin_s + usable_s(history)
        self._live_pace = has_pace(history.plan)
        self._repeats = 0  # of the baseline, for longer
        self._running: EngineKey | None = None
        self._start = max((run.start for run in history.runs), default=0)  # the number of the latest start
        self._reference: Reference | None = None
        self._asked_for_reference = False
        rig.set_deadline(self._deadline_s)

    @property
    def history(self) -> History:
        return self._history

    @property
    def budget(self) -> Budget:
        return Budget(self._history, self.now_s() - self._origin_s, self._running, self._live_pace)

    def now_s(self) -> float:
        return self._rig.now_s()

    def extend_budget(self, budget_s: float) -> None:
        self._history = dataclasses.replace(self._history, study=replace(self._history.study, budget_s=budget_s))
        self._deadline_s = self._origin_s + usable_s(self._history)
        self._rig.set_deadline(self._deadline_s)

    def report_to(self, listener: Listener) -> None:
        self._listener = listener

    def say(self, line: str) -> None:
        self._listener.say(line)

    def record(self, event: Event) -> None:
        self._journal.add(replace(event, spent_s=self.budget.spent_s))
        history = dataclasses.replace(self._history, events=tuple(self._journal.events), facts=self._rig.facts)
        if isinstance(event, Began):  # Only now is the engine's version known, and with it what that version refuses.
            space = Space(event.plan, event.facts, history.study.workload)
            history = dataclasses.replace(history, plan=event.plan, space=space)
        elif isinstance(event, Measured | Crash):
            history = dataclasses.replace(history, space=history.space.including([event.settings]))
        self._history = history
        if line := line_for(event, history):
            (self._listener.stage if isinstance(event, InterimTest | Judged) else self._listener.trial)(line)

    def measure(
        self,
        settings: Settings,
        stage: Stage,
        *,
        seed: int | None = None,
        fresh_start: bool = False,
        against: dict[str, Any] | None = None,
    ) -> Measured | None:
        """Run at each level of load that the stage needs, and record it. Returns None after a crash.

        In a proof, `against` is the recipe that is being tested. Raises OutOfTime, and Crashed if the baseline fails.
        """
        settings, seed = without_defaults(settings), self._history.load.seed if seed is None else seed
        if stage in STAGE_LINES:
            self._listener.stage(STAGE_LINES[stage])
        step, may_retry = f"{DOING[stage]}: {format_settings(settings)}", not settings and stage != "baseline"
        first_start_s = None  # of a baseline that was repeated for longer
        while True:
            try:
                start_s = self._apply(settings, step, fresh_start, deployed=stage == "confirm")
                began_s = self.now_s()
                runs, cut = self._run_levels(stage, step, seed, against, may_cut=stage == "search" and bool(settings))
                if stage != "baseline" or not self._lengthen_runs(list(runs.values())):
                    break
                first_start_s = first_start_s or start_s
            except Outage:
                continue  # The rig has waited for the server to come back, and gives up by itself if it does not.
            except Crashed as crash:
                if not may_retry:
                    self._crashed(settings, crash)
                    return None
                self._running, may_retry = None, False
                self.say("The baseline, which ran before, has crashed. It gets one more try.")
        history, day = self._history, self._history.day
        summaries, usual = {level: summarize(run) for level, run in runs.items()}, history.every_level[0]
        if stage == "baseline":
            self._begin(list(runs.values()), summaries[usual])
        paces = {name: pace_s(settings, name, each) for name, each in history.load.classes.items()}
        paced = [
            each for each in summaries.values() if any(paces[n] and c.requests.ok for n, c in each.classes.items())
        ]
        bounds = {level: latency_bounds(run, history.class_limits) for level, run in runs.items()}
        cap_w = settings.get(POWER_LIMIT)
        with uninterrupted():
            kept = {level: LevelRun(self._journal.keep(run, level), summaries[level]) for level, run in runs.items()}
            measured = Measured(
                settings=settings,
                key=settings_key(settings),
                stage=stage,
                seed=seed,
                start=self._start,
                start_s=first_start_s or start_s,
                file=kept[usual].file,
                run_s=self.now_s() - began_s,
                summary=merged_summary(summaries, day),
                levels=kept if day else {},
                bounds=merged_metrics(bounds, day),
                lost=merged({level: lost_requests(run) for level, run in runs.items()}, day),
                garbled=garbled_replies(runs[usual]),
                cut=cut,
                at_least={cut.metric: cut.seen} if cut and Metric.parse(cut.metric).quantity == "ttft" else {},
                idle_cap=bool(cap_w and peak_under_unused_cap_w(list(runs.values()), cap_w) is not None),
                idle_pace=bool(paced) and all(pace_ignored(summary, paces) for summary in paced),
                needs_duration_s=max(filter(None, map(needed_duration_s, runs.values())), default=None),
                against=against,
            )
            self.record(measured)
        return measured

    def probe(self, settings: Settings, load: Load, rate_per_s: float) -> Run | None:
        """A run that is not recorded as a trial. Returns None if the engine did not survive it."""
        self._listener.stage("Measuring the headroom above the peak.")
        step = f"Headroom: {format_settings(settings)} at {number(rate_per_s, 'requests/s')}"
        try:
            self._apply(settings, step, deployed=self.budget.is_up(settings, deployed=True))
            return self._run(load, "", may_cut=False)[0]
        except (Crashed, Outage):
            self._running = None
            return None

    def check_text(self, settings: Settings) -> None:
        """Sample the text for the output gate, unless these settings can't change it or that has been done."""
        if self._history.text_settings(settings):
            self._sample_text(settings)
        elif not settings and self._rig.facts.gpus and self.budget.is_up({}) and self._may_need_reference():
            self._take_reference()  # It takes seconds now, and two restarts later.
        samples = self._history.all(Gated)
        # The baseline's own faults matter only once a trial shows some, and sampling them costs a restart.
        if all(gated.settings for gated in samples) and any(judge_output(None, gated.sample) for gated in samples):
            self._sample_text({})

    def rest(self) -> None:
        self._rig.rest()
        self._running = None

    def _run_levels(
        self, stage: Stage, step: str, seed: int, against: Settings | None, *, may_cut: bool
    ) -> tuple[dict[str, Run], Cut | None]:
        history, runs = self._history, {}
        pair = sum(run.against == against for run in history.runs) // 2 if against else 0
        for level in history.every_level if stage in ("baseline", "confirm") else history.searched_levels:
            if level:
                self._listener.step(f"{step}, at the level {level}")
            runs[level], cut = self._run(self._load_at(level, seed, pair), level, may_cut=may_cut)
            if cut:
                return runs, cut
        return runs, None

    def _lengthen_runs(self, baseline: Sequence[Run]) -> bool:
        """Whether the baseline did not settle, so that it and all later runs are made longer."""
        may_change = self._repeats < MAX_REPEATS and not self._history.all(Began)
        if not may_change or not (longer := with_longer_runs(self._history, baseline)):
            return False
        self._history, self._repeats = longer[0], self._repeats + 1
        if self.budget.run_s({}, in_proof=True) > self.budget.left_s:
            raise OutOfTime
        self.say(repeating_for_longer(longer[1]))
        return True

    def _load_at(self, name: str, seed: int, pair: int) -> Load:
        """Every proof replays the hardest periods of an extreme level. Other levels get new periods with each seed."""
        load, day = self._history.load, self._history.day
        for level in day.levels if day else ():
            if level.name == name:
                return load_at(replace(load, seed=seed), level, pair if level.extreme else seed - load.seed)
        return replace(load, seed=seed)

    def _run(self, load: Load, level: str, *, may_cut: bool) -> tuple[Run, Cut | None]:
        history = self._history
        cuts: list[Cut] = []

        def watch(progress: Progress) -> bool:
            self._listener.watch(progress)
            if may_cut:
                baseline = history.runs[0].levels[level].summary if level else history.baseline
                cuts.extend(filter(None, [hopeless(progress, baseline, history.class_limits, history.goal)]))
            return bool(cuts)

        run = self._rig.run(load, watch)
        if not run.cut_short:
            return run, None
        if not cuts:
            raise OutOfTime
        return run, replace(cuts[0], metric=at_level(Metric.parse(cuts[0].metric), level, history.day).name)

    def _sample_text(self, settings: Settings) -> None:
        if self._history.has_text_sample(settings):
            return
        if settings:
            self._take_reference()
        try:
            self._apply(settings, f"Checking the text: {format_settings(settings)}")
            sample = sample_output(self._rig, self._history.study)
            fidelity = compare(self._rig, self._reference) if settings and self._reference else None
            self.record(Gated(settings=self._history.text_settings(settings), sample=sample, fidelity=fidelity))
        except Crashed as crash:
            self._crashed(settings, crash)

    def _may_need_reference(self) -> bool:
        plan = self._history.plan
        return any(self._history.text_settings({each.knob: value}) for each in plan.knobs for value in each.values)

    def _take_reference(self) -> None:
        """The baseline's replies with their logprobs, for the fidelity gate. They are asked for once."""
        if self._asked_for_reference:
            return
        try:
            self._apply({}, "Checking the text: the baseline's logprobs")
            self._reference = write_reference(self._rig, self._history.study)
        except Crashed:  # A server may well serve, and yet die of a request for logprobs.
            self._running = None
        self._asked_for_reference = True

    def _apply(
        self, settings: Settings, step: str, fresh_start: bool = False, *, deployed: bool = False
    ) -> float | None:
        """Put the settings in force. Returns the time that a start took, if one was needed."""
        budget, budget_s = self.budget, self._history.budget_s
        if budget.left_s <= 0:
            raise OutOfTime
        self._listener.budget(budget.spent_s, budget_s)
        self._listener.step(step)
        restarts, began_s = fresh_start or not budget.is_up(settings, deployed=deployed), self.now_s()
        if restarts:
            self._running, self._start = None, self._start + 1
        # A start that hangs must not use up a budget that is shorter than the start's own timeout.
        timeout_s = max(HUNG_STARTS * budget.cold_start_s, HUNG_SHARE * budget_s)
        has_timeout, live_pace = bool(settings) and timeout_s < budget.left_s, self._live_pace and not deployed
        try:
            self._rig.set_deadline(began_s + timeout_s if has_timeout else self._deadline_s)
            self._rig.apply(settings, fresh_start=fresh_start, live_pace=live_pace)
        except Crashed as crash:
            if not live_pace or crash.cause != "pacing-file":
                raise
            self._live_pace = False
            self.say("The engine could not load the pacing file, so it is started without.")
            return self._apply(settings, step, fresh_start)
        except OutOfTime:
            if not has_timeout:
                raise
            raise Crashed(f"It hung: it was not serving after {format_seconds(timeout_s)}.") from None
        finally:
            self._rig.set_deadline(self._deadline_s)
        self._running = engine_key(settings, live_pace=live_pace)
        return self.now_s() - began_s if restarts else None

    def _crashed(self, settings: Settings, crash: Crashed) -> None:
        started, self._running = self._running is not None, None
        if not settings:
            raise Crashed(f"The baseline failed, so the study can't go on. {crash}") from None
        self.record(Crash(settings=dict(settings), started=started, reason=str(crash)))

    def _begin(self, runs: Sequence[Run], summary: Summary) -> None:
        history = self._history
        too_short = any(map(needed_duration_s, runs))  # The verdict will name the duration that it needs.
        if not (summary.requests.ok or too_short):
            raise PerwattError(f"No request succeeded under the baseline. {why_none_succeeded(runs[0])}")
        if history.goal.value(summary) is None and not too_short:
            raise PerwattError(
                f"The baseline's run gave no {goal_figure(history.goal.name)}. Try a longer run or another goal."
            )
        if not history.all(Began):
            plan = self._lane.agree_on_plan(plan_after_baseline(history, runs))
            load, facts, paced = history.load, self._rig.facts, has_pace(history.plan)
            timing = timing_of(load)
            self.record(
                Began(goal=history.goal.name, plan=plan, facts=facts, day=history.day, paced=paced, timing=timing)
            )
