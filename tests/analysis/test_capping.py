import pytest
from msgspec.structs import replace
from pytest import approx

from perwatt.analysis.capping import clock_cost, is_capped
from perwatt.analysis.gpu_state import GpuState
from perwatt.doctor.rules.power_limit import cap_not_binding
from tests.analysis.histories import GPU, history, run_of

BIG = replace(GPU, power_limit_w=600, max_sm_clock_mhz=2000)
ON = ("sw_power_cap",)


def bursts(share, mhz, free_mhz=2000, power_w=450):
    """The flag is on, and the clock at `mhz`, for this share of each second."""

    def held(t):
        return round(t * 10) % 10 < share * 10

    return history(
        gpu=BIG,
        until_s=9.9,
        power_w=power_w,
        utilization_pct=95,
        events=lambda t: ON if held(t) else (),
        sm_clock_mhz=lambda t: mhz if held(t) else free_mhz,
    )


@pytest.mark.parametrize(
    ("readings", "cost", "capped"),
    [
        (bursts(0.6, 1998), 0.0006, False),
        (bursts(0.4, 1500), 0.1, True),
        (bursts(1, 1600, power_w=595), 0.2, True),
        (bursts(1, 1999, power_w=595), 0.0005, False),
        (bursts(0.5, 1598, free_mhz=1600), 0.000625, False),
    ],
    ids=["flicker", "costly bursts", "at the limit", "at the limit and the top clock", "a top that is never reached"],
)
def test_the_doctor_and_a_study_judge_a_cap_by_the_clock_that_it_costs(readings, cost, capped):
    gpu = GpuState(readings, "")
    assert (clock_cost(gpu), is_capped(gpu)) == (approx(cost), capped)
    assert (cap_not_binding([run_of(readings, window=(0, 10))], 600) is None) == capped


def test_a_cap_that_costs_a_little_is_neither_blamed_nor_dismissed():
    readings = bursts(0.1, 1600)
    assert (is_capped(GpuState(readings, "")), cap_not_binding([run_of(readings, window=(0, 10))], 600)) == (
        False,
        None,
    )


def test_without_a_clock_a_flag_far_below_the_limit_decides_nothing():
    assert is_capped(GpuState(history(gpu=BIG, power_w=400, events=ON), "")) is None
    assert is_capped(GpuState(history(gpu=BIG, power_w=595, events=ON), "")) is True
