"""The shipped profiles against the public measurements. `python -m calibration test` gives the held-out figures."""

from statistics import median

import pytest
from msgspec.structs import asdict

from calibration.fit import fit_gpu
from calibration.h200 import read_runs, simulated
from calibration.holdout import Result, replay, run_point
from calibration.measurements import read_points
from perwatt.hardware.gpus import find_profile

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def points(shared):
    return read_points(shared / "data")


@pytest.mark.parametrize("gpu", ["h100-sxm", "h100-pcie"])
def test_the_power_sweeps_come_out_of_the_simulator(points, gpu):
    swept = [point for point in points if (point.gpu, point.source) == (gpu, "cap sweep")]
    results = [Result(point, run_point(point, find_profile(gpu), {})) for point in swept]
    assert len(results) == 32
    for figure in ("tokens_per_s", "joules"):
        assert median(abs(result.error(figure)) for result in results) < 0.03


def test_the_rtx_4090_replay_is_within_a_tenth(shared):
    for pairs in replay(shared / "data", find_profile("rtx-4090")).values():
        measured, predicted = map(median, zip(*pairs, strict=True))
        assert predicted == pytest.approx(measured, rel=0.1)


def test_the_h200s_runs_and_their_paces_savings_come_out_of_the_simulator(shared):
    runs = {run.name: run for run in read_runs(shared / "data")}
    ours = {name: simulated(run, find_profile("h200")) for name, run in runs.items()}
    for figure, most in (("joules_per_output_token", 0.05), ("tpot_p50_ms", 0.1), ("ttft_p50_ms", 0.2)):
        assert median(abs(ours[name][figure] / run[figure] - 1) for name, run in runs.items() if run.dense) < most
    power, paced = "mean_power_w", [run for run in runs.values() if run["pace_ms"]]
    assert len(paced) == 10
    for run in paced:
        measured = run[power] / runs[run.unpaced_name][power]
        assert ours[run.name][power] / ours[run.unpaced_name][power] == pytest.approx(measured, abs=0.05), run.name


def test_a_shipped_profile_is_what_the_fit_gives(points):
    fitted, _ = fit_gpu("h100-pcie", points, find_profile("h100-sxm").fit)
    assert asdict(fitted.fit) == pytest.approx(asdict(find_profile("h100-pcie").fit), rel=0.05)
