"""A Hugging Face `config.json` as a shape. Model families spell the same figure in several ways."""

import json
from pathlib import Path
from typing import Any

from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError

MAX_BYTES = 16 << 20  # quantized checkpoints list every layer that they leave out
MAX_FIGURE = 100_000_000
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


class _Figures:
    def __init__(self, config: dict[str, Any], where: str) -> None:
        self.config, self.where = config, where

    def get(self, *keys: str) -> int:
        """The first of these keys that has a value, or 0."""
        for key in keys:
            value = self.config.get(key)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_FIGURE:
                raise InputError(f'{self.where}: "{key}" must be a number up to {MAX_FIGURE:,}, not {value!r:.60}.')
            if int(value):
                return int(value)
        return 0

    def need(self, *keys: str) -> int:
        if value := self.get(*keys):
            return value
        raise InputError(f'{self.where} has no "{keys[0]}". Give the config.json of a decoder language model.')

    def count(self, key: str, *kinds: str) -> int:
        """How many entries of a list with one for each layer are of these kinds."""
        listed = self.config.get(key)
        return sum(kind in kinds for kind in listed) if isinstance(listed, list) else 0


def shape_of(config: dict[str, Any], name: str) -> ModelShape:
    for part in ("text_config", "llm_config", "language_config"):  # multimodal models nest the language model
        if isinstance(config.get(part), dict):
            config = config | config[part]
    figures, family = _Figures(config, name), str(config.get("model_type"))
    layers = figures.need("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = figures.need("hidden_size", "n_embd", "n_embed", "d_model")
    heads = figures.need("num_attention_heads", "n_head", "n_heads")
    intermediate = figures.get("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    recurrent = min(layers, _recurrent_layers(figures, layers))
    kv_heads = figures.get("num_key_value_heads", "num_kv_heads") or (1 if config.get("multi_query") else heads)
    head_dim = figures.get("v_head_dim", "head_dim") or max(1, hidden // heads)
    precision = _precision(config.get("quantization_config"))
    return ModelShape(
        name=name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate=intermediate,
        vocab=figures.need("vocab_size"),
        context=figures.get("max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or 2048,
        tied=bool(config.get("tie_word_embeddings", family.startswith("gemma") or family in ("gpt2", "bloom", "opt"))),
        gated=family not in UNGATED,
        window=figures.get("sliding_window"),
        window_layers=min(layers - recurrent, _window_layers(figures, family, layers)),
        recurrent_layers=recurrent,
        mtp_layers=figures.get("num_nextn_predict_layers", "mtp_num_hidden_layers"),
        precision=precision,
        only_experts_quantized=precision == "mxfp4",
        **_experts(figures, family, layers),
        **_unusual_attention(figures, hidden, heads * head_dim, kv_heads * head_dim, recurrent / layers),
    )


def _unusual_attention(figures: _Figures, hidden: int, width: int, kv_width: int, recurrent: float) -> dict[str, Any]:
    """Latent attention (DeepSeek) and gated linear attention (Qwen3-Next and later) have projections of their own."""
    rank, output_rank = figures.get("q_lora_rank"), figures.get("o_lora_rank")
    query = rank * (hidden + width) if rank else hidden * width
    if output_rank:
        output = output_rank * (width + figures.get("o_groups") * hidden)
        return {"latent": kv_width, "attention_parameters": query + hidden * kv_width + output}
    if latent := figures.get("kv_lora_rank"):
        parameters = query + latent * (hidden + 2 * width) + width * hidden
        return {"latent": latent + figures.get("qk_rope_head_dim"), "attention_parameters": parameters}
    if values := figures.get("linear_num_value_heads") * figures.get("linear_value_head_dim"):
        key_dim = figures.get("linear_key_head_dim")
        linear, full = 2 * figures.get("linear_num_key_heads") * key_dim + 3 * values, 3 * width + 2 * kv_width
        parameters = round(hidden * (recurrent * linear + (1 - recurrent) * full))
        return {"state": values * key_dim, "attention_parameters": parameters}
    return {}


def _experts(figures: _Figures, family: str, layers: int) -> dict[str, Any]:
    experts = figures.get("num_experts", "num_local_experts", "n_routed_experts")
    if experts < 2:
        return {}
    width = figures.need("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared = figures.get("n_shared_experts", "num_shared_experts") or family.startswith("llama4")
    beside = figures.get("intermediate_size") if figures.config.get("enable_moe_block") else 0  # Gemma 4
    every = figures.get("interleave_moe_layer_step", "decoder_sparse_step") or 1
    return {
        "experts": experts,
        "experts_per_token": min(experts, figures.need("num_experts_per_tok", "experts_per_token", "top_k_experts")),
        "expert_intermediate": width,
        "shared_intermediate": figures.get("shared_expert_intermediate_size") or shared * width or beside,
        "dense_layers": min(layers, figures.get("first_k_dense_replace") or layers - layers // every),
    }


def _window_layers(figures: _Figures, family: str, layers: int) -> int:
    if not figures.get("sliding_window") or figures.config.get("use_sliding_window") is False:
        return 0
    if figures.config.get("layer_types"):
        return figures.count("layer_types", "sliding_attention")
    if isinstance(ratios := figures.config.get("compress_ratios"), list):  # as large as so many full layers
        return max(0, layers - round(sum(1 / ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0)))
    every = figures.get("sliding_window_pattern") or FULL_ATTENTION_EVERY.get(family)
    return layers - layers // every if every else layers


def _recurrent_layers(figures: _Figures, layers: int) -> int:
    if isinstance(pattern := figures.config.get("hybrid_override_pattern"), str):
        raise InputError(
            f"{figures.where} mixes layers of different sizes ({pattern[:12]}...), which perwatt can't size. "
            "Give a transformer with about as many parameters."
        )
    every = figures.get("full_attention_interval")
    listed = figures.count("layer_types", "linear_attention", "mamba", "conv")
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
