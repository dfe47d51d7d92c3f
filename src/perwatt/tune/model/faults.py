"""What went wrong with which settings, and what that says of the settings that have not been tried."""

import re
from itertools import combinations

import numpy as np

from perwatt.analysis.output_checks import judge_output
from perwatt.knobs.families import restart_key, restart_part, short_name
from perwatt.records.settings import Settings, settings_key
from perwatt.results.journal import Crash, Gated
from perwatt.tune.fidelity import judge_fidelity
from perwatt.tune.history import History
from perwatt.tune.losses import losses
from perwatt.tune.space import Floats, Points

REPEAT_CRASH_CHANCE = 0.7  # that the only new value in a crash will crash again beside other values
MAX_RISK = 0.95  # Settings with a higher risk are not tried. It takes three such crashes.
_REFUSED = re.compile(r"unrecognized arguments?|invalid (choice|argument|\w+ value)|unknown (argument|option)", re.I)


class Faults:
    def __init__(self, history: History) -> None:
        self._space = space = history.space
        self.measured = {run.key for run in history.runs}
        self._crashes = history.all(Crash)
        samples = history.all(Gated)
        baseline = next((gated.sample for gated in samples if not gated.settings), None)
        named = bool(history.study.knobs) and not history.study.quantize
        judged = [
            (
                gated.settings,
                judge_output(baseline, gated.sample)
                or judge_fidelity(gated.fidelity, gated.settings, history.facts, named=named),
            )
            for gated in samples
            if gated.settings
        ]
        self._bad_text = [(part, fault) for part, fault in judged if fault]
        # Measured replies count too, since the gate only samples an idle engine, and only for knobs known to be risky.
        self._bad_text += [
            (restart_part(run.settings) or run.settings, str(run.garbled))
            for run in history.runs
            if run.settings and run.garbled.exceeds(history.runs[0].garbled)
        ]
        searched = [run for run in history.runs if run.against is None]
        usual, tolerance = [run for run in searched if not run.settings], history.study.tolerance
        self.lossy = {
            run.key: (run.settings, why)
            for run in searched
            if run.settings and (why := losses([run], usual, tolerance))
        }
        self._worked = space.points(run.settings for run in history.runs if run.key not in self.lossy)
        ran = {restart_key(run.settings) for run in history.runs}
        self._dead_starts = {
            key
            for crash in self._crashes
            if (key := restart_key(crash.settings)) not in ran
            and (not crash.started or key == settings_key(crash.settings))
        }
        self._crashed = {settings_key(crash.settings): crash.reason for crash in self._crashes}

    def crash(self, settings: Settings) -> str | None:
        return self._crashed.get(settings_key(settings))

    def bad_text(self, settings: Settings) -> str | None:
        for part, fault in self._bad_text:
            if settings_key({knob: settings[knob] for knob in part if knob in settings}) == settings_key(part):
                return fault
        return None

    def banned(self, settings: Settings) -> bool:
        """Whether these settings must never be started, because they are known to crash or to corrupt the text."""
        if not self._crashes and not self._bad_text:
            return False
        crashes = settings_key(settings) in self._crashed or restart_key(settings) in self._dead_starts
        return crashes or self.bad_text(settings) is not None

    def open_to_try(self, settings: Settings) -> bool:
        """Whether these settings are valid, have no run yet, and are not banned."""
        new = settings_key(settings) not in self.measured
        return new and self._space.refusal(settings) is None and not self.banned(settings)

    def risk(self, points: Points) -> Floats:
        """The chance at each point of a crash, or of lost requests."""
        safe = np.ones(len(points))
        failures = [(crash.settings if crash.started else restart_part(crash.settings), crash.reason)
                    for crash in self._crashes]  # fmt: skip
        for settings, reason in (*failures, *((settings, "") for settings, _ in self.lossy.values())):
            point = self._space.points([settings])[0]
            suspects, certain = self._suspects(point, reason)
            for knobs in suspects:
                exact = (points[:, knobs] == point[knobs]).all(axis=1)
                beyond = np.all([self._beyond(knob, point[knob])[points[:, knob]] for knob in knobs], axis=0)
                safe *= 1 - np.where(exact & certain, 1.0, REPEAT_CRASH_CHANCE * beyond) / len(suspects)
        return 1 - safe

    def _suspects(self, point: Points, reason: str) -> tuple[list[list[int]], bool]:
        """The smallest sets of a failure's values that have never worked, and whether the engine refused them."""
        changed = np.flatnonzero(point).tolist()
        for size in (1, 2):
            groups = [list(knobs) for knobs in combinations(changed, size)]
            if new := [knobs for knobs in groups if not (self._worked[:, knobs] == point[knobs]).all(axis=1).any()]:
                named = [knobs for knobs in new if all(self._named(knob, reason) for knob in knobs)]
                return named or new, bool(named and size == 1 and _REFUSED.search(reason))
        return [], False

    def _named(self, knob: int, reason: str) -> bool:
        return short_name(self._space.knobs[knob]).replace("_", "-") in reason.replace("_", "-")

    def _beyond(self, knob: int, failed: int) -> Points:
        """For each value of a knob, whether it lies at the one that failed, or past it as seen from the default."""
        positions = self._space.positions[knob]
        past = (positions - positions[failed]) * (positions[failed] - positions[0]) > 0
        return np.array(past | (np.arange(len(positions)) == failed), dtype=np.intp)
