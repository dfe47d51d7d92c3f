import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from perwatt.hardware.ceilings import link_bytes
from perwatt.hardware.hf_config import shape_of
from perwatt.hardware.models import MODELS, find_model, known_model
from perwatt.records.errors import InputError

KEYS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size vocab_size"


def config(name, **more):
    shape = MODELS[name]
    figures = shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.head_dim, shape.intermediate, shape.vocab
    return dict(zip(KEYS.split(), figures, strict=True)) | {"max_position_embeddings": shape.context} | more


@pytest.mark.parametrize(
    ("name", "billions", "active"),  # as their makers give them
    [
        ("qwen2.5-0.5b", 0.49, 0.49),
        ("llama-3.1-70b", 70.6, 70.6),
        ("qwen3-235b-a22b", 235, 22),
        ("gpt-oss-120b", 117, 5.1),
        ("deepseek-v3", 671, 37),
        ("deepseek-v4-flash", 284, 13),
        ("qwen3.6-35b-a3b", 35, 3),
    ],
)
def test_a_shape_adds_up_to_the_models_size(name, billions, active):
    assert MODELS[name].parameters / 1e9 == pytest.approx(billions, rel=0.02)
    assert MODELS[name].active_parameters / 1e9 == pytest.approx(active, rel=0.04)


def test_cache_and_link_bytes_of_a_token():
    llama, gemma = MODELS["llama-3.1-8b"], MODELS["gemma-3-12b"]
    assert llama.kv_bytes() == 2 * 32 * 8 * 128 * 2
    assert llama.kv_bytes(tensor_parallel=16, value_bytes=1) == 2 * 32 * 128  # a head is copied, never split
    assert gemma.kv_bytes(10_000) == (8 * 10_000 + 40 * 1024) * 2 * 8 * 256 * 2
    assert link_bytes(MODELS["deepseek-v4-flash"], 2) == 86 * 8192


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("qwen3-8b", {"sliding_window": None}),
        ("qwen3-30b-a3b", {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}),
        ("mixtral-8x7b", {"num_local_experts": 8, "num_experts_per_tok": 2}),
        ("gemma-3-12b", {"model_type": "gemma3_text", "sliding_window": 1024}),
        (
            "qwen3.6-27b",
            {"full_attention_interval": 4, "linear_num_value_heads": 48, "linear_value_head_dim": 128}
            | {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "mtp_num_hidden_layers": 1},
        ),
        (
            "deepseek-v3",
            {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
            | {"first_k_dense_replace": 3, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1536}
            | {"num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8"}},
        ),
    ],
)
def test_a_config_gives_the_built_in_shape_plain_or_nested(tmp_path, name, more):
    for content in (config(name, **more), {"model_type": "vision", "text_config": config(name, **more)}):
        (tmp_path / "config.json").write_text(json.dumps(content), encoding="utf-8-sig")
        assert replace(find_model(str(tmp_path)), name=name) == MODELS[name]


def test_gpt2s_own_spellings():
    gpt2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_inner": None}
    assert shape_of(gpt2, "gpt2").parameters == pytest.approx(124e6, rel=0.01)


@pytest.mark.parametrize(
    ("given_name", "name"),
    [
        ("Qwen/Qwen3-8B", "qwen3-8b"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("llama3.1_8B", "llama-3.1-8b"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507-FP8", "qwen3-30b-a3b-fp8"),
        ("Qwen/Qwen2.5-7B-Instruct-AWQ", "qwen2.5-7b-int4"),
    ],
)
def test_a_hub_id_finds_its_shape_and_precision(given_name, name):
    assert find_model(given_name).name == name


def test_a_model_that_is_not_known_is_never_guessed(tmp_path):
    assert known_model("qwen3-80b") is known_model("x" * 5000) is known_model("") is None
    with pytest.raises(InputError, match='Did you mean "qwen3-8b"'):
        find_model("qwen3-8")
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    with pytest.raises(InputError, match='has no "num_hidden_layers"'):
        find_model(str(tmp_path / "config.json"))


@given(
    st.dictionaries(
        st.sampled_from([*KEYS.split(), "num_experts", "layer_types", "sliding_window", "quantization_config"]),
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "8", [], [{}], {"bits": 4}]),
    )
)
def test_any_config_gives_a_sized_shape_or_a_clear_error(changes):
    try:
        shape = shape_of(config("qwen3-8b") | changes, "config.json")
    except InputError as error:
        assert str(error).startswith("config.json")
    else:
        assert 0 < shape.step_bytes() <= shape.weight_bytes
