"""The search for flat latency: a coordinate search over the plan's levers, in which every trial has its pace.

Speed alone saves little at a fixed arrival rate, and a pace alone has no room. A model that learns each knob's effect
from trials would drop both, so this search tries them together first. It is deterministic, and keeps no state but what
`measure` returns. The tuner therefore replays it from the journal, and the simulator can run it directly.
"""

from typing import Any

from perwatt.knobs.families import needs_restart
from perwatt.records.plan import Lever, Plan
from perwatt.records.settings import without
from perwatt.tune.flat.outcome import Outcome
from perwatt.tune.flat.pace_fit import Measure, fit_pace, sets_latency

WORTH_A_MOVE = 0.5  # of min_gain
WORTH_AN_EARLY_FIT = 10  # times that. A pace that gains less alone is fitted only once the engine is faster.


class Descent:
    def __init__(self, plan: Plan, measure: Measure, min_gain: float) -> None:
        self._plan, self._measure, self._threshold = plan, measure, WORTH_A_MOVE * min_gain

    def first_pass(self, baseline: Outcome) -> Outcome:
        """Most of the gain, for one restart: the pace, then all that speeds the engine up, then the clock."""
        best = self._paced_baseline(baseline)
        speedups = [lever for lever in self._plan.levers if lever.speeds_up]
        together: dict[str, Any] = {}
        for lever in speedups:
            if not together.keys() & lever.knobs:
                together |= lever.steps[lever.first]
        if together and (found := self._better(best, together)):
            best = found
        else:  # One of them fails, or costs more than the others gain.
            for lever in speedups:
                best = self._walk(best, lever, max_moves=0)
        return self._with_live_settings(best)

    def refine(self, best: Outcome) -> Outcome:
        """Move each lever that needs a restart while that helps, such as the draft length."""
        before = best
        for lever in filter(_restarts, self._plan.levers):
            best = self._walk(best, lever)
        return best if best is before else self._with_live_settings(best)

    def _paced_baseline(self, baseline: Outcome) -> Outcome:
        """The baseline's engine with its paces. It keeps the shared pace even if that gains nothing yet."""
        shared, *own = self._plan.paces
        settings = {shared: self._plan.paces[shared], **self._plan.with_pace}
        if (best := self._measure(settings)) is None:
            return Outcome(settings, 0.0, baseline.slack, baseline.simulated)
        can_speed_up = any(lever.speeds_up for lever in self._plan.levers)
        if not can_speed_up or best.gain > WORTH_AN_EARLY_FIT * self._threshold:
            # If no pace gains here, the first is kept, since a faster engine may have room for it.
            fitted = fit_pace(best, shared, self._measure)
            best = fitted if fitted.value > self._threshold else best
        for knob in own:
            if tried := self._measure({**best.settings, knob: self._plan.paces[knob]}):
                fitted = fit_pace(tried, knob, self._measure)
                best = fitted if fitted.value > best.value + self._threshold else best
        return best

    def _with_live_settings(self, best: Outcome) -> Outcome:
        """Fit what needs no restart: the clock, and then the paces."""
        for lever in self._plan.levers:
            if not _restarts(lever):
                best = self._walk(best, lever)
        for knob in self._plan.paces:
            if knob in best.settings:
                best = fit_pace(best, knob, self._measure)
        return best

    def _walk(self, best: Outcome, lever: Lever, max_moves: int | None = None) -> Outcome:
        """Turn the lever on if it is off, and move it a step at a time while that helps. Only pruning turns it off."""
        steps = lever.steps
        place = next((i for i, step in enumerate(steps) if step.items() <= best.settings.items()), None)
        if place is None:
            # If the usual step is too much, the mildest may still help.
            for place in dict.fromkeys([lever.first, 0]):
                if found := self._better(best, steps[place], lever):
                    best = found
                    break
            else:
                return best
        for direction in (1, -1):
            start = place
            while 0 <= place + direction < len(steps) and abs(place - start) != max_moves:
                if not (found := self._better(best, steps[place + direction], lever)):
                    break
                best, place = found, place + direction
            if place != start:
                break
        return best

    def _better(self, best: Outcome, change: dict[str, Any], lever: Lever | None = None) -> Outcome | None:
        """The outcome of this change, if it beats `best` at the same pace or at a faster one."""
        replaced = [other for other in self._plan.levers if lever and other.knobs & lever.knobs]
        kept = without(best.settings, *(knob for other in replaced for knob in other.knobs))
        if (outcome := self._measure(kept | change)) is None:
            return None
        unsafe = [limit for limit in outcome.slack if not outcome.is_safe(limit)]
        for knob in self._plan.paces:
            curable = unsafe and all(sets_latency(knob, outcome.settings, limit) for limit in unsafe)
            if curable and knob in outcome.settings and outcome.gain > best.value + self._threshold:
                outcome = fit_pace(outcome, knob, self._measure, max_runs=2)
        return outcome if outcome.value > best.value + self._threshold else None


def _restarts(lever: Lever) -> bool:
    return any(map(needs_restart, lever.knobs))
