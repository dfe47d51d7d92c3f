"""Today's models start, and fill their cache, as they do in vLLM."""

import pytest

from perwatt.hardware.gpus import find_profile
from perwatt.hardware.models import find_model
from perwatt.records.errors import Crashed, InputError
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.engine_args import read_args
from perwatt.sim.startup import Machine, start_up
from tests.sim.studies import run_of, study_of, summary_of


def started(gpu, model, count=1, **flags):
    args = read_args({flag.replace("_", "-"): value for flag, value in flags.items()})
    return start_up(Machine(gpu=find_profile(gpu), count=count), find_model(model), args)


def test_data_parallel_ranks_share_out_the_experts():
    with pytest.raises(Crashed, match="Out of memory"):
        started("h100-sxm", "qwen3-235b-a22b", 4, data_parallel_size=4, max_model_len=4096)
    # Each GPU holds 15 GiB of what all ranks need, and an eighth of 423 GiB of experts. That leaves it a few GiB.
    cache = started("h100-sxm", "qwen3-235b-a22b", 8, data_parallel_size=8, max_model_len=4096).scheduler.cache
    assert 2 < cache.blocks * 16 * find_model("qwen3-235b-a22b").kv_bytes() / 2**30 < 6


def test_sliding_layers_keep_only_their_window():
    # A request of 20,000 tokens holds 10 x 20,000 + 52 x 1,024 token-layers of 8 KiB: 1.93 GiB.
    flags = "--max-model-len 32768 --kv-cache-memory-bytes 16G"
    study = study_of("h200", "gemma-3-27b", flags, concurrency=12, prompt_tokens=19_900, output_tokens=200)
    run = run_of(study, {"engine.long-prefill-token-threshold": 256})
    assert max(sample.running for sample in run.engines[0].samples) == 8


@pytest.mark.parametrize(("prefix", "cached"), [(700, 0), (1000, 784), (2000, 1568)])
def test_a_hybrid_models_prefix_hits_in_pages_as_large_as_its_state(prefix, cached):
    study = study_of("h200", "qwen3.6-27b", "", rate=1, prompt_tokens=2100, shared_prefix=prefix, output_tokens=5)
    assert max(request.cached_tokens or 0 for request in run_of(study).requests) == cached


def test_a_hybrid_model_needs_a_page_for_each_sequence_unless_it_has_no_graphs():
    with pytest.raises(Crashed, match=r"max-num-seqs \(1024\) exceeds"):
        started("h100-sxm", "qwen3.5-27b", max_model_len=8192)
    started("h100-sxm", "qwen3.5-27b", max_model_len=8192, max_num_seqs=256)
    started("h100-sxm", "qwen3.5-27b", max_model_len=8192, enforce_eager=True)
    assert summary_of(
        study_of("h100-sxm", "qwen3.5-27b", concurrency=1)
    ).requests.ok  # With no command, it fits itself.


def test_dotted_flags_equal_their_json():
    as_json = study_of(flags='--speculative-config {"model":"a/b-eagle3","num_speculative_tokens":2}', rate=3)
    dotted = study_of(
        flags="--speculative-config.model a/b-eagle3 --speculative-config.num_speculative_tokens 2", rate=3
    )
    assert summary_of(dotted) == summary_of(as_json) != summary_of(study_of(flags="", rate=3))
    shorter = summary_of(as_json, {"engine.speculative-config.num_speculative_tokens": 1})
    assert 1 < shorter.tokens_per_step < summary_of(as_json).tokens_per_step


@pytest.mark.parametrize(
    "flags", ["--quantization compressed-tensors", "--kv-cache-dtype fp8_ds_mla", "--performance-mode interactivity"]
)
def test_flags_of_real_deployments_are_taken(flags):
    assert summary_of(study_of(model="Qwen/Qwen3-8B-FP8", flags=flags, rate=1)).requests.ok


def test_a_server_that_decodes_nothing_is_refused():
    with pytest.raises(InputError, match="pooling model decodes nothing"):
        SimulatedRig(study_of(flags="--runner pooling"))


def test_a_draft_model_with_no_method_is_a_whole_model_that_costs_its_own_steps():
    head, model = (
        summary_of(study_of(concurrency=1), {"engine.speculative-config": {"model": name, "num_speculative_tokens": 3}})
        for name in ("lab/head-eagle3", "Qwen/Qwen3-1.7B")
    )
    assert model.itl_s.p50 > 1.3 * head.itl_s.p50
