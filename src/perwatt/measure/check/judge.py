"""Compare stored metrics with fresh ones. Noise is proportional, so all arithmetic is on logarithms."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev

from msgspec import Struct

from perwatt.analysis.intervals import TAIL, student
from perwatt.records.check_result import CheckedFigure, CheckVerdict, FigureVerdict

LEAST_NOISE = 0.05  # The least noise assumed between engine starts, since a few runs may agree by chance.
NOISY = 2 * LEAST_NOISE  # Above this, the noise is estimated from the runs alone.
FALSE_ALARMS = 0.04  # of checks in which nothing has changed, shared out among the metrics
FEWEST_ROUNDS, MOST_ROUNDS = 2, 6
ROUNDS_TO_FAIL = 3  # Two runs say too little of a noisy machine's spread.
UNVERIFIED = math.log(2)  # A figure does not pass while its interval includes twice as bad.

Key = tuple[str | None, str]  # a level of load, and a metric's name


class Readings(Struct, frozen=True):
    """One metric. Fresh run `n` sent the same requests as stored run `n`, and the stored ones repeat in turn."""

    stored: Sequence[float]
    stored_starts: int
    now: Sequence[float | None]
    slo_s: float | None = None


def judged(readings: Mapping[Key, Readings], tolerance: float) -> tuple[list[CheckedFigure], bool]:
    """Each metric's verdict, and whether more runs are unlikely to change any of them."""
    tail = FALSE_ALARMS / max(len(readings), 2)
    outcomes = [_judge(key, each, tolerance, tail) for key, each in readings.items()]
    return [figure for figure, _ in outcomes], all(settled for _, settled in outcomes)


def overall(figures: Sequence[CheckedFigure]) -> CheckVerdict:
    verdicts = {"same" if figure.verdict == "no-worse" else figure.verdict for figure in figures}
    ranked: tuple[CheckVerdict, ...] = ("worse", "inconclusive", "better", "same")
    return next((verdict for verdict in ranked if verdict in verdicts), "inconclusive")


def _judge(key: Key, readings: Readings, tolerance: float, tail: float) -> tuple[CheckedFigure, bool]:
    level, metric = key
    rounds = len(readings.now)
    pairs = [(readings.stored[n % len(readings.stored)], now) for n, now in enumerate(readings.now) if now]
    if not pairs:
        unmeasured = CheckedFigure(
            figure=metric, level=level, stored=fmean(readings.stored), now=None, verdict="inconclusive"
        )
        return unmeasured, rounds >= FEWEST_ROUNDS
    ratios = [math.log(now / stored) for stored, now in pairs]
    stored, shift = math.exp(fmean(math.log(stored) for stored, _ in pairs)), fmean(ratios)
    stored_starts = min(readings.stored_starts, len(pairs))
    # Against several stored starts, the ratios spread with the noise of both sides.
    seen = stdev(ratios) / math.sqrt(2 if stored_starts > 1 else 1) if len(ratios) > 1 else 0.0
    noise = max(LEAST_NOISE, seen)
    sigmas = student(tail, len(ratios) - 1) if seen > NOISY else NormalDist().inv_cdf(1 - tail)
    reach = sigmas * noise * math.sqrt(1 / stored_starts + 1 / len(pairs))
    sign = -1 if metric == "throughput" else 1
    loss, worse_by = sign * shift, sign * math.expm1(shift)
    verdict: FigureVerdict = "same"
    if worse_by > tolerance:
        verdict = "worse" if loss > reach else "inconclusive"
    elif -worse_by > tolerance and -loss > reach:
        verdict = "better"
    elif loss + reach > max(UNVERIFIED, math.log1p(tolerance)):
        verdict = "inconclusive"
    elif -worse_by > tolerance:
        verdict = "no-worse"
    # The loss that the last round could call worse, and how far more rounds could still move the estimate.
    last_reach = sigmas * noise * math.sqrt(1 / stored_starts + 1 / MOST_ROUNDS)
    line, drift = max(last_reach, math.log1p(tolerance)), 2 * noise * math.sqrt(max(0, 1 / rounds - 1 / MOST_ROUNDS))
    if verdict == "worse":
        settled = rounds >= ROUNDS_TO_FAIL and loss - drift > line
    else:
        settled = rounds >= FEWEST_ROUNDS and verdict != "inconclusive" and loss + drift < line
    on_slo = _slo_verdict(readings, ratios)
    if on_slo and not (verdict == "worse" and (settled or on_slo != "worse")):
        verdict, settled = on_slo, on_slo == "worse"
    checked = CheckedFigure(
        figure=metric,
        level=level,
        stored=stored,
        now=stored * math.exp(shift),
        change=math.expm1(shift),
        low=math.expm1(shift - reach),
        high=math.expm1(shift + reach),
        verdict=verdict,
        missed_slo_s=readings.slo_s if on_slo else None,
    )
    return checked, settled or rounds >= MOST_ROUNDS


def _slo_verdict(readings: Readings, ratios: Sequence[float]) -> FigureVerdict | None:
    """None unless the stored runs met the SLO and the fresh ones miss it.

    An SLO is a fixed line, so the stored runs' noise plays no part in whether it is clearly missed now.
    """
    if readings.slo_s is None or (stored := fmean(math.log(each / readings.slo_s) for each in readings.stored)) > 0:
        return None
    if (excess := stored + fmean(ratios)) <= 1e-9:
        return None
    rounds = len(ratios)
    clear = rounds >= ROUNDS_TO_FAIL and excess > student(TAIL, rounds - 1) * stdev(ratios) / math.sqrt(rounds)
    return "worse" if clear else "inconclusive"
