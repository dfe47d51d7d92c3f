"""Faults that operators have reported in public, rebuilt from the figures that they gave."""

import json

import pytest

from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence, Launch, ProcessUse
from perwatt.records.engine import EngineHistory, EngineSample
from tests.doctor.pastes import (
    GB10,
    ask_about,
    codes,
    dmon,
    finding,
    log,
    problems,
    query,
    ruled_out,
    table,
)

RTX_3090 = {"name": "NVIDIA GeForce RTX 3090", "top": 2100}


def test_a_small_model_split_eight_ways(tmp_path):
    gpus = query(0, *[{"name": "NVIDIA A100-SXM4-40GB", "memory": 40960, "util": 45, "limit": 400}] * 8)
    diagnosis = ask_about(tmp_path, gpus, command="vllm serve meta-llama/Meta-Llama-3-8B -tp 8")
    assert problems(diagnosis) == ["link-bound"]
    assert "--data-parallel-size 8" in finding(diagnosis, "link-bound").advice
    large = ask_about(tmp_path, gpus, command="vllm serve meta-llama/Meta-Llama-3-70B -tp 8")
    assert "link-bound" not in codes(large)


def test_exactly_100_running(tmp_path):
    line = (
        "INFO 08-07 03:21:07 metrics.py:406] Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 4757.7 "
        "tokens/s, Running: 100 reqs, Swapped: 0 reqs, Pending: 0 reqs, GPU KV cache usage: 12.7%, "
        "CPU KV cache usage: 0.0%."
    )
    assert problems(ask_about(tmp_path, line)) == ["connection-limit"]
    assert "kept 256 requests open" in ask_about(tmp_path, line, concurrency=256).findings[0].evidence
    assert problems(ask_about(tmp_path, line, concurrency=100)) == []


def test_a_power_cap_mistaken_for_a_fault(tmp_path):
    capped = query(**RTX_3090, power=249, limit=250, default=370, clock=1500, active=["SW Power Cap"])
    diagnosis = ask_about(tmp_path, capped)
    assert problems(diagnosis) == ["power-capped"]
    assert "250 W limit (the default is 370 W)" in diagnosis.findings[0].evidence
    assert "-pl 370" in diagnosis.findings[0].advice and "This far down" not in diagnosis.findings[0].advice


def test_a_cap_below_the_knee(tmp_path):
    capped = query(**RTX_3090, power=229, limit=230, default=390, clock=900, active=["SW Power Cap"])
    diagnosis = ask_about(tmp_path, capped)
    assert problems(diagnosis) == ["power-capped"]
    assert "costs speed and saves no energy" in diagnosis.findings[0].advice


def test_more_power_and_less_speed(tmp_path):
    rows = [(0, 330, 78, 99, 70, 1695)] * 5 + [(0, 302, 87, 99, 70, 1650), (0, 302, 88, 99, 70, 1650)] * 5
    diagnosis = ask_about(tmp_path, dmon(rows), table("NVIDIA GeForce RTX 3090", 302, "350W"))
    assert problems(diagnosis) == ["thermal-throttle"]
    assert "from 1,695 to 1,650 MHz" in diagnosis.findings[0].evidence
    assert "power-capped" in ruled_out(diagnosis)


def test_throttled_by_heat_at_every_cap(tmp_path):
    gpu = {"name": "NVIDIA RTX A4000", "limit": 100, "default": 140, "top": 2100, "temp": 95}
    hot = [query(at_s, **gpu, clock=clock, active=["SW Thermal Slowdown"]) for at_s, clock in enumerate([628, 375])]
    assert problems(ask_about(tmp_path, *hot)) == ["thermal-throttle"]


@pytest.mark.parametrize(
    ("stuck", "cured"), [((18, 702), (47, 2398)), ((19.5, 799), (92.5, 2281))], ids=["reported", "measured"]
)
def test_a_spark_stuck_at_a_low_clock(tmp_path, stuck, cured):
    def spark(power, clock):
        return ask_about(tmp_path, query(**GB10, power=power, clock=clock, util=96))

    assert problems(spark(*stuck)) == ["stuck-clock"] and "busy-wait" not in codes(spark(*stuck))
    assert "unplug" in spark(*stuck).findings[0].advice
    assert problems(spark(*cured)) == [] and "not-capped" in codes(spark(*cured))
    nameless = dmon([(0, round(stuck[0]), 50, 96, 0, stuck[1])] * 3)
    assert problems(ask_about(tmp_path, nameless)) == ["stuck-clock"]


@pytest.mark.parametrize(("share", "found"), [(1.01, ["busy-wait"]), (0.017, [])])
def test_an_idle_server_with_a_busy_cpu(share, found):
    findings = diagnose(
        [
            Evidence(
                engines=[EngineHistory(name="0", samples=[EngineSample(t_s=t, running=0, waiting=0) for t in (1, 9)])],
                processes=[ProcessUse(name="sglang::scheduler", role="engine", cpu_share=share)],
                launch=Launch(engine="sglang"),
            )
        ]
    )[0]
    assert [each.code for each in findings] == found
    assert all("--sleep-on-idle" in each.advice for each in findings)


def test_admit_preempt_repeat(tmp_path):
    diagnosis = ask_about(tmp_path, log((3, 0, 60, 100.0), *[(3, 2, 91, 1.5, "Preemptions: 14, ")] * 4))
    assert problems(diagnosis) == ["kv-pressure", "standing-queue"]
    assert "56 preemptions" in diagnosis.findings[0].evidence


def test_a_hang_at_a_full_cache(tmp_path):
    lines = [
        f"INFO 07-21 02:10:{10 + 5 * n} llm_engine.py:394] Avg prompt throughput: 0.0 tokens/s, "
        f"Avg generation throughput: 60.0 tokens/s, Running: {2 - swapped} reqs, Swapped: {swapped} reqs, "
        f"Pending: 98 reqs, GPU KV cache usage: {kv}%"
        for n, (kv, swapped) in enumerate([(73.8, 0), (80.0, 0), (86.1, 0), (50.0, 1)])
    ]
    assert problems(ask_about(tmp_path, "\n".join(lines))) == ["kv-pressure", "standing-queue"]


def test_one_prompt_holds_the_prefill_slot(tmp_path):
    diagnosis = ask_about(
        tmp_path, log((12, 0, 20, 480), *[(1, 9 + n, 25 + n, 0.0) for n in range(4)], (14, 0, 40, 500))
    )
    assert problems(diagnosis) == ["head-of-line"]
    assert "For 40 s" in diagnosis.findings[0].evidence


def test_a_pure_tail_failure(tmp_path):
    def scrape(late):
        counts = {"0.5": 6000, "2.0": 8900, "60.0": 10000 - late, "+Inf": 10000}
        buckets = (f'sglang:time_to_first_token_seconds_bucket{{le="{le}"}} {n}\n' for le, n in counts.items())
        return ask_about(tmp_path, "sglang:num_running_reqs 30\nsglang:num_queue_reqs 0\n" + "".join(buckets))

    assert "of requests waited over 60 s" in finding(scrape(1035), "head-of-line").evidence
    assert "head-of-line" not in codes(scrape(56))
    result = {"output_throughput": 900.0, "median_ttft_ms": 400.0, "p99_ttft_ms": 95000.0}
    assert codes(ask_about(tmp_path, json.dumps(result))) == ["head-of-line"]
