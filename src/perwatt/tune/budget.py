"""How much time a study has left, and what a start, a run and a check of the text would cost."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from perwatt.engines.setting_rules import compile_key
from perwatt.knobs.families import restart_key
from perwatt.knobs.pace import server_pace_s
from perwatt.records.load import DEFAULT_DURATION_S
from perwatt.records.settings import Settings
from perwatt.tune.gate import LONG_TOKENS
from perwatt.tune.history import History

TIME_MARGIN = 1.05  # Estimates of time are multiplied by this before they are compared with what is left.
ADVICE_MARGIN = 1.2  # A suggested budget is generous, because a second request for more time costs more than waiting.
STOPPING_S, STOPPING_SHARE = 10.0, 0.02  # The smaller of the two is kept back for stopping the engine.
GATE_REPLIES = 2.5  # The output gate, fidelity included, takes about as long as this many of its long replies.
RECENT_STARTS = 4  # Only recent starts are averaged, because the first may also download the model.


class EngineKey(NamedTuple):
    """Settings with equal keys can be measured on one start of the engine."""

    restart_key: str
    live_pace: bool  # Each request carries its own pace.
    server_pace_s: float | None


def engine_key(settings: Settings, *, live_pace: bool) -> EngineKey:
    return EngineKey(restart_key(settings), live_pace, None if live_pace else server_pace_s(settings))


def usable_s(history: History) -> float:
    return history.budget_s - min(STOPPING_S, STOPPING_SHARE * history.budget_s)


@dataclass(frozen=True, eq=False)
class Budget:
    """The budget at one moment. Costs are estimated from the starts and runs in the history."""

    history: History
    spent_s: float
    running: EngineKey | None = None  # the engine that is up
    live_pace: bool = False  # whether the search can change the pace without a restart

    @property
    def left_s(self) -> float:
        return usable_s(self.history) - self.spent_s

    @cached_property
    def cold_start_s(self) -> float:
        """A start that has to compile its graphs."""
        return fmean(self._starts.cold_s[-RECENT_STARTS:] or [self.history.facts.restart_s])

    def start_s(self, settings: Settings) -> float:
        """A start that finds its graphs compiled takes less than half as long, unless a container keeps no cache."""
        warm = self._starts.warm_s and compile_key(settings, self.history.facts) in self._starts.compiled
        return fmean(self._starts.warm_s[-RECENT_STARTS:]) if warm else self.cold_start_s

    def run_s(self, settings: Settings, *, in_proof: bool = False) -> float:
        """One measurement, at every level of load that it needs."""
        history = self.history
        planned_s = (history.load.duration_s or DEFAULT_DURATION_S) + history.load.warmup_s
        complete = [run for run in history.runs_of(settings) or history.runs if not run.cut] or history.runs[:1]
        level_s = fmean([run.run_s / (len(run.levels) or 1) for run in complete] or [planned_s])
        return level_s * len(history.every_level if in_proof else history.searched_levels)

    @property
    def level_s(self) -> float:
        """A run at one level of load."""
        return self.run_s({}) / len(self.history.searched_levels)

    @property
    def trial_s(self) -> float:
        """A cold start and a measurement."""
        return self.cold_start_s + self.run_s({})

    def gate_s(self, settings: Settings) -> float:
        """The output gate, once the engine is up. It is zero where these settings need no further check."""
        if not self.history.text_settings(settings) or self.history.has_text_sample(settings):
            return 0.0
        return GATE_REPLIES * LONG_TOKENS * (self.history.baseline.tpot_s.p50 or 0.0)

    def is_up(self, settings: Settings, *, deployed: bool = False) -> bool:
        """Whether these settings need no restart. A `deployed` engine has its pace in its command."""
        return self.running == engine_key(settings, live_pace=self.live_pace and not deployed)

    def cost_s(self, settings: Settings) -> float:
        """A trial of these settings now, with a start if they need one."""
        return self.run_s(settings) + (0 if self.is_up(settings) else self.start_s(settings))

    def fits(self, settings: Settings, within_s: float) -> bool:
        return TIME_MARGIN * self.cost_s(settings) <= within_s

    def suggested_s(self, more_s: float) -> float:
        """A budget with room for this much more work, and at least a minute above the present one."""
        return max(ADVICE_MARGIN * (self.spent_s + more_s), 60 * (math.floor(self.history.budget_s / 60) + 1))

    @cached_property
    def _starts(self) -> "_Starts":
        starts = _Starts([], [], set())
        for run in self.history.runs:
            if run.start_s is not None:
                key = compile_key(run.settings, self.history.facts)
                (starts.warm_s if key in starts.compiled else starts.cold_s).append(run.start_s)
                starts.compiled.add(key)
        return starts


class _Starts(NamedTuple):
    cold_s: list[float]
    warm_s: list[float]
    compiled: set[str]  # the compile keys of all starts so far
