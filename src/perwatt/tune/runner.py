"""Puts settings on the rig, measures them, writes down what happened, and keeps the budget."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.garbled import garbled_replies
from perwatt.analysis.gpu_checks import cap_not_binding
from perwatt.analysis.merit import lead, value
from perwatt.analysis.output_checks import judge_output
from perwatt.analysis.summary import summarize
from perwatt.knobs.catalogue.plan import Plan
from perwatt.knobs.catalogue.rules import needs_gate
from perwatt.knobs.families import POWER_LIMIT, restart_key
from perwatt.records.errors import Crashed, Outage, OutOfTime, PerwattError
from perwatt.records.load import DEFAULT_DURATION_S, Load
from perwatt.records.reasons import Breach, Cut
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings, format_settings, settings_key, without_defaults
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.report.listener import Listener
from perwatt.report.phrases import goal_figure
from perwatt.report.reasons import reason_text, trial_line
from perwatt.rigs.protocol import Rig
from perwatt.system.signals import uninterrupted
from perwatt.tune.gate import LONG_TOKENS, sample_output
from perwatt.tune.journal import Began, Crash, Event, Gated, Journal, Judged, Look, Measured, Stage
from perwatt.tune.limits import latency_bounds, limits_of
from perwatt.tune.losses import losses, lost_requests

DOING = {"baseline": "Measuring", "search": "Trying", "prune": "Pruning", "confirm": "Confirming", "explain": "Parts"}
SLACK = 1.05  # on estimates of time
ADVICE_SLACK = 1.2  # on a budget that is suggested: being asked for more a second time costs far more than waiting
STOPPING_S, STOPPING_SHARE = 10.0, 0.02  # The lesser is kept from the budget for stopping the engine.
RECENT_STARTS = 4  # The first start may download and compile.
HUNG_START, HUNG_SHARE = 10, 0.25  # A start has hung past both: so many usual starts, and this share of the budget.
GATE_REPLIES = 1.5  # The gate takes about as long as so many of its long replies.


class TrialRunner:
    def __init__(self, study: Study, rig: Rig, journal: Journal, goal: str, plan: Plan, load: Load) -> None:
        self.study, self.rig, self.journal, self.goal, self.plan, self.load = study, rig, journal, goal, plan, load
        self.limits = limits_of(study)
        self.listener = Listener()
        # Where several nodes search side by side: how many, and whether another has taken these settings.
        self.lanes = 1
        self.elsewhere: Callable[[Settings], bool] = lambda settings: False
        self._origin_s = rig.now_s() - journal.spent_s
        self._usable_s = study.budget_s - min(STOPPING_S, STOPPING_SHARE * study.budget_s)
        self._up: str | None = None  # the restart part of the engine that is running
        self._start = max((run.start for run in self.runs), default=0)
        rig.set_deadline(self._origin_s + self._usable_s)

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
        times = [run.start_s for run in self.runs if run.start_s is not None]
        return fmean(times[-RECENT_STARTS:]) if times else self.rig.facts.restart_s

    @property
    def trial_s(self) -> float:
        """A start and a run."""
        return self.start_s + self.run_s({})

    def run_s(self, settings: Settings) -> float:
        planned_s = (self.load.duration_s or DEFAULT_DURATION_S) + self.load.warmup_s
        whole = [run.run_s for run in self.runs_of(settings) or self.runs if not run.cut]
        return fmean(whole or [run.run_s for run in self.runs[:1]] or [planned_s])

    def is_up(self, settings: Settings) -> bool:
        return self._up == restart_key(settings)

    def cost_s(self, settings: Settings) -> float:
        return self.run_s(settings) + (0 if self.is_up(settings) else self.start_s)

    def fits(self, settings: Settings, within_s: float) -> bool:
        return SLACK * self.cost_s(settings) <= within_s

    def budget_for(self, more_s: float) -> float:
        """A budget with room for so much more, and at least a minute above this one."""
        return max(ADVICE_SLACK * (self.spent_s + more_s), 60 * (math.floor(self.study.budget_s / 60) + 1))

    def breaches(self, summary: Summary, baseline: Summary) -> list[Breach]:
        """The furthest past its limit first."""
        broken = [limit for limit in self.limits if limit.broken(summary, baseline)]
        broken.sort(key=lambda limit: limit.slack(summary, baseline) or 0.0)
        return [limit.breach(summary, baseline) for limit in broken]

    def cap_is_idle(self, settings: Settings) -> bool:
        return all(run.idle_cap for run in self.runs_of(settings))

    def catch_up(self, spent_s: float) -> None:
        """Count at least so much of the budget as spent: lanes share one budget."""
        self._origin_s -= max(0.0, spent_s - self.spent_s)
        self.rig.set_deadline(self._origin_s + self._usable_s)

    def note(self, event: Event) -> None:
        self.journal.add(replace(event, spent_s=self.spent_s))
        if line := self._line(event):
            self.listener.say(line)

    def measure(
        self,
        settings: Settings,
        stage: Stage,
        *,
        seed: int | None = None,
        fresh: bool = False,
        against: dict[str, Any] | None = None,
        hopeless: Callable[[Progress], Cut | None] = lambda progress: None,
        last_try: bool = False,
    ) -> Measured | None:
        """One run, or None after a crash. Raises OutOfTime, and Crashed where the baseline itself fails."""
        settings, load = without_defaults(settings), self.load if seed is None else replace(self.load, seed=seed)
        cuts: list[Cut] = []

        def watch(progress: Progress) -> bool:
            self.listener.watch(progress)
            cuts.extend(filter(None, [hopeless(progress)]))
            return bool(cuts)

        try:
            start_s = self._apply(settings, f"{DOING[stage]}: {format_settings(settings)}", fresh)
            began_s = self.rig.now_s()
            run = self.rig.run(load, watch)
        except Outage:
            return self.measure(settings, stage, seed=seed, fresh=fresh, against=against, hopeless=hopeless)
        except Crashed as crash:
            if settings or stage == "baseline" or last_try:
                self._crashed(settings, crash)
                return None
            self._up = None
            self.listener.say("The baseline, which ran before, has crashed. It gets one more try.")
            return self.measure(settings, stage, seed=seed, fresh=fresh, against=against, last_try=True)
        if run.cut_short and not cuts:
            raise OutOfTime
        summary, cut = summarize(run), cuts[0] if run.cut_short else None
        if stage == "baseline":
            self._begin(run, summary)
        with uninterrupted():
            measured = Measured(
                settings=settings,
                key=settings_key(settings),
                stage=stage,
                seed=load.seed,
                start=self._start,
                start_s=start_s,
                file=self.journal.keep(run),
                run_s=self.rig.now_s() - began_s,
                summary=summary,
                bounds=latency_bounds(run, self.limits),
                lost=lost_requests(run),
                garbled=garbled_replies(run),
                cut=cut,
                at_least={cut.figure: cut.seen} if cut and "ttft" in cut.figure else {},
                idle_cap=bool((cap_w := settings.get(POWER_LIMIT)) and cap_not_binding([run], cap_w)),
                against=against,
            )
            self.note(measured)
        return measured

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

    def _apply(self, settings: Settings, step: str, fresh: bool) -> float | None:
        """The time that a start took, where one was needed."""
        if self.left_s <= 0:
            raise OutOfTime
        self.listener.budget(self.spent_s, self.study.budget_s)
        self.listener.step(step)
        restarts, began_s = fresh or not self.is_up(settings), self.rig.now_s()
        if restarts:
            self._up, self._start = None, self._start + 1
        # A start that hangs must not use up a budget that is shorter than the start's own timeout.
        patience_s = max(HUNG_START * self.start_s, HUNG_SHARE * self.study.budget_s)
        impatient = bool(settings) and patience_s < self.left_s
        try:
            self.rig.set_deadline(began_s + patience_s if impatient else self._origin_s + self._usable_s)
            self.rig.apply(settings, fresh_start=fresh)
        except OutOfTime:
            if not impatient:
                raise
            raise Crashed(f"It hung: it was not serving after {format_seconds(patience_s)}.") from None
        finally:
            self.rig.set_deadline(self._origin_s + self._usable_s)
        self._up = restart_key(settings)
        return self.rig.now_s() - began_s if restarts else None

    def _crashed(self, settings: Settings, crash: Crashed) -> None:
        started, self._up = self.is_up(settings), None
        if not settings:
            raise Crashed(f"The baseline failed, so the study can't go on. {crash}") from None
        self.note(Crash(settings=dict(settings), started=started, reason=str(crash)))

    def _begin(self, run: Run, summary: Summary) -> None:
        if not summary.requests.ok:
            errors = [request.error for request in run.requests if request.error]
            cause = f"The first error: {errors[0]}" if errors else "None ended in time: give a longer --duration."
            raise PerwattError(f"No request succeeded under the baseline. {cause}")
        if value(summary, self.goal) is None:
            raise PerwattError(
                f"The baseline's run gave no {goal_figure(self.goal)}. Try a longer run or another goal."
            )
        if not self.journal.all(Began):
            self.note(Began(goal=self.goal, plan=self.plan, facts=self.rig.facts))

    def _line(self, event: Event) -> str | None:
        match event:
            case Measured(stage="search") if event.settings:
                return f"{self._first_sight(event)}{' (simulated)' if self.rig.facts.simulated else ''}"
            case Crash():
                return f"{format_settings(event.settings)}: crashed. {event.reason}".partition("\n")[0]
            case Look():
                recipe = format_settings(event.settings)
                return f"Confirming {recipe} against the baseline on {event.pairs} fresh pairs of runs."
            case Judged():
                return f"After {event.pairs} pairs, {event.outcome}: {reason_text(event.reason)}"
        return None

    def _first_sight(self, run: Measured) -> str:
        if run.cut:
            return f"{format_settings(run.settings)}: cut short, {reason_text(run.cut)}"
        if run.idle_cap and len(run.settings) == 1:
            return f"{format_settings(run.settings)}: the cap is not binding"
        breaches = (breach for breach in self.breaches(run.summary, self.baseline) if breach.figure != self.goal)
        fault = losses([run], self.runs[:1], self.study.tolerance) or next(breaches, None)
        return trial_line(run.settings, self.goal, lead(self.goal, self.baseline, run.summary), fault)
