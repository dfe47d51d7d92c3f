"""A Hugging Face `config.json` as a shape. Model families spell the same figure in several ways."""

import json
from pathlib import Path
from typing import Any

from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError

MAX_BYTES = 16 << 20  # quantized checkpoints list every layer that they leave out
MAX_SIZE = 100_000_000
UNGATED = {"bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "nemotron", "opt", "phi", "starcoder2"}
# Families whose configuration does not say it: every so-manieth layer attends to everything.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt_oss": 2}


def read_config(path: Path) -> ModelShape:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB. Give the model's config.json.")
        config = json.loads(data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Give the model's config.json.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object. Give the model's config.json.")
    return shape_of(config, str(path))


class _Config:
    def __init__(self, config: dict[str, Any], where: str) -> None:
        self.raw, self.where = config, where

    def get(self, *keys: str) -> int:
        """The first of these keys that has a value, or 0."""
        for key in keys:
            value = self.raw.get(key)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_SIZE:
                raise InputError(f'{self.where}: "{key}" must be a number up to {MAX_SIZE:,}, not {value!r:.60}.')
            if int(value):
                return int(value)
        return 0

    def need(self, *keys: str) -> int:
        if value := self.get(*keys):
            return value
        raise InputError(f'{self.where} has no "{keys[0]}". Give the config.json of a decoder language model.')

    def count(self, key: str, *kinds: str) -> int:
        """How many entries of a list with one for each layer are of these kinds."""
        listed = self.raw.get(key)
        return sum(kind in kinds for kind in listed) if isinstance(listed, list) else 0


def shape_of(raw: dict[str, Any], name: str) -> ModelShape:
    for part in ("text_config", "llm_config", "language_config"):  # multimodal models nest the language model
        if isinstance(raw.get(part), dict):
            raw = raw | raw[part]
    config, family = _Config(raw, name), str(raw.get("model_type"))
    layers = config.need("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = config.need("hidden_size", "n_embd", "n_embed", "d_model")
    heads = config.need("num_attention_heads", "n_head", "n_heads")
    intermediate = config.get("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    recurrent = min(layers, _recurrent_layers(config, layers))
    kv_heads = config.get("num_key_value_heads", "num_kv_heads") or (1 if raw.get("multi_query") else heads)
    head_dim = config.get("v_head_dim", "head_dim") or max(1, hidden // heads)
    precision = _precision(raw.get("quantization_config"))
    return ModelShape(
        name=name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate=intermediate,
        vocab=config.need("vocab_size"),
        context=config.get("max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or 2048,
        tied=bool(raw.get("tie_word_embeddings", family.startswith("gemma") or family in ("gpt2", "bloom", "opt"))),
        gated=family not in UNGATED,
        window=config.get("sliding_window"),
        window_layers=min(layers - recurrent, _window_layers(config, family, layers)),
        recurrent_layers=recurrent,
        mtp_layers=config.get("num_nextn_predict_layers", "mtp_num_hidden_layers"),
        precision=precision,
        only_experts_quantized=precision == "mxfp4",
        **_experts(config, family, layers),
        **_unusual_attention(config, hidden, heads * head_dim, kv_heads * head_dim, recurrent / layers),
    )


def _unusual_attention(config: _Config, hidden: int, width: int, kv_width: int, recurrent: float) -> dict[str, Any]:
    """Latent attention (DeepSeek) and gated linear attention (Qwen3-Next and later) have projections of their own."""
    rank, output_rank = config.get("q_lora_rank"), config.get("o_lora_rank")
    query = rank * (hidden + width) if rank else hidden * width
    if output_rank:
        output = output_rank * (width + config.get("o_groups") * hidden)
        return {"latent": kv_width, "attention_parameters": query + hidden * kv_width + output}
    if latent := config.get("kv_lora_rank"):
        parameters = query + latent * (hidden + 2 * width) + width * hidden
        return {"latent": latent + config.get("qk_rope_head_dim"), "attention_parameters": parameters}
    if values := config.get("linear_num_value_heads") * config.get("linear_value_head_dim"):
        key_dim = config.get("linear_key_head_dim")
        linear, full = 2 * config.get("linear_num_key_heads") * key_dim + 3 * values, 3 * width + 2 * kv_width
        parameters = round(hidden * (recurrent * linear + (1 - recurrent) * full))
        return {"state": values * key_dim, "attention_parameters": parameters}
    return {}


def _experts(config: _Config, family: str, layers: int) -> dict[str, Any]:
    experts = config.get("num_experts", "num_local_experts", "n_routed_experts")
    if experts < 2:
        return {}
    width = config.need("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared = config.get("n_shared_experts", "num_shared_experts") or (1 if family.startswith("llama4") else 0)
    beside = config.get("intermediate_size") if config.raw.get("enable_moe_block") else 0  # Gemma 4
    every = config.get("interleave_moe_layer_step", "decoder_sparse_step") or 1
    return {
        "experts": experts,
        "experts_per_token": min(experts, config.need("num_experts_per_tok", "experts_per_token", "top_k_experts")),
        "expert_intermediate": width,
        "shared_intermediate": config.get("shared_expert_intermediate_size") or shared * width or beside,
        "dense_layers": min(layers, config.get("first_k_dense_replace") or layers - layers // every),
    }


def _window_layers(config: _Config, family: str, layers: int) -> int:
    if not config.get("sliding_window") or config.raw.get("use_sliding_window") is False:
        return 0
    if config.raw.get("layer_types"):
        return config.count("layer_types", "sliding_attention")
    if isinstance(ratios := config.raw.get("compress_ratios"), list):  # as large as so many full layers
        return max(0, layers - round(sum(1 / ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0)))
    every = config.get("sliding_window_pattern") or FULL_ATTENTION_EVERY.get(family)
    return layers - layers // every if every else layers


def _recurrent_layers(config: _Config, layers: int) -> int:
    if isinstance(pattern := config.raw.get("hybrid_override_pattern"), str):
        raise InputError(
            f"{config.where} mixes layers of different sizes ({pattern[:12]}...), which perwatt can't size. "
            "Give a transformer with about as many parameters."
        )
    every = config.get("full_attention_interval")
    listed = config.count("layer_types", "linear_attention", "mamba", "conv")
    return listed or (layers - layers // every if every else 0)


def _precision(quantization: Any) -> str:
    if not isinstance(quantization, dict):
        return "bf16"
    text = json.dumps(quantization).lower()
    if "mxfp4" in text:
        return "mxfp4"
    floats = '"type": "float"' in text or "fp8" in text
    if "fp4" in text or (floats and '"num_bits": 4' in text):
        return "nvfp4"
    if any(mark in text for mark in ('bits": 4', 'w_bit": 4', '"load_in_4bit": true')):
        return "int4"
    return "fp8" if floats else "int8"
