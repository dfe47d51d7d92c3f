import asyncio
import gc
import random
import sys
from itertools import cycle

import pytest
from msgspec.structs import replace
from pytest import approx

from perwatt.records.gpu import GpuSample
from perwatt.watch.ledger import SEVERAL_SERVERS, STEADY_SCRAPES, EngineTotals, GpuTotal
from perwatt.watch.series import series_of
from perwatt.watch.sources import Sources
from perwatt.watch.watcher import Watcher
from tests.standins.server import Fault, scripted
from tests.watch.rounds import GONE, GPU, SILENT, round_of, scrape


def shown(status):
    return {(s.name, *s.labels.values()): s.value for family in series_of(status) for s in family.samples}


@pytest.mark.parametrize(
    ("scrapes", "tokens", "restarts"),
    [
        ([scrape(500), scrape(530)], 30, 0),
        ([scrape(500), scrape(530), GONE, scrape(7), scrape(20)], 50, 1),
        ([scrape(10, started="a"), scrape(30, started="a"), scrape(45, started="b")], 65, 1),
        ([scrape(500), SILENT, SILENT, scrape(900)], 400, 0),
        ([GONE, scrape(40, 10, "a", age_s=8)], 40, 0),
        ([GONE, scrape(9000, 10, "a", age_s=9e4), scrape(9010, 15, "a", age_s=9e4)], 10, 0),
        ([GONE, scrape(9000, 10), scrape(9010, 15)], 10, 0),
        ([scrape(10, 0, "a"), scrape(30, 5, "a"), scrape(7000, 10, "b", age_s=600), scrape(7005, 15, "b")], 25, 1),
        ([SILENT, scrape(9000), scrape(9010)], 10, 0),
    ],
    ids=[
        "steady",
        "a restart",
        "a restart that passes the old count",
        "an outage",
        "started late",
        "a tunnel opened late",
        "the same, with no start time",
        "an older pod took over",
        "seen late",
    ],
)
def test_an_engines_tokens_count_once(scrapes, tokens, restarts):
    engine = EngineTotals()
    for each in scrapes:
        engine.add(each)
    assert (engine.totals["output_tokens"], engine.restarts) == (tokens, restarts)


@pytest.mark.parametrize("seed", range(20))
def test_under_any_restarts_and_outages_every_token_that_was_shown_is_counted(seed):
    chance, engine, life, made, truth = random.Random(seed), EngineTotals(), 0, 0, 0
    engine.add(scrape(0, started="0"))
    for _ in range(200):
        if chance.random() < 0.1:
            life, made = life + 1, 0
        for _ in range(chance.choice([1, 1, 1, 3])):
            engine.add(SILENT)
            made, truth = made + (more := chance.randrange(100)), truth + more
        engine.add(scrape(made, started=str(life)))
        assert engine.totals["output_tokens"] == truth


@pytest.mark.parametrize(
    "counter",
    [
        lambda t: 5e6 + 100 * t,
        lambda t: 5e6 + 100 * (t // 30 * 30),
        lambda t: 5e6 + 100 * t if t < 50 else 100 * (t - 48),
        lambda t: 5e6 + 100 * (20 if 20 < t < 80 else t),
        lambda t: None,
    ],
    ids=["live", "every 30 s", "reset", "frozen for a while", "none"],
)
def test_a_gpus_joules_only_grow_and_are_right_whatever_its_counter_does(counter):
    gpu = GpuTotal()
    for t_s in range(0, 125, 5):
        gpu.add(GpuSample(t_s=t_s, power_w=100, energy_j=counter(t_s)))
        assert gpu.joules == approx(100 * t_s)


def test_the_counter_outranks_power_readings_that_are_off():
    gpu = GpuTotal()
    for t_s in range(0, 305, 5):
        gpu.add(GpuSample(t_s=t_s, power_w=110, energy_j=100 * (t_s // 30 * 30)))
    assert gpu.joules == approx(30_000)


def test_a_missing_source_has_no_series_and_comes_back_with_its_total():
    watcher = Watcher([GPU], ["a", "b"], 5, 10, None)

    def step(t_s, b=True, gpu=True):
        scrapes = {"a": scrape(10 * t_s), "b": scrape(30 * t_s) if b else SILENT}
        return shown(watcher.add(round_of(t_s, scrapes, **{"energy_j": 80.0 * t_s} if gpu else {})))

    assert ("perwatt_joules_per_output_token",) not in step(0)
    assert step(5)["perwatt_joules_per_output_token",] == 2
    one_down = step(10, b=False)
    assert (one_down["perwatt_engine_up", "b"], one_down["perwatt_output_tokens_total",]) == (0, 250)
    assert not {("perwatt_joules_per_output_token",), ("perwatt_engine_output_tokens_total", "b")} & set(one_down)
    assert not any("joules" in name for name, *_ in step(15, gpu=False))
    step(20)
    back = step(25)
    assert (back["perwatt_gpu_energy_joules_total", "GPU-a"], back["perwatt_output_tokens_total",]) == (2000, 1000)
    assert back["perwatt_joules_per_output_token",] == 2


def test_an_idle_engine_has_no_joules_per_token():
    watcher = Watcher([GPU], ["a"], 5, 10, None)
    statuses = [watcher.add(round_of(t_s, {"a": scrape(7)}, energy_j=50.0 * t_s)) for t_s in (0, 5)]
    assert (statuses[1].window.power_w, statuses[1].window.joules_per_output_token) == (50, None)


def test_a_finding_comes_and_goes_with_its_cause():
    watcher = Watcher([GPU], ["a"], 5, 10, None)
    seen = [
        shown(watcher.add(round_of(t_s, {"a": scrape(t_s, t_s, running=4, waiting=20 if t_s < 30 else 0)})))
        for t_s in range(0, 100, 5)
    ]
    assert seen[5]["perwatt_finding", "standing-queue"] == seen[5]["perwatt_problem", "standing-queue"] == 1
    assert ("perwatt_finding", "standing-queue") not in seen[-1]


@pytest.mark.slow
def test_memory_does_not_grow_with_time():
    watcher, blocks = Watcher([GPU], ["a"], 5, 30, None), []
    for step in range(3001):
        reading = {"energy_j": 400.0 * step, "power_w": 80, "utilization_pct": 90}
        watcher.add(round_of(5 * step, {"a": scrape(step % 500, 5 * step)}, replace(GPU), **reading))
        if step in (600, 3000):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500


@pytest.mark.parametrize("starts", ["abc", (None,) * 3])
@pytest.mark.parametrize("seed", range(10))
def test_pods_behind_one_address_are_a_fault_and_add_no_lifetimes(starts, seed):
    chance, watcher = random.Random(seed), Watcher([], ["service"], 5, 10, None)
    for t_s in range(0, 100, 5):
        pod = chance.randrange(3)
        answer = scrape((pod + 1) * 10**7 + 100 * t_s, t_s, starts[pod], age_s=starts[pod] and 9e4)
        status = watcher.add(round_of(t_s, {"service": answer}))
        assert (status.output_tokens or 0) <= 100 * t_s
    assert (status.engines[0].fault, status.output_tokens) == (SEVERAL_SERVERS, None)


def test_counting_resumes_once_one_pod_is_left():
    engine = EngineTotals()
    faults = [engine.add(scrape(10 * n, n, pod, age_s=9e4)).fault for n, pod in enumerate("aba" + "a" * STEADY_SCRAPES)]
    assert (faults[2], faults[-1], engine.totals["output_tokens"]) == (SEVERAL_SERVERS, None, 10)


def test_pods_with_close_totals_and_no_start_time_are_found_before_anything_is_counted():
    pods = cycle(f'vllm:generation_tokens_total{{engine="0"}} {tokens}\n'.encode() for tokens in (4000, 5000))
    with scripted(script=lambda seen: Fault(status=200, body=next(pods))) as server:
        (answer,) = asyncio.run(Sources([server.url], ["none"], [], 6).read()).scrapes.values()
    assert answer.fault == SEVERAL_SERVERS
