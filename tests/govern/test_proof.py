import random

import numpy as np
import pytest
from msgspec.structs import replace

from perwatt.govern.governor import Governor
from perwatt.govern.journal import BLOCKS, Journal
from perwatt.govern.limits import limits_of
from perwatt.govern.paired import paired_difference
from perwatt.govern.plan import Plan
from perwatt.govern.policy import OWN, Policy
from perwatt.govern.proof import Block
from perwatt.govern.tally import MOST_PERIODS, Tally
from perwatt.govern.traffic import Histogram, Traffic
from perwatt.pace.latency import bucket_of
from perwatt.records.errors import InputError
from tests.govern.plant import Plant

FLAT, SLO = limits_of([{}], 0.1), limits_of([{"ttft_p95": None, "tpot_p95": 0.05, "e2e_p95": None}], 0.1)
PLAN = Plan(seed=1, block_s=600, holdout=0.5, limits=FLAT, gpu_control=False, replicas=1, gpus=1)


def block(number, watts, rate=2.0, tpot_s=0.01, plan=PLAN):
    requests = 540 * rate
    latency = {"tpot": Histogram("tpot", {bucket_of("tpot", tpot_s): requests}, requests, requests * tpot_s)}
    traffic = Traffic(seconds=540, requests=requests, prompt_tokens=1000 * requests, latency=latency)
    fields = {"number": number, "governed": plan.is_governed(number), "whole": True, "acted_share": 1.0}
    return Block(**fields, seconds=600, joules=600 * watts, traffic=traffic, power_w=watts)


def tally_of(describe, blocks=24, plan=PLAN):
    """`describe(governed, noise)` gives the arguments of a block."""
    tally, draw = Tally(plan), random.Random(0)
    for number in range(blocks):
        tally.add(block(number, *describe(plan.is_governed(number), draw.gauss(1, 0.002)), plan=plan))
    tally.stopped = tally.proof.harm()
    return tally


@pytest.mark.parametrize("holdout", [0.5, 0.3, 0.1, 0.0])
def test_the_holdout_has_its_share_in_pairs_of_either_order(holdout):
    plan = replace(PLAN, holdout=holdout)
    pairs = [(plan.is_governed(2 * pair), plan.is_governed(2 * pair + 1)) for pair in range(300)]
    assert (False, False) not in pairs
    assert pairs.count((True, False)) + pairs.count((False, True)) == pytest.approx(600 * holdout, abs=1)
    assert pairs.count((True, False)) == pytest.approx(300 * holdout, rel=0.35)


def test_a_saving_becomes_kwh_and_money():
    result = tally_of(lambda governed, noise: [(300 if governed else 400) * noise]).result(0.2, [])
    assert (result.verdict, result.pairs, result.governed.blocks) == ("improved", 12, 12)
    assert result.gain.low < 0.25 < result.gain.high < 0.26
    # Two hours in each arm.
    assert (result.kwh, result.saved_kwh.estimate, result.saved_cost.estimate) == pytest.approx((1.4, 0.2, 0.04), 0.01)
    assert result.saved_kwh_per_year.estimate == pytest.approx(876, 0.01)
    assert result.holdout.tpot_p95_s == pytest.approx(0.01, 0.03)
    assert result.holdout.ttft_p95_s is None


def test_replies_that_outlast_the_washout_prove_nothing():
    tally = Tally(PLAN)
    for number in range(12):
        one = block(number, 300 if PLAN.is_governed(number) else 400)
        one.traffic.latency["e2e"] = Histogram("e2e", {bucket_of("e2e", 180): 100}, 100, 18_000)
        tally.add(one)
    assert tally.result(None, []).verdict == "inconclusive"
    assert "--block 30min" in tally.result(None, []).reason


@pytest.mark.parametrize("rate", [0.01, 2])
def test_a_server_that_mostly_idles_is_pointed_to_the_idle_switch(rate):
    notes = tally_of(lambda _, noise: [120 * noise, rate], 4).result(None, []).notes
    assert any("CUDA_DISABLE_PERF_BOOST" in note for note in notes) == (rate < 1)


def test_more_work_in_the_holdout_is_not_taken_for_a_saving():
    draw = random.Random(1)

    def describe(governed, noise):
        rate = draw.uniform(1, 5) + (0 if governed else 0.3)
        return (100 + 150 * rate**0.5) * noise, rate

    result = tally_of(describe, 40).result(None, [])
    assert result.holdout.mean_power_w > 1.03 * result.governed.mean_power_w
    assert (result.verdict, result.gain.estimate) == ("no-change", pytest.approx(0, abs=0.005))


def test_looking_after_every_pair_rarely_finds_an_effect_that_is_not_there():
    def ever_wrong(differences):
        return any(not (e := paired_difference(differences[:pairs])).low <= 0 <= e.high for pairs in range(4, 31, 2))

    assert sum(map(ever_wrong, np.random.default_rng(0).normal(size=(80, 30)))) <= 4


@pytest.mark.parametrize(
    ("plan", "describe", "said"),
    [
        (PLAN, lambda governed, noise: [300 * noise, 2, 0.013 if governed else 0.01], "TPOT p95"),
        (PLAN, lambda governed, noise: [300 * noise, noise if governed else 2], "50% fewer requests"),
        (PLAN, lambda governed, noise: [(330 if governed else 300) * noise], "more energy"),
        (replace(PLAN, limits=SLO), lambda governed, noise: [300 * noise, 2, 0.06 if governed else 0.01], "tpot_p95"),
    ],
)
def test_harm_stops_the_governor(plan, describe, said):
    result = tally_of(describe, plan=plan).result(None, [])
    assert result.verdict == "stopped"
    assert said in result.reason


def test_an_slo_that_the_server_misses_by_itself_is_no_harm():
    assert not tally_of(lambda _, noise: [300 * noise, 2, 0.06], plan=replace(PLAN, limits=SLO)).stopped


def test_a_stopped_governor_leaves_the_server_alone():
    tally = tally_of(lambda governed, noise: [300 * noise, 2, 0.06 if governed else 0.01], 8, replace(PLAN, limits=SLO))
    governor, plant = Governor(tally, [Policy(SLO, None, 20)], pytest.fail), Plant(rate=0.1)
    assert {governor.step(t_s, [plant.reading(OWN, 10)], t_s)[0] for t_s in range(0, 1300, 10)} == {OWN}


def test_the_washout_and_blocks_with_a_silent_source_do_not_count():
    plan, kept, plant, joules = replace(PLAN, limits=SLO), [], Plant(rate=0.1), 0
    governor = Governor(Tally(plan), [Policy(SLO, None, 20)], kept.append)
    for t_s in range(0, 1201, 10):
        joules += 10 * (900 if 0 < t_s % 600 <= 60 else 100) * (t_s > 0)
        governor.step(t_s, [None if 700 < t_s < 800 else plant.reading(OWN, 10)], joules)
    assert [(each.whole, each.power_w, each.joules) for each in kept] == [(True, 100, 108_000), (False, None, 108_000)]
    assert governor.tally.proof.pairs == 0


def test_a_restart_keeps_the_order_and_the_blocks_and_begins_a_new_pair(tmp_path):
    first = Journal(tmp_path, PLAN)
    for number in range(9):
        first.keep(block(number, 300 if PLAN.is_governed(number) else 400))
    with (tmp_path / BLOCKS).open("ab") as file:
        file.write(b'{"number": 9, "gov')
    again, plant = Journal(tmp_path, replace(PLAN, seed=2)), Plant(rate=0.1)
    assert (again.tally.plan, again.tally.proof.pairs, again.tally.seconds) == (PLAN, 4, 5400)
    governor = Governor(again.tally, [Policy(FLAT, None, 20)], again.keep)
    for t_s in range(0, 601, 10):
        governor.step(t_s, [plant.reading(OWN, 10)], 100.0 * t_s)
    assert Journal(tmp_path, PLAN).tally.next_block == 11
    with pytest.raises(InputError, match="another --block"):
        Journal(tmp_path, replace(PLAN, block_s=60))


def test_the_timeline_of_a_long_run_stays_short_and_keeps_its_power():
    result = tally_of(lambda governed, _: [300 if governed else 400], 2 * MOST_PERIODS + 10).result(None, [])
    assert MOST_PERIODS / 2 <= len(result.timeline) <= MOST_PERIODS
    assert {(period.governed_w, period.holdout_w) for period in result.timeline} == {(300, 400)}
