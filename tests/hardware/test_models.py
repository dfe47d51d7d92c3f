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
        ("gemma-4-31b", 30.7, 30.7),
    ],
)
def test_a_shape_adds_up_to_the_models_size(name, billions, active):
    assert MODELS[name].parameters / 1e9 == pytest.approx(billions, rel=0.02)
    assert MODELS[name].active_parameters / 1e9 == pytest.approx(active, rel=0.04)


@pytest.mark.parametrize(("name", "billions"), [("4b", 4.2), ("9b", 9), ("122b-a10b", 122), ("397b-a17b", 397)])
def test_qwens_hybrid_models_add_up_too(name, billions):
    assert MODELS[f"qwen3.5-{name}"].parameters / 1e9 == pytest.approx(billions, rel=0.02)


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


def test_gemma_4s_full_layers_have_fewer_and_wider_heads():
    gemma = config("gemma-4-31b", model_type="gemma4_text", sliding_window=1024, sliding_window_pattern=6)
    shape = shape_of(gemma | {"num_global_key_value_heads": 4, "global_head_dim": 512}, "gemma-4-31b")
    assert shape == MODELS["gemma-4-31b"]
    assert shape.kv_bytes(9000) == 2 * 2 * (10 * 9000 * 4 * 512 + 50 * 1024 * 16 * 256)


ATTENTION, FEED_FORWARD = 2 * 4096 * 128 * (32 + 8), 3 * 4096 * 12288  # the weights of a layer of Qwen3-8B


@pytest.mark.parametrize(
    ("left_out", "plain"),
    [
        ([f"model.layers.{layer}.self_attn*" for layer in range(36)], 36 * ATTENTION),
        (["re:.*self_attn.*", "lm_head"], 36 * ATTENTION),
        ([f"model.layers.7.self_attn.{part}_proj" for part in "qkvo"], ATTENTION),
        (["re:.*mlp.down_proj$", "model.layers.0.mlp.gate"], 12 * FEED_FORWARD),
        (["lm_head", "model.visual.blocks.0.attn", "model.layers.0.self_attn.q_norm"], 0),
    ],
)
def test_layers_that_a_checkpoint_leaves_out_stay_in_16_bits(left_out, plain):
    whole, partly = (
        shape_of(config("qwen3-8b", quantization_config={"quant_method": "fp8", "ignore": names}), "")
        for names in ([], left_out)
    )
    assert partly.weight_bytes - whole.weight_bytes == pytest.approx(plain, abs=1)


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
        st.sampled_from(
            [
                *KEYS.split(),
                "num_experts",
                "layer_types",
                "sliding_window",
                "quantization_config",
                "block_configs",
                "layers_block_type",
                "linear_attn_config",
            ]
        ),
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


def sized(config):
    shape = shape_of(config, "config.json")
    return shape.parameters / 1e9, shape.active_parameters / 1e9


def test_nemotrons_single_blocks_add_up_to_its_size_in_either_spelling():
    ultra = {"model_type": "nemotron_h", "hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 2}
    ultra |= {"vocab_size": 131072, "mamba_num_heads": 256, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    ultra |= {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 5120}
    ultra |= {"moe_latent_size": 2048, "moe_shared_expert_intermediate_size": 10240}
    listed = ultra | {"layers_block_type": ["mamba", "moe"] * 48 + ["attention"] * 12}
    assert sized(listed) == pytest.approx((550, 55), rel=0.03)
    assert shape_of(listed, "").kv_bytes() == 12 * 2 * 2 * 128 * 2
    assert shape_of(ultra | {"hybrid_override_pattern": "ME" * 48 + "*" * 12}, "") == shape_of(listed, "")


def test_layers_without_attention_keep_no_cache_and_have_their_own_widths():
    whole = {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 5.25}}
    assert sized(config("llama-3.1-70b", block_configs=[whole] * 80))[0] == pytest.approx(70.6, rel=0.01)
    pruned = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 2.625}}
    shape = shape_of(config("llama-3.1-70b", block_configs=[whole, pruned] * 40), "")
    assert (shape.kv_bytes(), shape.intermediate) == (40 * 2 * 8 * 128 * 2, 28672 * 3 / 4)


def test_mimos_pattern_says_which_layers_slide():
    mimo = config("qwen3-8b", num_hidden_layers=48, num_attention_heads=64, num_key_value_heads=4, head_dim=192)
    mimo |= {"v_head_dim": 128, "sliding_window": 128, "hybrid_layer_pattern": [0] * 9 + [1] * 39}
    mimo |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    mimo |= {"moe_layer_freq": [0] + [1] * 47, "intermediate_size": 16384}
    shape = shape_of(mimo, "")
    assert shape.kv_bytes(2000) - shape.kv_bytes(1000) == 1000 * 9 * 4 * (192 + 128) * 2
    assert sized(mimo) == pytest.approx((309, 15), rel=0.03)


def test_kimis_linear_layers_and_experts():
    kimi = {"num_hidden_layers": 27, "hidden_size": 2304, "num_attention_heads": 32, "vocab_size": 163840}
    kimi |= {"intermediate_size": 9216, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}
    kimi |= {"num_experts": 256, "num_experts_per_token": 8, "moe_intermediate_size": 1024, "num_shared_experts": 1}
    kimi |= {
        "first_k_dense_replace": 1,
        "linear_attn_config": {"kda_layers": [*range(20)], "num_heads": 32, "head_dim": 128},
    }
    assert sized(kimi) == pytest.approx((48, 3), rel=0.04)
    assert shape_of(kimi, "").kv_bytes() == 7 * 576 * 2


MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("notes", "precision", "trunk"),
    [
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, "nvfp4", None),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.self_attn*"]}, "nvfp4", "bf16"),
        ({"quant_algo": "W4A8_AWQ", "kv_cache_quant_algo": "FP8"}, "int4", None),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16", None),
    ],
)
def test_modelopts_file_beside_the_config_gives_the_precision(tmp_path, notes, precision, trunk):
    (tmp_path / "config.json").write_text(json.dumps(config("qwen3-30b-a3b", **MOE)))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": notes}))
    shape = find_model(str(tmp_path))
    assert (shape.precision, shape.trunk_precision) == (precision, trunk)


@pytest.mark.parametrize(
    ("more", "bytes_each"),
    [({"expert_dtype": "fp4"}, 0.53), ({"model_type": "deepseek_v4"}, 0.53), ({"expert_dtype": "fp8"}, 1)],
)
def test_deepseeks_experts_have_their_own_precision(more, bytes_each):
    shape = shape_of(config("qwen3-30b-a3b", quantization_config={"quant_method": "fp8"}, **MOE, **more), "")
    assert shape.expert_bytes / shape.expert_parameters == pytest.approx(bytes_each, abs=0.01)
    assert shape.trunk_bytes == shape.trunk_parameters


@pytest.mark.parametrize(
    "more",
    [
        {"layer_types": ["full_attention", "hyena"]},
        {"layers_block_type": ["mamba", "hybrid"]},
        {"block_configs": [{"block_type": "moe"}]},
        {"expert_count": 64, "moe_intermediate_size": 768},
        {"quantization_config": {"quant_method": "gptq", "bits": 3}},
    ],
)
def test_a_shape_that_is_not_understood_says_so(more):
    with pytest.raises(InputError, match=r"can't (size|tell)"):
        shape_of(config("qwen3-8b", **more), "config.json")
