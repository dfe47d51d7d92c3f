"""Puts settings on the rig, measures them, writes down what happened, and keeps the budget."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.garbled import garbled_replies
from perwatt.analysis.gpu_checks import cap_not_binding
from perwatt.analysis.output_checks import judge_output
from perwatt.analysis.pace_checks import pace_ignored
from perwatt.analysis.summary import summarize
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import POWER_LIMIT, restart_key, restart_part
from perwatt.knobs.pace import pace_s, server_pace_s
from perwatt.records.day import Day
from perwatt.records.errors import Crashed, Outage, OutOfTime, PerwattError
from perwatt.records.listener import Listener
from perwatt.records.load import DEFAULT_DURATION_S, Load
from perwatt.records.metric import Metric
from perwatt.records.plan import Plan
from perwatt.records.reasons import Breach, Cut
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings, format_settings, settings_key, without_defaults
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.results.journal import Began, Crash, Event, Gated, Journal, Judged, LevelRun, Measured, Stage
from perwatt.rigs.protocol import Rig
from perwatt.tune.catalogue.rules import needs_gate
from perwatt.tune.day import (
    at_level,
    in_order,
    limits_at_levels,
    merged,
    merged_metrics,
    merged_summary,
    worth_searching,
)
from perwatt.tune.gate import LONG_TOKENS, sample_output
from perwatt.tune.limits import Limit, breaches, latency_bounds, limits_of
from perwatt.tune.losses import lost_requests
from perwatt.tune.narration import line_for
from perwatt.tune.paces import has_pace
from perwatt.tune.starts import StartTimes
from perwatt.wording.phrases import goal_figure, number
from perwatt.wording.runs import why_none_succeeded
from perwatt.workload.levels import load_at

DOING = {"baseline": "Measuring", "search": "Trying", "prune": "Pruning", "confirm": "Confirming", "explain": "Parts"}
SLACK = 1.05  # on estimates of time
ADVICE_SLACK = 1.2  # on a budget that is suggested: being asked for more a second time costs far more than waiting
STOPPING_S, STOPPING_SHARE = 10.0, 0.02  # The lesser is kept from the budget for stopping the engine.
HUNG_START, HUNG_SHARE = 10, 0.25  # A start has hung past both: so many usual starts, and this share of the budget.
GATE_REPLIES = 1.5  # The gate takes about as long as so many of its long replies.

Cutoff = Callable[[Progress, Summary, Sequence[Limit], Metric], Cut | None]


class TrialRunner:
    def __init__(
        self, study: Study, rig: Rig, journal: Journal, goal: Metric, plan: Plan, load: Load, day: Day | None = None
    ) -> None:
        self.study, self.rig, self.journal, self.goal, self.plan, self.load = study, rig, journal, goal, plan, load
        self.day, self.peak_load = day, load_at(load, day.levels[-1]) if day else load
        self.class_limits, self.every_level = limits_of(study), in_order(day)
        self.all_limits = limits_at_levels(self.class_limits, day)
        self.refine: Callable[[Sequence[Run]], Plan] = lambda baseline: self.plan
        self.listener = Listener()
        self.starts = StartTimes(rig.facts, self.runs)
        # Where several nodes search side by side: how many, and whether another has taken these settings.
        self.lanes = 1
        self.elsewhere: Callable[[Settings], bool] = lambda settings: False
        self._origin_s = rig.now_s() - journal.spent_s
        self._usable_s = study.budget_s - min(STOPPING_S, STOPPING_SHARE * study.budget_s)
        self._live_pace = has_pace(plan)
        self._up: tuple[str, float | str | None] | None = None  # the engine that is running
        self._start = max((run.start for run in self.runs), default=0)
        rig.set_deadline(self._origin_s + self._usable_s)

    @property
    def searched_levels(self) -> list[str]:
        if not self.day:
            return self.every_level
        broken = [judged.reason for judged in self.journal.all(Judged) if isinstance(judged.reason, Breach)]
        broken += self.breaches(self.baseline, self.baseline) if self.runs else []
        return worth_searching(self.day, self.class_limits, broken)

    @property
    def limits(self) -> list[Limit]:
        """Those that the search's runs can show."""
        searched = {"", *self.searched_levels}
        return [limit for limit in self.all_limits if limit.metric.level in searched]

    @property
    def runs(self) -> list[Measured]:
        return self.journal.all(Measured)

    @property
    def baseline(self) -> Summary:
        return self.runs[0].summary

    @property
    def winner(self) -> Judged | None:
        """The latest recipe that was proved."""
        return next((judged for judged in reversed(self.journal.all(Judged)) if judged.outcome == "improved"), None)

    def runs_of(self, settings: Settings) -> list[Measured]:
        key = settings_key(settings)
        return [run for run in self.runs if run.key == key]

    @property
    def spent_s(self) -> float:
        return self.rig.now_s() - self._origin_s

    @property
    def left_s(self) -> float:
        return self._usable_s - self.spent_s

    @property
    def start_s(self) -> float:
        """Of settings that have not been compiled."""
        return self.starts.cold_s

    @property
    def trial_s(self) -> float:
        """A start and a run."""
        return self.start_s + self.run_s({})

    @property
    def level_s(self) -> float:
        """A run at one level."""
        return self.run_s({}) / len(self.searched_levels)

    def run_s(self, settings: Settings, *, in_proof: bool = False) -> float:
        planned_s = (self.load.duration_s or DEFAULT_DURATION_S) + self.load.warmup_s
        whole = [run for run in self.runs_of(settings) or self.runs if not run.cut] or self.runs[:1]
        each_s = fmean([run.run_s / (len(run.levels) or 1) for run in whole] or [planned_s])
        return each_s * len(self.every_level if in_proof else self.searched_levels)

    def is_up(self, settings: Settings, *, deployed: bool = False) -> bool:
        return self._up == self._engine(settings, deployed)

    def restarts(self, recipe: Settings) -> bool:
        """Whether the recipe, as it is deployed, and the user's own server need different starts."""
        return bool(restart_part(recipe)) or server_pace_s(recipe) is not None

    def cost_s(self, settings: Settings) -> float:
        return self.run_s(settings) + (0 if self.is_up(settings) else self.starts.of(settings))

    def fits(self, settings: Settings, within_s: float) -> bool:
        return SLACK * self.cost_s(settings) <= within_s

    def budget_for(self, more_s: float) -> float:
        """A budget with room for so much more, and at least a minute above this one."""
        return max(ADVICE_SLACK * (self.spent_s + more_s), 60 * (math.floor(self.study.budget_s / 60) + 1))

    def breaches(self, summary: Summary, baseline: Summary) -> list[Breach]:
        return breaches(self.all_limits, summary, baseline)

    def cap_is_idle(self, settings: Settings) -> bool:
        return all(run.idle_cap for run in self.runs_of(settings))

    def catch_up(self, spent_s: float) -> None:
        """Count at least so much of the budget as spent: lanes share one budget."""
        self._origin_s -= max(0.0, spent_s - self.spent_s)
        self.rig.set_deadline(self._origin_s + self._usable_s)

    def note(self, event: Event) -> None:
        self.journal.add(replace(event, spent_s=self.spent_s))
        if line := line_for(event, self.journal, self.all_limits, self.study.tolerance):
            self.listener.trial(line)

    def measure(
        self,
        settings: Settings,
        stage: Stage,
        *,
        seed: int | None = None,
        fresh: bool = False,
        against: dict[str, Any] | None = None,
        hopeless: Cutoff | None = None,
        last_try: bool = False,
    ) -> Measured | None:
        """A run at each level that the stage needs, or None after a crash.

        Raises OutOfTime, and Crashed where the baseline itself fails.
        """
        settings, seed = without_defaults(settings), self.load.seed if seed is None else seed
        step, runs, cut = f"{DOING[stage]}: {format_settings(settings)}", {}, None
        pair = sum(run.against == against for run in self.runs) // 2 if against else 0
        try:
            start_s = self._apply(settings, step, fresh, deployed=stage == "confirm")
            began_s = self.rig.now_s()
            for level in self.every_level if stage in ("baseline", "confirm") else self.searched_levels:
                if level:
                    self.listener.step(f"{step}, at the level {level}")
                runs[level], cut = self._run(self._load_at(level, seed, pair), level, hopeless)
                if cut:
                    break
        except Outage:
            return self.measure(settings, stage, seed=seed, fresh=fresh, against=against, hopeless=hopeless)
        except Crashed as crash:
            if settings or stage == "baseline" or last_try:
                self._crashed(settings, crash)
                return None
            self._up = None
            self.listener.say("The baseline, which ran before, has crashed. It gets one more try.")
            return self.measure(settings, stage, seed=seed, fresh=fresh, against=against, last_try=True)
        summaries = {level: summarize(run) for level, run in runs.items()}
        usual = self.every_level[0]
        if stage == "baseline":
            self._begin(list(runs.values()), summaries[usual])
        paces = {name: pace_s(settings, name) for name in self.load.classes}
        paced = [
            each for each in summaries.values() if any(paces[n] and c.requests.ok for n, c in each.classes.items())
        ]
        with uninterrupted():
            kept = {level: LevelRun(self.journal.keep(run, level), summaries[level]) for level, run in runs.items()}
            measured = Measured(
                settings=settings,
                key=settings_key(settings),
                stage=stage,
                seed=seed,
                start=self._start,
                start_s=start_s,
                file=kept[usual].file,
                run_s=self.rig.now_s() - began_s,
                summary=merged_summary(summaries, self.day),
                levels=kept if self.day else {},
                bounds=merged_metrics(
                    {level: latency_bounds(run, self.class_limits) for level, run in runs.items()}, self.day
                ),
                lost=merged({level: lost_requests(run) for level, run in runs.items()}, self.day),
                garbled=garbled_replies(runs[usual]),
                cut=cut,
                at_least={cut.metric: cut.seen} if cut and Metric.parse(cut.metric).quantity == "ttft" else {},
                idle_cap=bool((cap_w := settings.get(POWER_LIMIT)) and cap_not_binding(list(runs.values()), cap_w)),
                idle_pace=bool(paced) and all(pace_ignored(summary, paces) for summary in paced),
                against=against,
            )
            self.starts.add(measured)
            self.note(measured)
        return measured

    def probe(self, settings: Settings, load: Load, rate_per_s: float) -> Run | None:
        """A run that is no trial. None where the engine did not survive it."""
        step = f"Headroom: {format_settings(settings)} at {number(rate_per_s, 'requests/s')}"
        try:
            self._apply(settings, step, False, deployed=self.is_up(settings, deployed=True))
            return self._run(load, "", None)[0]
        except (Crashed, Outage):
            self._up = None
            return None

    def _load_at(self, name: str, seed: int, pair: int) -> Load:
        """Every proof plays an extreme level's hardest stretches. Another level's are new with each seed."""
        load = replace(self.load, seed=seed)
        for level in self.day.levels if self.day else ():
            if level.name == name:
                return load_at(load, level, pair if level.extreme else seed - self.load.seed)
        return load

    def _run(self, load: Load, level: str, hopeless: Cutoff | None) -> tuple[Run, Cut | None]:
        cuts: list[Cut] = []

        def watch(progress: Progress) -> bool:
            self.listener.watch(progress)
            if hopeless:
                baseline = self.runs[0].levels[level].summary if level else self.baseline
                cuts.extend(filter(None, [hopeless(progress, baseline, self.class_limits, self.goal)]))
            return bool(cuts)

        run = self.rig.run(load, watch)
        if not run.cut_short:
            return run, None
        if not cuts:
            raise OutOfTime
        return run, replace(cuts[0], metric=at_level(Metric.parse(cuts[0].metric), level, self.day).name)

    def _engine(self, settings: Settings, deployed: bool) -> tuple[str, float | str | None]:
        return restart_key(settings), "any pace" if self._live_pace and not deployed else server_pace_s(settings)

    def text_part(self, settings: Settings) -> dict[str, Any]:
        facts = self.rig.facts
        return {knob: settings[knob] for knob in needs_gate(settings, facts)} if facts.makes_text else {}

    def gate_s(self, settings: Settings) -> float:
        """About what `gate` would take once the engine is up."""
        if not self.text_part(settings) or self._sampled(settings):
            return 0.0
        return GATE_REPLIES * LONG_TOKENS * (self.baseline.tpot_s.p50 or 0.0)

    def gate(self, settings: Settings) -> None:
        """Sample the text under these settings, unless they can't change it or it has been done."""
        if self.text_part(settings):
            self._sample(settings)
        samples = self.journal.all(Gated)
        # The baseline's own faults matter only once a trial shows some, and sampling them costs a restart.
        if all(gated.settings for gated in samples) and any(judge_output(None, gated.sample) for gated in samples):
            self._sample({})

    def _sampled(self, settings: Settings) -> bool:
        return settings_key(self.text_part(settings)) in [settings_key(g.settings) for g in self.journal.all(Gated)]

    def _sample(self, settings: Settings) -> None:
        if self._sampled(settings):
            return
        try:
            self._apply(settings, f"Checking the text: {format_settings(settings)}", False)
            self.note(Gated(settings=self.text_part(settings), sample=sample_output(self.rig, self.study)))
        except Crashed as crash:
            self._crashed(settings, crash)

    def _apply(self, settings: Settings, step: str, fresh: bool, *, deployed: bool = False) -> float | None:
        """The time that a start took, where one was needed."""
        if self.left_s <= 0:
            raise OutOfTime
        self.listener.budget(self.spent_s, self.study.budget_s)
        self.listener.step(step)
        restarts, began_s = fresh or not self.is_up(settings, deployed=deployed), self.rig.now_s()
        if restarts:
            self._up, self._start = None, self._start + 1
        # A start that hangs must not use up a budget that is shorter than the start's own timeout.
        patience_s = max(HUNG_START * self.start_s, HUNG_SHARE * self.study.budget_s)
        impatient = bool(settings) and patience_s < self.left_s
        try:
            self.rig.set_deadline(began_s + patience_s if impatient else self._origin_s + self._usable_s)
            self.rig.apply(settings, fresh_start=fresh, live_pace=self._live_pace and not deployed)
        except Crashed as crash:
            if not self._live_pace or deployed or crash.cause != "pacing-file":
                raise
            self._live_pace = False
            self.listener.say("The engine could not load the pacing file, so it is started without.")
            return self._apply(settings, step, fresh)
        except OutOfTime:
            if not impatient:
                raise
            raise Crashed(f"It hung: it was not serving after {format_seconds(patience_s)}.") from None
        finally:
            self.rig.set_deadline(self._origin_s + self._usable_s)
        self._up = self._engine(settings, deployed)
        return self.rig.now_s() - began_s if restarts else None

    def _crashed(self, settings: Settings, crash: Crashed) -> None:
        started, self._up = self._up is not None, None
        if not settings:
            raise Crashed(f"The baseline failed, so the study can't go on. {crash}") from None
        self.note(Crash(settings=dict(settings), started=started, reason=str(crash)))

    def _begin(self, runs: Sequence[Run], summary: Summary) -> None:
        if not summary.requests.ok:
            raise PerwattError(f"No request succeeded under the baseline. {why_none_succeeded(runs[0])}")
        if self.goal.value(summary) is None:
            raise PerwattError(
                f"The baseline's run gave no {goal_figure(self.goal.name)}. Try a longer run or another goal."
            )
        if not self.journal.all(Began):
            warmup_s, self.plan = self.load.warmup_s if self.load.wraps else None, self.refine(runs)
            self.note(
                Began(goal=self.goal.name, plan=self.plan, facts=self.rig.facts, day=self.day, paced_warmup_s=warmup_s)
            )
