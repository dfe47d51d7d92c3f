"""Replies that are about as long as a default run, on the simulator. The truth is a run many times as long."""

import random
import re

import pytest

from benchmarks.steady_state import outcome
from perwatt import api
from perwatt.report.tune_answer import _next

ENGINE = {"simulate": "l40s", "command": "vllm serve Qwen/Qwen3-8B --max-model-len 16384 --max-num-seqs 12"}
THINKING = {"rate": 0.08, "prompt_tokens": 300, "output_tokens": 3500}
SLO = {"ttft_p95": "1s", "tpot_p95": "40ms", "e2e_p95": "none"}


def study(request_class=THINKING, **keys):
    return {"engine": ENGINE, "workload": {"main": request_class}, **keys}


def problems(result):
    return {finding.code: finding for finding in result.findings if finding.severity == "problem"}


def named_duration(text):
    return re.search(r"--duration (\d+[sm])", text)[1]


def test_bench_chooses_a_window_in_which_long_replies_settle(tmp_path):
    even = THINKING | {"arrivals": "constant"}
    chosen = api.bench(study(even), out=tmp_path / "chosen")
    lasting = api.bench(study(even, duration="40m", warmup="5m"), out=tmp_path / "lasting")
    assert not problems(chosen)
    assert chosen.output_tokens_per_s == pytest.approx(0.08 * 3500, rel=0.03)
    assert chosen.e2e_s.p95 == pytest.approx(lasting.e2e_s.p95, rel=0.03)
    assert chosen.energy.joules_per_output_token == pytest.approx(lasting.energy.joules_per_output_token, rel=0.03)


def test_sparse_traffic_gets_a_window_that_holds_some_requests(tmp_path):
    assert api.bench(study({"rate": 0.001, "arrivals": "constant"}), out=tmp_path).requests.sent == 10


def test_a_seed_that_would_leave_the_window_empty_lengthens_it(tmp_path):
    workload = {"a": {"rate": 0.004}, "b": {"rate": 0.003}}  # Under this seed, none arrives in the time of ten.
    assert api.bench({"engine": ENGINE, "workload": workload, "seed": 223}, out=tmp_path).requests.ok >= 2


def test_a_given_duration_is_kept_and_neither_bench_nor_check_trusts_it(tmp_path):
    short = api.bench(study(duration="50s"), out=tmp_path / "short")
    assert short.duration_s == 50 and short.e2e_s.p95 > 70
    needed = named_duration(problems(short)["too-short"].advice)
    checked = api.check(tmp_path / "short")
    assert (checked.verdict, named_duration(checked.reason)) == ("inconclusive", needed)
    assert not problems(api.bench(study(duration=needed), out=tmp_path / "long"))
    assert api.check(tmp_path / "long").verdict == "same"


def test_a_sweep_finds_the_lasting_capacity_or_names_the_duration_for_it(tmp_path):
    full = api.bench(study({**THINKING, "rate": None, "concurrency": 12}, duration="30m"), out=tmp_path / "full")
    swept = api.sweep(study(), out=tmp_path / "chosen")
    assert 0.7 < swept.capacity.rate_per_s / (full.output_tokens_per_s / 3500) < 1.05
    short = api.sweep(study(duration="50s", peak_rate=1), rates=[0.1, 0.2, 2], out=tmp_path / "short")
    assert (short.capacity, short.replicas_needed) == (None, None) and short.needs_duration_s > 200


def test_a_rate_is_not_found_from_runs_that_are_too_short(tmp_path):
    searched = THINKING | {"rate": "auto", "slo": {"ttft_p95": "1s"}}
    result = api.bench(study(searched, duration="50s"), out=tmp_path)
    assert result.highest_rate_per_s is None and "too-short" in problems(result)


def test_tune_stops_at_a_baseline_that_is_too_short(tmp_path):
    result = api.tune(study(duration="20s", knobs={"gpu.clock": [1800]}), out=tmp_path)
    assert (result.verdict, len(result.trials)) == ("inconclusive", 1)
    assert named_duration(result.reason).endswith("m")


def test_an_answer_that_asks_for_longer_runs_names_one_duration_and_a_new_folder(tmp_path):
    result = api.tune(study(duration="20s", knobs={"pace.tpot": ["60ms"]}), out=tmp_path)
    assert named_duration(problems(result)["too-short"].advice) == named_duration(result.reason)
    assert _next(result, tmp_path).endswith("with a new --out")


@pytest.fixture
def mixed(tmp_path):
    """Half an hour in which one reply in eight thinks for 2,000 tokens."""
    rng = random.Random(3)
    rows = [f"{4 * n + rng.random():.2f},300,{2000 if n % 8 == 0 else 100}" for n in range(450)]
    (tmp_path / "mixed.csv").write_text("\n".join(["timestamp,prompt_tokens,output_tokens", *rows]))
    return {"trace": str(tmp_path / "mixed.csv"), "slo": SLO}


def test_a_pace_for_a_trace_with_long_replies_is_proved_on_whole_replies(mixed, tmp_path):
    paced = study(mixed, knobs={"pace.tpot": ["36ms"]})
    result = api.tune(paced, out=tmp_path / "out")
    assert result.verdict == "improved"
    assert result.best.summary.e2e_s.p95 == pytest.approx(2000 * 0.036, rel=0.03)
    assert result.best.summary.output_tokens_per_s == pytest.approx(result.baseline.summary.output_tokens_per_s, 0.02)
    assert api.tune(paced | {"budget": "9h"}, out=tmp_path / "out").best.summary == result.best.summary


def test_a_pace_that_a_given_duration_is_too_short_for_is_neither_a_win_nor_a_loss(mixed, tmp_path):
    result = api.tune(study(mixed, knobs={"pace.tpot": ["36ms"]}, duration="80s"), out=tmp_path / "out")
    assert result.verdict == "inconclusive"
    assert "pace.tpot=36ms" in result.reason and named_duration(result.reason)


# Under 1001 the baseline itself breaks its SLO in lasting traffic, though its first runs do not.
@pytest.mark.parametrize(("seed", "expected"), [(1001, "no-change"), (1005, "holds")])
def test_generated_studies_hold_under_lasting_traffic(seed, expected):
    assert outcome(seed)[0] == expected
