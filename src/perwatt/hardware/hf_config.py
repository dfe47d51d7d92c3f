"""A Hugging Face `config.json` as a shape. Model families spell the same figure in several ways."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.hardware.hf_precision import plain_layers, precisions
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError

MAX_BYTES = 16 << 20  # quantized checkpoints list every layer that they leave out
MAX_SIZE = 100_000_000
UNGATED = {"bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "nemotron", "opt", "phi", "starcoder2"}
# Every nth layer has full attention in these families, although their configuration does not say so.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt_oss": 2}
PER_TOKEN_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
)
RECURRENT = ("linear_attention", "mamba", "conv")
LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention", *RECURRENT)
NEMOTRON_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def read_config(path: Path) -> ModelShape:
    config = _read_object(path)
    if (beside := path.with_name("hf_quant_config.json")).is_file() and not config.get("quantization_config"):
        config["quantization_config"] = _read_object(beside)
    return shape_of(config, str(path))


def _read_object(path: Path) -> dict[str, Any]:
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
    return config


class _Config:
    def __init__(self, config: dict[str, Any], where: str) -> None:
        self.raw, self.where = config, where

    def number(self, key: str) -> float:
        value = self.raw.get(key) or 0
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_SIZE:
            raise InputError(f'{self.where}: "{key}" must be a number up to {MAX_SIZE:,}, not {value!r:.60}.')
        return value

    def get(self, *keys: str) -> int:
        """The first of these keys that has a value, or 0."""
        return next((value for key in keys if (value := int(self.number(key)))), 0)

    def need(self, *keys: str) -> int:
        if value := self.get(*keys):
            return value
        raise InputError(f'{self.where} has no "{keys[0]}". Give the config.json of a decoder language model.')

    def listed(self, key: str) -> list[Any]:
        """A list with an entry for each layer, or an empty one."""
        listed = self.raw.get(key)
        return listed if isinstance(listed, list) else []

    def count(self, key: str, *kinds: object) -> int:
        return sum(kind in kinds for kind in self.listed(key))

    def part(self, raw: Any) -> "_Config":
        return _Config(raw if isinstance(raw, dict) else {}, self.where)

    def not_understood(self, what: str) -> InputError:
        return InputError(
            f"{self.where} has {what}, which perwatt can't size. Give a model with about as many parameters."
        )


def shape_of(raw: dict[str, Any], name: str) -> ModelShape:
    for part in ("text_config", "llm_config", "language_config"):  # multimodal models nest the language model
        if isinstance(raw.get(part), dict):
            raw = raw | raw[part]
    config, family = _Config(raw, name), str(raw.get("model_type"))
    blocks = _single_blocks(config)
    layers = len(blocks) or config.need("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = config.need("hidden_size", "n_embd", "n_embed", "d_model")
    heads = config.need("num_attention_heads", "n_head", "n_heads")
    intermediate = config.get("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    recurrent = min(layers, _recurrent_layers(config, layers))
    kv_heads = config.get("num_key_value_heads", "num_kv_heads") or (1 if raw.get("multi_query") else heads)
    head_dim = config.get("v_head_dim", "head_dim") or max(1, hidden // heads)
    if "kv_lora_rank" not in raw and config.get("head_dim"):  # keys may be wider than values
        head_dim = (head_dim + config.get("head_dim")) // 2
    precision, trunk_precision = precisions(raw, name)
    experts = _experts(config, family, layers)
    shape = ModelShape(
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
        full_kv_heads=config.get("num_global_key_value_heads"),
        full_head_dim=config.get("global_head_dim"),
        recurrent_layers=recurrent,
        mtp_layers=config.get("num_nextn_predict_layers", "mtp_num_hidden_layers"),
        precision=precision,
        trunk_precision=trunk_precision if experts else None,
        **experts,
        **_unusual_attention(config, hidden, heads * head_dim, kv_heads * head_dim, recurrent / layers),
    )
    if config.listed("block_configs"):
        shape = _with_block_configs(shape, config)
    elif blocks:
        shape = _with_single_blocks(shape, config, blocks)
    return shape.with_plain_layers(*plain_layers(raw, layers))


def _single_blocks(config: _Config) -> list[Any]:
    """Nemotron-H's layers, each of which is one block."""
    pattern = config.raw.get("hybrid_override_pattern")
    blocks = [NEMOTRON_BLOCKS.get(letter, letter) for letter in pattern] if isinstance(pattern, str) else []
    blocks = blocks or config.listed("layers_block_type")
    if blocks and (config.raw.get("model_type") != "nemotron_h" or not all(map(_is_block, blocks))):
        raise config.not_understood(f"a mix of layers ({blocks!s:.40}...)")
    return blocks


def _is_block(name: Any) -> bool:
    return name in NEMOTRON_BLOCKS.values()


def _with_single_blocks(shape: ModelShape, config: _Config, blocks: list[Any]) -> ModelShape:
    """As the usual layers of two blocks, with the same sums."""
    mamba, attention, mlp, moe = map(blocks.count, NEMOTRON_BLOCKS.values())
    layers, heads, state = (
        max(mamba + attention, moe + min(mlp, 1)),
        config.need("mamba_num_heads"),
        config.need("ssm_state_size"),
    )
    inner = heads * config.need("mamba_head_dim")
    mixers = mamba * shape.hidden * (3 * inner + 2 * config.get("n_groups") * state + heads)
    mixers += attention * 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    return replace(
        shape,
        layers=layers,
        gated=False,
        recurrent_layers=layers - attention,
        state=inner * state * mamba // max(1, layers - attention),
        attention_parameters=mixers // layers,
        dense_layers=layers - moe if shape.experts else 0,
        intermediate=shape.intermediate * mlp // max(1, layers - moe),
    )


def _with_block_configs(shape: ModelShape, config: _Config) -> ModelShape:
    """Llama-Nemotron gives each layer its own sizes, and leaves many without attention. This is their mean."""
    kv_heads, widths = [], 0.0
    for block in map(config.part, config.listed("block_configs")):
        attention, ffn = config.part(block.raw.get("attention")), config.part(block.raw.get("ffn"))
        linear = attention.raw.get("replace_with_linear") or ffn.raw.get("replace_with_linear")
        if linear or not attention.raw or not ffn.raw or "moe" in ffn.raw or "mamba" in attention.raw:
            raise config.not_understood("a kind of layer in block_configs")
        if not attention.raw.get("no_op"):
            kv_heads.append(max(1, shape.heads // attention.need("n_heads_in_group")))
        if not ffn.raw.get("no_op"):
            widths += ffn.get("intermediate_size") or 2 / 3 * shape.hidden * ffn.number("ffn_mult")
    layers, mean_heads = len(config.listed("block_configs")), round(sum(kv_heads) / len(kv_heads)) if kv_heads else 1
    return replace(
        shape,
        layers=layers,
        kv_heads=mean_heads,
        intermediate=round(widths / layers),
        recurrent_layers=layers - len(kv_heads),
        window_layers=0,
        attention_parameters=2 * shape.hidden * shape.head_dim * (shape.heads + mean_heads) * len(kv_heads) // layers,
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
        kimi = config.part(config.raw.get("linear_attn_config"))
        values = kimi.get("num_heads") * kimi.get("head_dim")
        return {
            "latent": latent + config.get("qk_rope_head_dim"),
            "state": values * kimi.get("head_dim"),
            "attention_parameters": round((1 - recurrent) * parameters + recurrent * 4 * hidden * values),
        }
    if values := config.get("linear_num_value_heads") * config.get("linear_value_head_dim"):
        key_dim = config.get("linear_key_head_dim")
        linear, full = 2 * config.get("linear_num_key_heads") * key_dim + 3 * values, 3 * width + 2 * kv_width
        parameters = round(hidden * (recurrent * linear + (1 - recurrent) * full))
        return {"state": values * key_dim, "attention_parameters": parameters}
    return {}


def _experts(config: _Config, family: str, layers: int) -> dict[str, Any]:
    experts = config.get("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    if experts < 2:
        if not experts and config.get("moe_intermediate_size", *PER_TOKEN_KEYS) > 1:
            raise config.not_understood("experts whose number is under a key that is not known")
        return {}
    width = config.need("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared = config.get("n_shared_experts", "num_shared_experts") or (1 if family.startswith("llama4") else 0)
    beside = config.get("intermediate_size") if config.raw.get("enable_moe_block") else 0  # Gemma 4
    every = config.get("interleave_moe_layer_step", "decoder_sparse_step") or 1
    named = config.get("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "share_expert_dim")
    dense = config.get("first_k_dense_replace") or config.count("moe_layer_freq", 0)
    return {
        "experts": experts,
        "experts_per_token": min(experts, config.need(*PER_TOKEN_KEYS)),
        "expert_intermediate": width,
        "expert_hidden": config.get("moe_latent_size", "routed_expert_hidden_size"),
        "shared_intermediate": named or shared * width or beside,
        "dense_layers": min(layers, dense or layers - layers // every),
    }


def _window_layers(config: _Config, family: str, layers: int) -> int:
    if not config.get("sliding_window") or config.raw.get("use_sliding_window") is False:
        return 0
    if config.listed("hybrid_layer_pattern"):  # MiMo's
        return config.count("hybrid_layer_pattern", 1)
    if config.raw.get("layer_types"):
        return config.count("layer_types", "sliding_attention")
    if isinstance(ratios := config.raw.get("compress_ratios"), list):  # as large as so many full layers
        return max(0, layers - round(sum(1 / ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0)))
    every = config.get("sliding_window_pattern") or FULL_ATTENTION_EVERY.get(family)
    return layers - layers // every if every else layers


def _recurrent_layers(config: _Config, layers: int) -> int:
    if unknown := [kind for kind in config.listed("layer_types") if kind not in LAYER_TYPES]:
        raise config.not_understood(f"layers of the type {unknown[0]!r:.40}")
    every = config.get("full_attention_interval")
    listed = config.count("layer_types", *RECURRENT) or len(
        config.part(config.raw.get("linear_attn_config")).listed("kda_layers")
    )
    return listed or (layers - layers // every if every else 0)
