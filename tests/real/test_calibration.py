"""The shipped profiles against the public measurements. `python -m calibration test` gives the held-out figures."""

from statistics import median

import pytest
from msgspec.structs import asdict

from calibration.fit import fit_card
from calibration.holdout import Result, replay, run_point
from calibration.measurements import read_points
from perwatt.hardware.cards import find_profile

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def points(shared):
    return read_points(shared / "data")


@pytest.mark.parametrize("card", ["h100-sxm", "h100-pcie"])
def test_the_power_sweeps_come_out_of_the_simulator(points, card):
    swept = [point for point in points if (point.card, point.source) == (card, "cap sweep")]
    results = [Result(point, run_point(point, find_profile(card), {})) for point in swept]
    assert len(results) == 32
    for figure in ("tokens_per_s", "joules"):
        assert median(abs(result.error(figure)) for result in results) < 0.03


def test_the_rtx_4090_replay_is_within_a_tenth(shared):
    for pairs in replay(shared / "data", find_profile("rtx-4090")).values():
        measured, predicted = map(median, zip(*pairs, strict=True))
        assert predicted == pytest.approx(measured, rel=0.1)


def test_a_shipped_profile_is_what_the_fit_gives(points):
    fitted, _ = fit_card("h100-pcie", points, find_profile("h100-sxm").fit)
    assert asdict(fitted.fit) == pytest.approx(asdict(find_profile("h100-pcie").fit), rel=0.05)
