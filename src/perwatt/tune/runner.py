"""The tuner's hands: it puts settings on the rig, measures them, writes down what happened, and keeps the budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.gpu_checks import cap_not_binding
from perwatt.analysis.summary import summarize
from perwatt.knobs.catalogue.plan import Plan
from perwatt.knobs.catalogue.rules import changes_text
from perwatt.records.errors import Crashed, OutOfTime, PerwattError
from perwatt.records.load import DEFAULT_DURATION_S, Load
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings, format_settings, restart_part, settings_key, without_defaults
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds
from perwatt.report.phrases import goal_figure
from perwatt.report.progress import LiveProgress
from perwatt.rigs.protocol import Rig
from perwatt.system.signals import uninterrupted
from perwatt.tune.journal import Began, Crash, Event, Gated, Journal, Judged, Measured, Stage
from perwatt.tune.limits import latency_bounds, limits_of
from perwatt.tune.losses import losses, lost_requests
from perwatt.tune.merit import in_words, lead, value
from perwatt.tune.proof.gate import LONG_TOKENS, judge_output, sample_output
from perwatt.tune.search.cutoff import Cut, hopeless

DOING = {"baseline": "Measuring", "search": "Trying", "prune": "Pruning", "confirm": "Confirming", "explain": "Parts"}


class TrialRunner:
    def __init__(self, study: Study, rig: Rig, journal: Journal, goal: str, plan: Plan, load: Load) -> None:
        self.study, self.rig, self.journal, self.goal, self.plan, self.load = study, rig, journal, goal, plan, load
        self.limits = limits_of(study)
        self.live: LiveProgress | None = None
        # Where several nodes search side by side: how many, and whether another has taken these settings.
        self.lanes = 1
        self.elsewhere: Callable[[Settings], bool] = lambda settings: False
        self._origin_s = rig.now_s() - journal.spent_s
        self._usable_s = study.budget_s - min(10.0, 0.02 * study.budget_s)  # The rest is for stopping the engine.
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
        return fmean(times[-4:]) if times else self.rig.facts.restart_s  # The first start may download and compile.

    def run_s(self, settings: Settings) -> float:
        whole = [run.run_s for run in self.runs_of(settings) or self.runs if not run.cut]
        return fmean(whole or [run.run_s for run in self.runs[:1]] or [planned_run_s(self.load)])

    def is_up(self, settings: Settings) -> bool:
        return self._up == settings_key(restart_part(settings))

    def cost_s(self, settings: Settings) -> float:
        return self.run_s(settings) + (0 if self.is_up(settings) else self.start_s)

    def catch_up(self, spent_s: float) -> None:
        """Count at least so much of the budget as spent: lanes share one budget."""
        self._origin_s -= max(0.0, spent_s - self.spent_s)
        self.rig.set_deadline(self._origin_s + self._usable_s)

    def note(self, event: Event) -> None:
        self.journal.add(replace(event, spent_s=self.spent_s))

    def say(self, text: str) -> None:
        if self.live:
            self.live.say(text)

    def measure(
        self,
        settings: Settings,
        stage: Stage,
        *,
        seed: int | None = None,
        fresh: bool = False,
        against: dict[str, Any] | None = None,
    ) -> Measured | None:
        """One run, or None after a crash. Raises OutOfTime, and Crashed where the baseline itself fails."""
        settings = without_defaults(settings)
        try:
            return self._measure(settings, stage, seed, fresh, against)
        except Crashed:
            if stage == "baseline":
                raise
        self.say("The baseline, which ran before, has crashed. It gets one more try.")
        return self._measure(settings, stage, seed, fresh, against)

    def _measure(
        self, settings: dict[str, Any], stage: Stage, seed: int | None, fresh: bool, against: dict[str, Any] | None
    ) -> Measured | None:
        load = self.load if seed is None else replace(self.load, seed=seed)
        cuts: list[Cut] = []

        def watch(progress: Progress) -> bool:
            if self.live:
                self.live.watch(progress)
            if stage == "search" and settings and (cut := hopeless(progress, self.baseline, self.limits, self.goal)):
                cuts.append(cut)
            return bool(cuts)

        with self._minding(settings):
            start_s = self._apply(settings, f"{DOING[stage]}: {format_settings(settings)}", fresh)
            began_s = self.rig.now_s()
            run = self.rig.run(load, watch)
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
                    cut=cut.reason if cut else None,
                    at_least=cut.at_least if cut else {},
                    idle_cap=bool((cap_w := settings.get("gpu.power-limit")) and cap_not_binding([run], cap_w)),
                    against=against,
                )
                self.note(measured)
            self._tell(measured)
            return measured
        return None

    def text_part(self, settings: Settings) -> dict[str, Any]:
        facts = self.rig.facts
        return {knob: settings[knob] for knob in changes_text(settings, facts)} if facts.makes_text else {}

    def gate_s(self, settings: Settings) -> float:
        """About what `gate` would take once the engine is up."""
        if not self.text_part(settings) or self._sampled(settings):
            return 0.0
        return 1.5 * LONG_TOKENS * (self.baseline.tpot_s.p50 or 0.0)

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
        if not self._sampled(settings):
            with self._minding(settings):
                self._apply(settings, f"Checking the text: {format_settings(settings)}", False)
                self.note(Gated(settings=self.text_part(settings), sample=sample_output(self.rig, self.study)))

    def _apply(self, settings: Settings, step: str, fresh: bool) -> float | None:
        """The time that a start took, where one was needed."""
        if self.left_s <= 0:
            raise OutOfTime
        if self.live:
            self.live.budget(self.spent_s, self.study.budget_s)
            self.live.step(step)
        restarts, began_s = fresh or not self.is_up(settings), self.rig.now_s()
        if restarts:
            self._up, self._start = None, self._start + 1
        # A start that hangs must not use up a budget that is shorter than the start's own timeout.
        patience_s = max(10 * self.start_s, self.study.budget_s / 4)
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
        self._up = settings_key(restart_part(settings))
        return self.rig.now_s() - began_s if restarts else None

    @contextmanager
    def _minding(self, settings: Settings) -> Iterator[None]:
        try:
            yield
        except Crashed as crash:
            started, self._up = self.is_up(settings), None
            if not settings:
                raise Crashed(f"The baseline failed, so the study can't go on. {crash}") from None
            self.note(Crash(settings=dict(settings), started=started, reason=str(crash)))
            self.say(f"{format_settings(settings)}: crashed. {str(crash).partition(chr(10))[0]}")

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

    def _tell(self, run: Measured) -> None:
        if self.live and run.stage == "search" and run.settings:
            label = " (simulated)" * self.rig.facts.simulated
            self.say(f"{format_settings(run.settings)}: {_first_sight(self, run)}{label}")


def _first_sight(runner: TrialRunner, run: Measured) -> str:
    if run.cut:
        return f"cut short, {run.cut}"
    if run.idle_cap and len(run.settings) == 1:
        return "the cap is not binding"
    summary, baseline = run.summary, runner.baseline
    gained = f"{goal_figure(runner.goal)} {in_words(runner.goal, lead(runner.goal, baseline, summary))}"
    broken = [limit for limit in runner.limits if limit.broken(summary, baseline) and limit.figure != runner.goal]
    worst = min(broken, key=lambda limit: limit.slack(summary, baseline) or 0.0, default=None)
    fault = losses([run], runner.runs[:1], runner.study.tolerance) or (worst and worst.breach(summary, baseline))
    return f"{gained}, {'and' if gained.endswith('worse') else 'but'} {fault}" if fault else gained


def planned_run_s(load: Load) -> float:
    return (load.duration_s or DEFAULT_DURATION_S) + load.warmup_s
