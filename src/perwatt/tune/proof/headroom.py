"""How much more traffic a recipe takes, and how much the baseline did.

A setting holds at a rate where it meets the SLOs, fails no more requests than usual, and builds no queue.
"""

import math
from collections.abc import Sequence

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.summary import summarize
from perwatt.records.metric import ENERGY
from perwatt.records.reasons import Headroom
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.results.journal import Probed
from perwatt.tune.runner import SLACK, TrialRunner
from perwatt.workload.scale import at_rate, rate_of, steady

ENOUGH = 1.25  # times the peak: about a busy day's excess over a usual one
STRIDE = 3.0  # up or down, until the edge lies between two rates
PRECISION = 1.15  # One short run can't place the edge more finely.
MOST_PROBES, USUAL_PROBES = 9, 5  # of each side
MOST_KEPT = 0.12  # of the budget, from the search
MORE_FAILED = 0.01  # of the requests, above the baseline's share


def headroom_s(runner: TrialRunner) -> float:
    """The time to keep for it. A closed loop has no rate to outgrow, and gets only what is left over."""
    if runner.goal != ENERGY or not rate_of(runner.peak_load):
        return 0.0
    return min(2 * (runner.start_s + USUAL_PROBES * runner.level_s), MOST_KEPT * runner.study.budget_s)


def measure_headroom(runner: TrialRunner, recipe: Settings) -> None:
    """The recipe first, so that a short budget still checks it."""
    peak_per_s = _peak_per_s(runner)
    # A server at other work is not driven into overload.
    _bracket(runner, recipe, [ENOUGH * peak_per_s], 1 if runner.study.allow_live else MOST_PROBES)
    held, failed = _bounds(runner, recipe)
    if failed < math.inf and not runner.study.allow_live:
        _bracket(runner, {}, [failed, held], MOST_PROBES)


def headroom(runner: TrialRunner, recipe: Settings) -> Headroom:
    (held, failed), (before, before_failed) = _bounds(runner, recipe), _bounds(runner, {})
    peak_per_s, is_open = _peak_per_s(runner), bool(rate_of(runner.peak_load))
    known = failed <= PRECISION**2 * held and before_failed <= PRECISION**2 * before
    gave_up = known and held * PRECISION < before
    return Headroom(
        peak_per_s=peak_per_s,
        held_per_s=held if _probes(runner, recipe) else None,
        baseline_per_s=before if known else None,
        wanted_per_s=ENOUGH * peak_per_s,
        # A closed loop fills any server, so there it counts only where the recipe is the cause.
        too_little=held < ENOUGH * peak_per_s and failed < math.inf and (is_open or gave_up),
    )


def _peak_per_s(runner: TrialRunner) -> float:
    return rate_of(runner.peak_load) or runner.baseline.requests.sent / runner.baseline.duration_s or 1.0


def _probes(runner: TrialRunner, settings: Settings) -> list[Probed]:
    return [probe for probe in runner.journal.all(Probed) if probe.settings == settings]


def _bounds(runner: TrialRunner, settings: Settings) -> tuple[float, float]:
    """The highest rate that held, and the lowest that can't. The proof has shown the recipe to hold at the peak."""
    probes = _probes(runner, settings)
    failed = min((probe.rate_per_s for probe in probes if not probe.held), default=math.inf)
    proved = settings or not runner.breaches(runner.baseline, runner.baseline)
    rates = [rate_of(runner.peak_load) if proved else 0.0, *(probe.rate_per_s for probe in probes if probe.held)]
    return max((rate for rate in rates if rate < failed), default=0.0), failed


def _bracket(runner: TrialRunner, settings: Settings, guesses: Sequence[float], most: int) -> None:
    while len(_probes(runner, settings)) < most and SLACK * (runner.start_s + runner.level_s) <= runner.left_s:
        held, failed = _bounds(runner, settings)
        if failed <= PRECISION * held:
            return
        step = STRIDE * held if failed == math.inf else math.sqrt(held * failed) or failed / STRIDE
        rate = next((guess for guess in guesses if held < guess < failed), step)
        run = runner.probe(settings, steady(at_rate(runner.peak_load, rate)), rate)
        runner.note(Probed(settings=dict(settings), rate_per_s=rate, held=run is not None and _holds(runner, run)))


def _holds(runner: TrialRunner, run: Run) -> bool:
    summary, usual = summarize(run), runner.baseline.requests
    missed = any(slo.met is False for part in summary.classes.values() for slo in part.slo.values())
    failing = summary.requests.failed > summary.requests.sent * (2 * usual.failed / max(1, usual.sent) + MORE_FAILED)
    return not (missed or failing or growing_backlog(run))
