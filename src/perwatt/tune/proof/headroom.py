"""How much more traffic a recipe takes, and how much the baseline takes.

A setting holds at a rate if it meets the SLOs, fails no more requests than usual, and builds no queue. One that does
not hold at the wanted rate above the peak can't win, unless the baseline does not hold there either.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from perwatt.analysis.capacity import next_rate
from perwatt.knobs.families import GPU, is_pace, moves_the_engine
from perwatt.records.load import Load
from perwatt.records.metric import ENERGY
from perwatt.records.reasons import Headroom
from perwatt.records.settings import Settings
from perwatt.records.units import parse_seconds
from perwatt.results.journal import Probed
from perwatt.tune.budget import TIME_MARGIN, Budget
from perwatt.tune.catalogue.fewer_gpus import gpus_in_use
from perwatt.tune.history import History
from perwatt.tune.paces import rounded_pace
from perwatt.workload.scale import at_rate, rate_of, steady

STRIDE = 3.0  # The rate moves up or down by this factor until the capacity lies between two rates.
PRECISION = 1.15  # One short run can't place the capacity more finely.
SIMULATED_PRECISION = 1.04  # Speculation may cost a few percent, which a coarse search would show as 13%.
MAX_PROBES, USUAL_PROBES = 9, 5  # for each side
FASTER, CLEARLY_FASTER = 0.7, 0.85  # times a pace that lacked headroom: the next to try, and the slowest to test
MAX_BUDGET_SHARE = 0.12  # that is kept from the search


class Probe(NamedTuple):
    settings: Settings
    rate_per_s: float
    load: Load


def headroom_s(budget: Budget) -> float:
    """The time to keep for the probes. For a closed loop, capacity is measured only if time remains after the proof."""
    history = budget.history
    if history.goal != ENERGY or not rate_of(history.peak_load):
        return 0.0
    return min(2 * (budget.cold_start_s + USUAL_PROBES * budget.level_s), MAX_BUDGET_SHARE * history.budget_s)


def headroom_probe(history: History, budget: Budget, recipe: Settings, keep_s: float = 0.0) -> Probe | None:
    """The next run that decides whether this recipe has headroom, if the budget has room for it and `keep_s` more."""
    if history.goal != ENERGY or not (history.wanted_per_s and history.study.headroom):
        return None
    sides: list[Settings] = [*([{}] if history.short_of_headroom else []), *([recipe] if recipe else [])]
    for settings in sides:
        if not any(probe.rate_per_s == history.wanted_per_s for probe in _probes(history, settings)):
            return _probe(history, settings, history.wanted_per_s) if _has_time(budget, keep_s) else None
    return None


def likely_short_of_headroom(history: History, settings: Settings) -> bool:
    """Whether they share the likeliest cause with settings that were short. Testing each would use up the budget."""
    causes = (_likeliest_cause(history, short) for short in history.short_of_headroom)
    return any(all(_no_safer(knob, settings.get(knob), value) for knob, value in cause.items()) for cause in causes)


def with_faster_paces(history: History) -> list[dict[str, Any]]:
    """Settings that were short because of a pace, with a faster one. Most of the saving is often still there."""
    return [
        short
        | {knob: rounded_pace(FASTER * _pace_s(knob, short[knob])) for knob in cause if _pace_s(knob, short[knob])}
        for short in history.short_of_headroom
        if all(map(is_pace, cause := _likeliest_cause(history, short)))
    ]


def _no_safer(knob: str, value: Any, failed: Any) -> bool:
    """A pace must be clearly faster than one that failed to be worth another test."""
    if value is not None and (failed_s := _pace_s(knob, failed)):
        return _pace_s(knob, value) > CLEARLY_FASTER * failed_s
    return bool(value == failed)


def _pace_s(knob: str, value: Any) -> float:
    """It is 0 for any other knob."""
    return parse_seconds(value, knob) if is_pace(knob) and isinstance(value, str) else 0.0


def _likeliest_cause(history: History, settings: Settings) -> dict[str, Any]:
    """Fewer GPUs cost the most capacity, then slower ones. A pace lets go under load, so it is blamed last."""
    fewer_gpus = gpus_in_use(settings, history.facts) < gpus_in_use({}, history.facts)
    suspects = [*([moves_the_engine] if fewer_gpus else []), GPU.owns, is_pace]
    parts = ({knob: value for knob, value in settings.items() if suspect(knob)} for suspect in suspects)
    return next(filter(None, parts), dict(settings))


def next_probe(history: History, budget: Budget) -> Probe | None:
    """The next run above the study's load. The recipe's come first, so that a short budget still checks it."""
    if probe := headroom_probe(history, budget, history.winner.settings if history.winner else {}):
        return probe
    # Where the baseline stands, its capacity still says how many replicas each level of load needs.
    if history.goal != ENERGY or not (history.winner or history.day) or not _has_time(budget):
        return None
    recipe, wanted = history.winner.settings if history.winner else {}, [_wanted_per_s(history)]
    if history.study.allow_live:  # A server that has other work is not driven into overload.
        return _bisect(history, recipe, wanted, 1)
    held, failed = _bounds(history, recipe)
    return _bisect(history, recipe, wanted, MAX_PROBES) or (
        _bisect(history, {}, [failed, held], MAX_PROBES) if failed < math.inf else None
    )


def headroom(history: History, recipe: Settings) -> Headroom:
    (held, failed), (before, before_failed) = _bounds(history, recipe), _bounds(history, {})
    peak_per_s, is_open = _peak_per_s(history), bool(rate_of(history.peak_load))
    known = failed <= PRECISION**2 * held and before_failed <= PRECISION**2 * before
    gave_up = known and held * PRECISION < before
    return Headroom(
        peak_per_s=peak_per_s,
        held_per_s=held if _probes(history, recipe) else None,
        baseline_per_s=before if known else None,
        wanted_per_s=_wanted_per_s(history),
        # A closed loop fills any server, so there it counts only where the recipe is the cause.
        too_little=held < _wanted_per_s(history) and failed < math.inf and (is_open or gave_up),
    )


def _has_time(budget: Budget, keep_s: float = 0.0) -> bool:
    return TIME_MARGIN * (budget.cold_start_s + budget.level_s) + keep_s <= budget.left_s


def _wanted_per_s(history: History) -> float:
    return history.wanted_per_s or (1 + history.study.headroom) * _peak_per_s(history)


def _peak_per_s(history: History) -> float:
    return rate_of(history.peak_load) or history.baseline.requests.sent / history.baseline.duration_s or 1.0


def _probes(history: History, settings: Settings) -> list[Probed]:
    return [probe for probe in history.all(Probed) if probe.settings == settings]


def _bounds(history: History, settings: Settings) -> tuple[float, float]:
    """The highest rate that held, and the lowest that failed. The proof has shown the recipe to hold at the peak."""
    probes = _probes(history, settings)
    failed = min((probe.rate_per_s for probe in probes if not probe.held), default=math.inf)
    proved = settings or not history.breaches(history.baseline, history.baseline)
    rates = [rate_of(history.peak_load) if proved else 0.0, *(probe.rate_per_s for probe in probes if probe.held)]
    return max((rate for rate in rates if rate < failed), default=0.0), failed


def _bisect(history: History, settings: Settings, first_rates: Sequence[float], max_probes: int) -> Probe | None:
    held, failed = _bounds(history, settings)
    precision = SIMULATED_PRECISION if history.facts.simulated and history.plan.levers else PRECISION
    if len(_probes(history, settings)) >= max_probes or failed <= precision * held:
        return None
    rate = next((rate for rate in first_rates if held < rate < failed), next_rate(held, failed, STRIDE))
    return _probe(history, settings, rate)


def _probe(history: History, settings: Settings, rate_per_s: float) -> Probe:
    return Probe(settings, rate_per_s, steady(at_rate(history.peak_load, rate_per_s)))
