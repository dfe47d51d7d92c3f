"""What operators see on real engines must follow from the mechanism."""

import pytest
from msgspec.structs import replace

from perwatt.hardware.gpus import find_profile
from tests.sim.studies import run_of, study_of, summary_of

SMALL_STEP = {"engine.max-num-batched-tokens": 512}
POLICY = {"engine.scheduling-policy": "priority"}
SENT = {"client.chat.priority": "high"}
THRESHOLD = {"engine.long-prefill-token-threshold": 256}


def worst_chat_wait(documents, tokens, settings):
    classes = {
        "docs": {"concurrency": documents, "requests": documents, "prompt_tokens": tokens, "output_tokens": 8},
        "chat": {"rate": 1, "arrivals": "constant", "requests": 4, "prompt_tokens": 30, "output_tokens": 8},
    }
    flags = "--max-num-seqs 32 --max-num-batched-tokens 16384"
    study = study_of("gb10", flags=flags, classes=classes, load={"duration_s": None, "warmup_s": 0})
    return summary_of(study, settings).classes["chat"].ttft_s.max


def test_behind_a_backlog_a_small_step_and_priority_help_only_together_and_a_threshold_alone():
    base = worst_chat_wait(8, 4000, {})
    for alone in (SMALL_STEP, POLICY | SENT, SMALL_STEP | POLICY, SMALL_STEP | SENT):
        assert worst_chat_wait(8, 4000, alone) > 0.7 * base
    assert worst_chat_wait(8, 4000, SMALL_STEP | POLICY | SENT) < 0.3 * base
    assert worst_chat_wait(8, 4000, THRESHOLD) < 0.3 * base


def test_behind_one_document_only_the_threshold_helps_and_only_after_the_step_that_it_had_alone():
    base = worst_chat_wait(1, 32000, {})
    assert worst_chat_wait(1, 32000, SMALL_STEP | POLICY | SENT) > 0.8 * base
    assert 0.3 * base < worst_chat_wait(1, 32000, THRESHOLD) < 0.6 * base
    assert worst_chat_wait(1, 32000, THRESHOLD | SMALL_STEP) < 0.1 * base


@pytest.mark.parametrize(("version", "slowed"), [("0.30.0", True), ("0.35.0", False)])
def test_the_threshold_slows_a_lone_prompt_only_on_an_older_vllm(version, slowed):
    study = study_of(concurrency=1, prompt_tokens=4000, output_tokens=2)
    command = ("docker", "run", "--gpus", "all", f"vllm/vllm-openai:v{version}", "--model", "qwen3-8b")
    study = replace(study, engine=replace(study.engine, command=command))
    assert (summary_of(study, THRESHOLD).ttft_s.p50 > summary_of(study).ttft_s.p50) == slowed


def test_steps_above_the_largest_graph_wait_for_the_host_until_the_graphs_reach_them():
    study = study_of("h200", rate=8, prompt_tokens=700)
    usual, larger = summary_of(study), summary_of(study, {"engine.max-cudagraph-capture-size": 2048})
    assert larger.ttft_s.p50 < 0.7 * usual.ttft_s.p50
    assert summary_of(study, {"engine.enforce-eager": True}).tpot_s.p50 > 3 * usual.tpot_s.p50


def test_on_a_v100_decoding_slows_below_900_mhz_and_energy_per_token_rises_again(tmp_path):
    sheet = "bandwidth_gbs: 900\ntflops: 106\npower_limit_w: 300\nidle_w: 55\nmax_clock_mhz: 1300"
    (path := tmp_path / "v100.yaml").write_text(f"like: a100\nname: V100\n{sheet}")
    study = study_of(str(path), "mistral-7b", concurrency=1, prompt_tokens=16, output_tokens=256)
    at = {mhz: summary_of(study, {"gpu.clock": mhz}) for mhz in (500, 750, 900, 1100)}
    assert min(at, key=lambda mhz: at[mhz].energy.joules_per_output_token) == 900
    # Slowist-Lee/log_vllm measured 28.3 against 37.8 tokens a second.
    assert at[750].output_tokens_per_s / at[1100].output_tokens_per_s == pytest.approx(28.3 / 37.8, abs=0.04)


def test_the_routers_priority_rule_does_what_a_client_would():
    together = SMALL_STEP | POLICY
    by_router = worst_chat_wait(8, 4000, together | {"router.priority-below": 100})
    assert by_router == pytest.approx(worst_chat_wait(8, 4000, together | SENT), rel=0.1)


def test_energy_per_token_falls_with_the_limit_and_rises_again_at_the_lowest():
    study = study_of(concurrency=32, prompt_tokens=32, output_tokens=512)
    top, middle, lowest = (summary_of(study, {"gpu.power-limit": watts}).energy for watts in (700, 300, 200))
    assert middle.joules_per_output_token < lowest.joules_per_output_token < top.joules_per_output_token
    assert middle.mean_power_w == pytest.approx(300, rel=0.01)


def test_a_full_cache_preempts_and_an_fp8_one_holds_twice_the_requests():
    study = study_of(flags="--max-model-len 2048 --kv-cache-memory-bytes 1G", concurrency=32, output_tokens=700)
    plain, narrow = (run_of(study, s).engines[0].samples for s in ({}, {"engine.kv-cache-dtype": "fp8"}))
    assert plain[-1].preemptions > 0
    assert max(sample.kv_usage for sample in plain) > 0.97
    assert sum(s.running for s in narrow) == pytest.approx(2 * sum(s.running for s in plain), rel=0.25)


def test_a_shared_prefix_and_earlier_turns_are_not_computed_again():
    study = study_of(concurrency=4, prompt_tokens=4100, shared_prefix=4000, output_tokens=60, turns=2)
    served = [request for request in run_of(study).requests if request.measured and request.status == "ok"]
    assert {(r.prompt_tokens, r.cached_tokens) for r in served} == {(4100, 4000), (4260, 4160)}
    assert summary_of(study).ttft_s.p50 < 0.5 * summary_of(study, {"engine.enable-prefix-caching": False}).ttft_s.p50


def test_speculation_helps_the_class_whose_drafts_are_accepted_and_slows_the_other():
    classes = {"summary": {"concurrency": 2, "acceptance": 0.8}, "prose": {"concurrency": 2, "acceptance": 0.0}}
    study, drafts = study_of(classes=classes), {"method": "ngram", "num_speculative_tokens": 2}
    plain, drafted = summary_of(study).classes, summary_of(study, {"engine.speculative-config": drafts}).classes
    assert drafted["prose"].tpot_s.p50 > plain["prose"].tpot_s.p50
    assert drafted["prose"].tpot_s.p50 / drafted["summary"].tpot_s.p50 == pytest.approx(1 + 0.8 + 0.64, rel=0.05)


def test_tensor_parallelism_gains_less_across_hosts():
    one, near, far = (
        summary_of(study_of(gpu, "qwen3-32b", nodes=nodes, concurrency=4)).tpot_s.p50
        for gpu, nodes in (("h100-sxm", 1), ("h100-sxm:2", 1), ("h100-sxm:2", 2))
    )
    assert one / 2 < near < one
    assert far - near == pytest.approx(128 * 52e-6, rel=0.15)  # 128 all-reduces, of 60 us for 8


def test_two_replicas_on_a_gpu_each_read_the_weights_and_keep_its_limit():
    study, limit = study_of(concurrency=8), {"gpu.power-limit": 400}
    one, two = summary_of(study, limit), summary_of(study, limit | {"layout.replicas": 2})
    assert two.output_tokens_per_s == pytest.approx(one.output_tokens_per_s / 2, rel=0.12)
    assert two.energy.mean_power_w <= 400.01


def test_one_api_server_starves_the_gpus_of_a_small_model():
    lengths = {"distribution": "uniform", "min": 50, "max": 150}
    load = {"duration_s": 1.0, "warmup_s": 1.0}
    study = study_of("h100-sxm:4", "qwen2.5-0.5b", "-dp 4 -asc 1", load=load, concurrency=200, output_tokens=lengths)
    one, four = summary_of(study), summary_of(study, {"engine.api-server-count": 4})
    fit = find_profile("h100-sxm").fit
    request_us = fit.api_request_us + 256 * fit.api_prompt_token_us + 100 * (fit.api_output_token_us + fit.api_chunk_us)
    assert one.output_tokens_per_s == pytest.approx(100e6 / request_us, rel=0.1)
    assert four.output_tokens_per_s > 2 * one.output_tokens_per_s
