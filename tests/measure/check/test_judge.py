import math
import random
from collections import Counter

import pytest

from perwatt.measure.check.judge import MOST_ROUNDS, Readings, judged, overall

FIGURES = ("energy", "throughput", "main.ttft_p95", "main.tpot_p95", "main.e2e_p95")


def checked(rng, stored_starts, worsened=(), run_noise=0.03, start_noise=0.04):
    """A slow start slows every figure together, and each run adds its own noise to each."""

    def start(worse):
        slow = rng.gauss(0, start_noise)
        losses = {f: slow + rng.gauss(0, run_noise) + (math.log(1.25) if f in worse else 0) for f in FIGURES}
        return {f: math.exp(-loss if f == "throughput" else loss) for f, loss in losses.items()}

    stored, now, settled = [start(()) for _ in range(stored_starts)], [], False
    while not settled:
        now.append(start(worsened))
        readings = {(None, f): Readings([s[f] for s in stored], stored_starts, [n[f] for n in now]) for f in FIGURES}
        figures, settled = judged(readings, 0.1)
    assert len(now) <= MOST_ROUNDS
    return overall(figures)


def share_worse(repeats, *how, **noise):
    rng = random.Random(20)
    return Counter(checked(rng, *how, **noise) for _ in range(repeats))["worse"] / repeats


@pytest.mark.parametrize("stored_starts", [1, 3])
def test_noise_alone_fails_at_most_one_check_in_twenty(stored_starts):
    assert share_worse(1000, stored_starts) <= 0.05


@pytest.mark.parametrize("stored_starts", [1, 3])
@pytest.mark.parametrize("worsened", [["energy"], ["throughput"], FIGURES])
def test_a_quarter_worse_is_caught_nine_times_in_ten(stored_starts, worsened):
    assert share_worse(1000, stored_starts, worsened) >= 0.9


def test_a_far_noisier_machine_widens_the_intervals():
    assert share_worse(500, 1, run_noise=0.2, start_noise=0.1) <= 0.15


@pytest.mark.parametrize(
    ("figure", "now", "verdict"),
    [
        ("energy", 1.09, "same"),
        ("energy", 1.105, "inconclusive"),
        ("energy", 1.3, "worse"),
        ("energy", 0.7, "better"),
        ("throughput", 0.7, "worse"),
        ("throughput", 1.3, "better"),
        ("energy", None, "inconclusive"),
    ],
)
def test_worse_needs_both_the_tolerance_and_the_interval(figure, now, verdict):
    ((found,), _) = judged({(None, figure): Readings([1.0], 1, [now] * 3)}, 0.1)
    assert (found.verdict, found.now) == (verdict, now and pytest.approx(now))


@pytest.mark.parametrize(
    ("stored", "now", "verdict"),
    [
        (0.96, [1.03, 1.035, 1.03], "worse"),
        (0.96, [1.03, 1.03], "inconclusive"),
        (0.96, [0.98, 1.05, 1.0], "inconclusive"),
        (0.96, [0.99, 0.99, 0.99], "same"),
        (1.02, [1.03, 1.035, 1.03], "same"),
    ],
)
def test_an_slo_that_was_met_and_is_clearly_missed_is_worse_inside_the_tolerance(stored, now, verdict):
    ((found,), _) = judged({(None, "main.tpot_p95"): Readings([stored], 1, now, slo_s=1.0)}, 0.1)
    assert found.verdict == verdict


@pytest.mark.parametrize(
    ("now", "figure", "whole"),
    [
        ([0.4, 2.5, 0.6, 1.8, 0.5, 1.9], "inconclusive", "inconclusive"),
        ([0.45, 0.8, 0.4, 0.75, 0.45, 0.65], "no-worse", "same"),
    ],
)
def test_a_noisy_figure_is_never_called_the_same(now, figure, whole):
    figures, _ = judged({(None, "energy"): Readings([1.0], 1, now)}, 0.1)
    assert (figures[0].verdict, overall(figures)) == (figure, whole)
