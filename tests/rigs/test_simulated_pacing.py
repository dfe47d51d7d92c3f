"""The simulator paces exactly the requests and the servers that a real engine would."""

import shlex

import pytest

from perwatt import api

PACED = {"pace.tpot": "25ms"}
TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}]}


def bench(folder, settings, flags="", **keys):
    engine = {"simulate": "h100-sxm", "command": shlex.split(f"vllm serve Qwen/Qwen3-8B {flags}")}
    chat = {"rate": 2, "prompt_tokens": 100, "output_tokens": 101} | keys
    return api.bench({"engine": engine, "workload": {"chat": chat}, "duration": "20s"}, out=folder, settings=settings)


@pytest.mark.parametrize("keys", [{"stream": False}, {"fields": TOOLS}])
def test_a_reply_that_nobody_reads_as_it_streams_is_paced_only_on_request(tmp_path, keys):
    assert bench(tmp_path / "a", PACED, **keys).e2e_s.p50 < 1
    paced = bench(tmp_path / "b", PACED | {"pace.unstreamed": True}, **keys)
    assert paced.e2e_s.p50 == pytest.approx(100 * 0.025, rel=0.05)


def test_an_unstreamed_reply_has_no_time_between_its_tokens(tmp_path):
    result = bench(tmp_path, {}, stream=False)
    assert (result.ttft_s.p50, result.tpot_s.p50, result.itl_s.p50) == (result.e2e_s.p50, None, None)


def test_pacing_lets_go_below_the_admission_limit(tmp_path):
    """At the pace, 5 requests would be in flight. It lets go from 2."""
    assert bench(tmp_path, PACED, "--max-num-queued-reqs 8").tpot_s.p50 < 0.6 * 0.025


def test_a_setting_that_turns_pacing_off_in_the_engine_turns_it_off_here(tmp_path):
    assert bench(tmp_path, PACED | {"engine.max-num-seqs": 2}, rate=0.3).tpot_s.p50 < 0.01


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--kv-offloading-size 8", "offloading"), ("--runner pooling", "pooling"), ("--max-num-queued-reqs 4", "refused")],
)
def test_a_server_that_cannot_be_paced_refuses_the_knob(tmp_path, flags, cause):
    with pytest.raises(api.Error, match=cause):
        bench(tmp_path, PACED, flags)
