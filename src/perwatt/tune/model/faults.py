"""What went wrong with which settings, and what that says of the settings that have not been tried."""

import re
from itertools import combinations

import numpy as np

from perwatt.analysis.output_checks import judge_output
from perwatt.knobs.families import restart_key, restart_part, short_name
from perwatt.records.settings import Settings, settings_key
from perwatt.results.journal import Crash, Gated
from perwatt.tune.losses import losses
from perwatt.tune.model.gp import Floats, Points
from perwatt.tune.model.space import Space
from perwatt.tune.runner import TrialRunner

BLAME = 0.7  # the chance that the one new value in a crash will crash again beside other values
HOPELESS_RISK = 0.95  # three such crashes
_REFUSED = re.compile(r"unrecognized arguments?|invalid (choice|argument|\w+ value)|unknown (argument|option)", re.I)


class Faults:
    def __init__(self, runner: TrialRunner, space: Space) -> None:
        self._space = space
        self.measured = {run.key for run in runner.runs}
        self._crashes = runner.journal.all(Crash)
        samples = runner.journal.all(Gated)
        baseline = next((gated.sample for gated in samples if not gated.settings), None)
        judged = [(gated.settings, judge_output(baseline, gated.sample)) for gated in samples if gated.settings]
        self._bad_text = [(part, fault) for part, fault in judged if fault]
        # The gate asks a few questions of an idle engine, and only where a knob is known to be risky.
        self._bad_text += [
            (restart_part(run.settings) or run.settings, str(run.garbled))
            for run in runner.runs
            if run.settings and run.garbled.exceeds(runner.runs[0].garbled)
        ]
        searched = [run for run in runner.runs if run.against is None]
        usual, tolerance = [run for run in searched if not run.settings], runner.study.tolerance
        self.lossy = {
            run.key: (run.settings, why)
            for run in searched
            if run.settings and (why := losses([run], usual, tolerance))
        }
        self._sound = space.points(run.settings for run in runner.runs if run.key not in self.lossy)
        ran = {restart_key(run.settings) for run in runner.runs}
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
        """These settings are never to be started, or started again."""
        if not self._crashes and not self._bad_text:
            return False
        crashes = settings_key(settings) in self._crashed or restart_key(settings) in self._dead_starts
        return crashes or self.bad_text(settings) is not None

    def open_to_try(self, settings: Settings) -> bool:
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
                safe *= 1 - np.where(exact & certain, 1.0, BLAME * beyond) / len(suspects)
        return 1 - safe

    def _suspects(self, point: Points, reason: str) -> tuple[list[list[int]], bool]:
        """The smallest sets of a failure's values that have never worked, and whether the engine refused them."""
        changed = np.flatnonzero(point).tolist()
        for size in (1, 2):
            groups = [list(knobs) for knobs in combinations(changed, size)]
            if new := [knobs for knobs in groups if not (self._sound[:, knobs] == point[knobs]).all(axis=1).any()]:
                named = [knobs for knobs in new if all(self._named(knob, reason) for knob in knobs)]
                return named or new, bool(named and size == 1 and _REFUSED.search(reason))
        return [], False

    def _named(self, knob: int, reason: str) -> bool:
        return short_name(self._space.knobs[knob]).replace("_", "-") in reason.replace("_", "-")

    def _beyond(self, knob: int, failed: int) -> Points:
        """For each value of a knob, whether it lies at the one that failed, or past it as seen from the default."""
        places = self._space.places[knob]
        past = (places - places[failed]) * (places[failed] - places[0]) > 0
        return np.array(past | (np.arange(len(places)) == failed), dtype=np.intp)
