import math
import random

import pytest
from msgspec.structs import replace

from perwatt.govern.limits import limits_of
from perwatt.govern.policy import OWN, Clocks, Policy, Setting
from perwatt.govern.reference import Studied
from perwatt.govern.traffic import Reading, Traffic
from perwatt.records.watch_status import Rates
from tests.govern.plant import COMPUTE_SHARE, LOWEST_MHZ, STEP_S, TOP_MHZ, Plant

CLOCKS = Clocks(LOWEST_MHZ, TOP_MHZ)
READING_SPEED = {"ttft_p95": 1.0, "tpot_p95": 0.05, "e2e_p95": None}


def policy_for(slo, clocks=None, **more):
    return Policy(limits_of([slo], 0.1), clocks, 20.0, **more)


def run(policy, plant, seconds, *, governed=True):
    return [policy.step(plant.reading(policy.setting), governed=governed) for _ in range(seconds // 2)]


def test_streams_settle_just_inside_the_slo_and_the_clock_is_left_alone_without_root():
    settings = run(policy_for(READING_SPEED), Plant(), 200)
    assert all(0.045 < setting.pace_s < 0.05 and setting.clock_mhz is None for setting in settings)


def test_an_end_to_end_slo_sets_the_pace_by_the_longest_replies():
    plant = Plant()
    plant.reply_tokens = (990, 1000)
    setting = run(policy_for({"ttft_p95": None, "tpot_p95": 0.05, "e2e_p95": 20.0}), plant, 200)[-1]
    assert 16 < 1000 * setting.pace_s < 20


def test_a_latency_that_the_slo_does_not_name_stays_flat():
    plant = Plant(rate=2)
    settings = run(policy_for({"tpot_p95": 0.05}), plant, 1000)
    assert 1.0 < max(setting.pace_s or 0 for setting in settings) / (STEP_S * 1.06) < 1.1


def test_with_no_slo_the_clock_falls_until_latency_is_just_inside_the_tolerance():
    policy, plant = policy_for({}, CLOCKS), Plant(rate=2)
    assert set(run(policy, plant, 30)) == {OWN}  # It has yet to see the server's own latency.
    clocks = [setting.clock_mhz for setting in run(policy, plant, 1400)[-200:]]
    slower = [COMPUTE_SHARE * (TOP_MHZ / (clock or TOP_MHZ) - 1) for clock in clocks]
    assert 0.06 < sum(slower) / len(slower) <= max(slower) < 0.1


def test_at_a_load_that_it_has_never_seen_the_server_runs_by_itself_first():
    policy, plant = policy_for({}, CLOCKS), Plant(rate=6)
    assert run(policy, plant, 400)[-1].clock_mhz
    plant.rate = 1
    later = run(policy, plant, 600)
    assert OWN in later[:50]
    assert later[-1].clock_mhz


def test_a_fivefold_burst_gets_full_speed_within_two_rounds_and_the_way_back_is_slow():
    policy, plant = policy_for(READING_SPEED, CLOCKS), Plant(rate=3)
    assert run(policy, plant, 400)[-1].clock_mhz < 0.6 * TOP_MHZ
    plant.rate = 15
    assert run(policy, plant, 4)[-1] == Setting(pace_s=0.0)
    plant.rate = 3
    back = run(policy, plant, 500)
    assert back[30].pace_s < 0.04
    assert back[-1].pace_s > 0.045


def test_a_queue_gets_full_speed_at_once():
    policy, plant = policy_for(READING_SPEED, CLOCKS), Plant(rate=1)
    run(policy, plant, 100)
    plant.waiting = 8
    assert run(policy, plant, 2) == [Setting(pace_s=0.0)]


def test_the_clock_stops_falling_before_an_slo_is_missed():
    policy, plant = policy_for(READING_SPEED | {"ttft_p95": 0.14}, CLOCKS), Plant(rate=2)
    lowest = min(setting.clock_mhz or TOP_MHZ for setting in run(policy, plant, 800))
    assert 0.086 < 0.086 * (1 + COMPUTE_SHARE * (TOP_MHZ / lowest - 1)) < 0.115  # The floor would give 0.114.
    assert lowest > 0.6 * TOP_MHZ


@pytest.mark.parametrize("fault", ["missing", "hung", "idle but the GPU works"])
def test_missing_or_stale_metrics_leave_the_server_to_itself(fault):
    policy = policy_for(READING_SPEED, CLOCKS)
    assert run(policy, Plant(rate=1), 100)[-1].clock_mhz
    still = Reading(traffic=Traffic(seconds=8), running=fault == "hung", waiting=0, gpu_busy=fault != "hung")
    assert [policy.step(None if fault == "missing" else still, governed=True) for _ in range(2)][-1] == OWN


def test_a_server_that_reports_no_latency_is_left_to_itself():
    policy = policy_for(READING_SPEED, CLOCKS)
    blind = Reading(traffic=Traffic(seconds=2, requests=15, output_tokens=900), running=3, waiting=0)
    assert [policy.step(blind, governed=True) for _ in range(2)][-1] == OWN


def test_an_idle_gpu_sleeps_where_the_slo_has_room_for_a_wake_and_wakes_when_told():
    policy = policy_for(READING_SPEED, CLOCKS)
    assert run(policy, Plant(rate=0), 20)[-1].clock_mhz == LOWEST_MHZ
    assert policy.wake().clock_mhz is None
    assert not run(policy_for(READING_SPEED | {"ttft_p95": 0.3}, CLOCKS), Plant(rate=0), 300)[-1].asleep


def test_at_flat_latency_at_most_one_request_in_a_hundred_pays_for_a_wake():
    policy, plant, wakes = policy_for({}, CLOCKS), Plant(rate=5), 0
    run(policy, plant, 60)  # about 300 requests
    for _ in range(6):
        plant.rate = 0
        wakes += run(policy, plant, 130)[-1].asleep
        plant.rate = 1
        run(policy, plant, 4)
    assert wakes in (3, 4)  # The first is free.


def test_a_study_gives_the_first_setting_and_the_latency_to_hold():
    slow = Rates(seconds=60, prompt_tokens_per_s=5000, output_tokens_per_s=1000, ttft_s=0.2, tpot_s=0.02)
    policy, plant = policy_for({}, CLOCKS, start=Setting(0.021, 1395), reference=Studied([slow])), Plant(rate=2)
    first, *_, last = run(policy, plant, 300)
    assert (first.pace_s, first.clock_mhz) == (0.021, pytest.approx(1395, abs=15))
    assert 0.02 < last.pace_s < 0.022


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_the_holdout_is_untouched_and_settings_stay_in_range(seed):
    draw = random.Random(seed)
    slo = draw.choice([{}, READING_SPEED, {"ttft_max": 0.5}, {"e2e_p50": 0.01, "tpot_p99": 9.0}])
    policy, plant = policy_for(slo, CLOCKS), Plant(seed=seed)
    for _ in range(12):
        plant.rate, governed = draw.choice([0, 0.1, 2, 8]), draw.random() < 0.7
        for _ in range(15):
            reading = replace(plant.reading(policy.setting, draw.choice([0.01, 2, 5])), can_pace=seed % 3 > 0)
            setting = policy.step(reading if draw.random() < 0.98 else None, governed=governed)
            assert governed or setting == OWN
            assert setting.pace_s is None or (reading.can_pace and 0 <= setting.pace_s <= 1)
            assert LOWEST_MHZ <= (setting.clock_mhz or TOP_MHZ) <= TOP_MHZ
            assert math.isfinite(setting.pace_s or 0)
