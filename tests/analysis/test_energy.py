import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

from perwatt.analysis.energy import pool_energy, pool_gpus
from perwatt.doctor.rules.power_limit import cap_not_binding
from tests.analysis.histories import GPU, history, run_of
from tests.doctor.runs import gpu_findings


def codes(run):
    return [finding.code for finding in gpu_findings(run)]


def test_every_figure_follows_from_the_joules():
    other = history(gpu=replace(GPU, uuid="GPU-b"), idle_w=40)
    run = run_of(history(idle_w=60), other, price_per_kwh=0.30)
    energy = pool_energy([run], 500, 1500, 8)
    assert (energy.joules, energy.mean_power_w, energy.idle_power_w) == approx((4000, 400, 100))
    assert (energy.joules_per_output_token, energy.joules_per_total_token) == approx((8, 2))
    assert (energy.joules_above_idle, energy.joules_per_request) == approx((3000, 500))
    assert energy.kwh_per_million_output_tokens == approx(8 / 3.6)
    assert energy.cost_per_million_output_tokens == approx(0.30 * 8 / 3.6)
    assert (energy.source, codes(run)) == ("counter", [])


def test_what_was_not_measured_is_none():
    energy = pool_energy([run_of(history(idle_w=60), history())], 0, None, 0)
    assert energy.idle_power_w is energy.joules_above_idle is energy.joules_per_output_token is None
    assert energy.joules_per_request is energy.joules_per_total_token is energy.cost_per_million_output_tokens is None
    assert pool_energy([run_of()], 5, 5, 1) is None
    assert pool_energy([run_of(history(), window=(3, 3))], 5, 5, 1) is None


def test_warm_up_and_drain_are_outside_the_window():
    spent = lambda t: 1e6 + 500 * min(t, 1) + 200 * (min(max(t, 1), 11) - 1) + 50 * max(t - 11, 0)  # noqa: E731
    assert pool_energy([run_of(history(energy_j=spent))], 1, 1, 1).joules == approx(2000)


@given(st.floats(0, 0.1), st.floats(0.5, 1), st.floats(3, 10))
@example(0.0859375, 0.625, 3.0)
def test_a_counter_that_ticks_every_100_ms_is_right_within_two_percent(phase, start, length):
    ticking = history(every_s=0.051, energy_j=lambda t: 1e6 + 200 * ((t + phase) // 0.1) * 0.1)
    energy = pool_energy([run_of(ticking, window=(start, start + length))], 1, 1, 1)
    assert (energy.source, energy.joules) == ("counter", approx(200 * length, rel=0.02))


@pytest.mark.parametrize(
    ("counter", "fault"),
    [
        (None, "is missing"),
        (0, "froze"),
        (lambda t: 1e6 + 200 * min(t, 9), "froze"),
        (lambda t: 1e6 + 200 * (t - min(max(t - 4, 0), 1)), "froze"),
        (lambda t: 1e6 + 200 * t if t < 5 else 200 * (t - 5), "reset"),
        (lambda t: 1e6 + 200 * t if t < 5 else None, "gave too few readings"),
    ],
)
def test_a_faulty_counter_gives_way_to_power(counter, fault):
    run = run_of(history(energy_j=counter))
    energy, (finding,) = pool_energy([run], 1, 1, 1), gpu_findings(run)
    assert (energy.joules, energy.source) == (approx(2000), "integrated power")
    assert (finding.code, finding.severity) == ("sensor-missing", "note")
    assert fault in finding.evidence


def test_a_reset_before_the_window_does_no_harm():
    assert pool_energy([run_of(history(energy_j=lambda t: 1e6 if t < 0.3 else 200 * t))], 1, 1, 1).source == "counter"


@pytest.mark.parametrize("power", [None, lambda t: 200 if t < 6 else None, lambda t: None if 3 < t < 8 else 200])
def test_one_unmeasured_gpu_leaves_no_total(power):
    run = run_of(history(), history(gpu=replace(GPU, uuid="GPU-b"), energy_j=None, power_w=power))
    assert pool_energy([run], 1, 1, 1) is None
    assert [gpu.mean_power_w for gpu in pool_gpus([run])] == [approx(200), None]
    assert [(finding.code, finding.severity) for finding in gpu_findings(run)] == [("sensor-missing", "problem")]


def test_sensors_that_disagree_are_reported():
    run = run_of(history(power_w=350))
    assert (pool_energy([run], 1, 1, 1).joules, codes(run)) == (approx(2000), ["sensors-disagree"])


def test_pooled_runs_weigh_by_their_length():
    runs = [run_of(history(sm_clock_mhz=1000)), run_of(history(40, sm_clock_mhz=1400, energy_j=None), window=(0, 30))]
    energy, (gpu,) = pool_energy(runs, 1000, 0, 1), pool_gpus(runs)
    assert (energy.joules_per_output_token, energy.source) == (approx(8), "counter and integrated power")
    assert (gpu.joules, gpu.sm_clock_mhz, gpu.utilization_pct) == (approx(8000), approx(1300), None)


def test_an_exporter_that_refreshes_every_30_s_is_too_coarse_for_a_minute_but_not_for_ten():
    minute = run_of(history(42, 30, from_s=12, refresh_s=30), window=(5, 65))
    longer = run_of(history(582, 30, from_s=12, refresh_s=30), window=(5, 605))
    assert (pool_energy([minute], 1, 1, 1).joules, codes(minute)) == (approx(12_000), ["few-samples"])
    energy = pool_energy([longer], 1, 1, 1)
    assert (energy.joules, energy.source, codes(longer)) == (approx(120_000), "dcgm counter", [])


def test_drift_is_flagged_and_flicker_is_not():
    assert codes(run_of(history(temperature_c=lambda t: 50 + t))) == ["thermal-drift"]
    assert codes(run_of(history(temperature_c=lambda t: 70 + round(t * 10) % 2))) == []


@pytest.mark.parametrize(("clock", "found"), [(1695, ["lock-not-held"]), (1215, []), (900, [])])
def test_a_lock_is_checked_against_the_clock_that_ran(clock, found):
    assert codes(run_of(history(gpu=replace(GPU, locked_clock_mhz=1204), sm_clock_mhz=clock))) == found


def test_a_cap_above_the_draw_is_not_binding():
    steady = history(events=(), event_totals_s={"sw_power_cap": 2156.97})
    assert "not binding: no GPU drew more than 200 W" in cap_not_binding([run_of(steady)], 300).evidence


@pytest.mark.parametrize(
    "readings",
    [
        {"power_w": lambda t: 298 if 4 < t < 4.3 else 200},
        {"event_totals_s": lambda t: {"sw_power_cap": t / 10}, "events": ()},
        {"events": lambda t: ("sw_power_cap",) if t < 3 else ()},
        {"power_w": None},
    ],
)
def test_a_cap_that_one_gpu_may_have_reached_is_not_dismissed(readings):
    assert cap_not_binding([run_of(history(), history(**readings))], 300) is None


def test_joules_are_given_by_host_only_where_there_are_several():
    beside, far = history(gpu=replace(GPU, uuid="GPU-b")), history(gpu=replace(GPU, uuid="GPU-c", host="far"))
    assert pool_energy([run_of(history(), beside, far)] * 2, 1, 1, 1).hosts == approx({"here": 8000, "far": 4000})
    assert pool_energy([run_of(history(), beside)], 1, 1, 1).hosts == {}
