"""The catalogue's speculation and precision, in each engine's and each version's spelling."""

import json

import pytest
from msgspec.structs import replace

from perwatt.engines.setting_rules import inert, invalid
from perwatt.records.load import RequestClass
from perwatt.records.metric import ENERGY
from perwatt.records.study import Study, Target
from perwatt.tune.catalogue.choose_knobs import choose_knobs
from perwatt.tune.catalogue.draft_heads import is_at_hand, known_head, method_of
from tests.tune.plans import EVERYTHING, H100, rig

DRAFTS, HEAD = "engine.speculative-config", "RedHatAI/Qwen3-8B-speculator.eagle3"


def first_steps(command, version="0.30.0", **fields):
    facts = rig(command, [H100], version=version, permitted=(*EVERYTHING, "pace.*"))
    study = Study(engine=Target(command=facts.command), workload={"main": RequestClass(rate=2)}, **fields)
    steps = [lever.steps[lever.first] for lever in choose_knobs(study, facts, ENERGY).levers if lever.speeds_up]
    assert not any(invalid(step, facts) or inert(step, facts) for step in steps)
    return {knob: value for step in reversed(steps) for knob, value in step.items()}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def download(cache, *files):
    repository = cache / f"models--{HEAD.replace('/', '--')}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True, exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text("0" * 40)
    for name in files:
        (snapshot / name).write_text("{}")


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("Qwen/Qwen3-8B-FP8", HEAD),
        ("/models/qwen3-8b/", HEAD),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"),
        ("llama-3.1-8b", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"),
        ("meta-llama/Llama-3.1-8B", None),
        ("Qwen/Qwen3-8B-Base", None),
    ],
)
def test_a_head_belongs_to_one_checkpoint_and_its_quantized_copies(model, head):
    assert known_head(model) == head


def test_a_published_head_is_used_only_once_its_weights_are_where_the_engine_looks(cache):
    download(cache, "config.json")
    assert "model" not in first_steps("vllm serve Qwen/Qwen3-8B")[DRAFTS]
    download(cache, "model.safetensors")
    assert first_steps("vllm serve Qwen/Qwen3-8B")[DRAFTS]["model"] == HEAD
    container = rig("docker run vllm/vllm-openai:v0.30.0 Qwen/Qwen3-8B")
    mounted = replace(container, command=("docker", "run", "-v", "/hf:/root/.cache/huggingface", "vllm/vllm-openai"))
    assert (is_at_hand(HEAD, container), is_at_hand(HEAD, mounted)) == (False, True)


def test_the_method_comes_from_the_heads_config_or_its_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"speculators_model_type": "dflash"}))
    heads = str(tmp_path), "yuhuili/EAGLE-LLaMA3-Instruct-8B", "Qwen/Qwen3-0.6B", "acme/head"
    assert list(map(method_of, heads)) == ["dflash", "eagle", "draft_model", "eagle3"]


@pytest.mark.parametrize(
    ("version", "ngram", "fp8"),
    [("0.30.0", "ngram_gpu", "fp8_per_tensor"), ("0.17.1", "ngram", "fp8"), ("0.30.0+cpu", "ngram", None)],
)
def test_vllms_spellings_follow_its_version_and_build(version, ngram, fp8):
    steps = first_steps("vllm serve Qwen/Qwen3-8B", version, quantize=True)
    assert (steps[DRAFTS]["method"], steps.get("engine.quantization")) == (ngram, fp8)


def test_drafts_stop_in_large_batches_where_vllm_can_do_that():
    def schedule(flags="", version="0.30.0"):
        config = first_steps(f"vllm serve Qwen/Qwen3.6-27B {flags}", version)[DRAFTS]
        return config.get("num_speculative_tokens_per_batch_size")

    assert schedule("--max-num-seqs 512") == [[1, 128, 3], [129, 512, 0]]
    assert schedule("--max-num-seqs 64") is schedule(version="0.23.0") is None


def test_weights_that_are_quantized_already_are_left_alone():
    assert "engine.quantization" not in first_steps("vllm serve Qwen/Qwen3-8B-AWQ", quantize=True)


def test_draft_and_quantize_add_their_knobs_to_those_that_are_named():
    steps = first_steps("vllm serve Qwen/Qwen3-8B", knobs={"pace.tpot": ["auto"]}, draft="acme/head", quantize=True)
    assert steps.keys() == {DRAFTS, "engine.quantization"}


def test_sglang_gets_one_chain_of_drafts_and_counts_the_models_own_token():
    assert first_steps("sglang serve Qwen/Qwen3-8B", "0.5.20", draft="acme/eagle3", quantize=True) == {
        "engine.speculative-algorithm": "EAGLE3",
        "engine.speculative-draft-model-path": "acme/eagle3",
        "engine.speculative-num-steps": 3,
        "engine.speculative-eagle-topk": 1,
        "engine.speculative-num-draft-tokens": 4,
        "engine.quantization": "fp8",
    }


def test_sglangs_draft_length_moves_only_with_both_its_flags():
    steps, facts = first_steps("sglang serve Qwen/Qwen3-8B", "0.5.20", draft="acme/eagle3"), rig("sglang serve m")
    assert "steps plus one" in invalid(steps | {"engine.speculative-num-steps": 2}, facts)
