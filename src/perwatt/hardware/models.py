"""Models by name: a built-in shape, a `config.json`, or a Hugging Face id."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.hardware.hf_config import read_config
from perwatt.hardware.hub import WAY_OUT, cached_config, fetch_config, is_hub_id
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError, did_you_mean

_SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "intermediate", "vocab", "context")


def _shape(name: str, *sizes: int, moe: tuple[int, int, int] = (0, 0, 0), **more: Any) -> ModelShape:
    named: dict[str, Any] = dict(zip(_SIZES, sizes, strict=True))
    return ModelShape(name=name, experts=moe[0], experts_per_token=moe[1], expert_intermediate=moe[2], **named, **more)


def _qwen_hybrid(
    name: str, layers: int, hidden: int, heads: int, kv_heads: int, intermediate: int, value_heads: int, **more: Any
) -> ModelShape:
    """Qwen3.5 and later. Three layers in four are gated linear attention, with 16 key heads; all those are 128 wide."""
    linear, full = (2 * 16 + 3 * value_heads) * 128, (3 * heads + 2 * kv_heads) * 256
    more |= {"recurrent_layers": layers * 3 // 4, "state": value_heads * 128 * 128, "mtp_layers": 1}
    more["attention_parameters"] = hidden * (3 * linear + full) // 4
    return _shape(name, layers, hidden, heads, kv_heads, 256, intermediate, 248320, 262144, **more)


_GPT_OSS: dict[str, Any] = {"window": 128, "precision": "mxfp4", "trunk_precision": "bf16"}
MODELS = {
    shape.name: shape
    for shape in [
        _shape("smollm2-135m", 30, 576, 9, 3, 64, 1536, 49152, 8192, tied=True),
        _shape("qwen2.5-0.5b", 24, 896, 14, 2, 64, 4864, 151936, 32768, tied=True),
        _shape("qwen2.5-1.5b", 28, 1536, 12, 2, 128, 8960, 151936, 32768, tied=True),
        _shape("qwen2.5-3b", 36, 2048, 16, 2, 128, 11008, 151936, 32768, tied=True),
        _shape("qwen2.5-7b", 28, 3584, 28, 4, 128, 18944, 152064, 32768),
        _shape("qwen2.5-14b", 48, 5120, 40, 8, 128, 13824, 152064, 32768),
        _shape("qwen2.5-32b", 64, 5120, 40, 8, 128, 27648, 152064, 32768),
        _shape("qwen3-0.6b", 28, 1024, 16, 8, 128, 3072, 151936, 40960, tied=True),
        _shape("qwen3-1.7b", 28, 2048, 16, 8, 128, 6144, 151936, 40960, tied=True),
        _shape("qwen3-4b", 36, 2560, 32, 8, 128, 9728, 151936, 40960, tied=True),
        _shape("qwen3-8b", 36, 4096, 32, 8, 128, 12288, 151936, 40960),
        _shape("qwen3-14b", 40, 5120, 40, 8, 128, 17408, 151936, 40960),
        _shape("qwen3-32b", 64, 5120, 64, 8, 128, 25600, 151936, 40960),
        _shape("qwen3-30b-a3b", 48, 2048, 32, 4, 128, 6144, 151936, 40960, moe=(128, 8, 768)),
        _shape("qwen3-235b-a22b", 94, 4096, 64, 4, 128, 12288, 151936, 40960, moe=(128, 8, 1536)),
        _qwen_hybrid("qwen3.5-4b", 32, 2560, 16, 4, 9216, 32, tied=True),
        _qwen_hybrid("qwen3.5-9b", 32, 4096, 16, 4, 12288, 32),
        *(_qwen_hybrid(f"qwen{release}-27b", 64, 5120, 24, 4, 17408, 48) for release in ("3.5", "3.6", "3.8")),
        *(_qwen_hybrid(f"qwen{release}-35b-a3b", 40, 2048, 16, 2, 512, 32, moe=(256, 8, 512), shared_intermediate=512)
          for release in ("3.5", "3.6")),
        _qwen_hybrid("qwen3.5-122b-a10b", 48, 3072, 32, 2, 1024, 64, moe=(256, 8, 1024), shared_intermediate=1024),
        _qwen_hybrid("qwen3.5-397b-a17b", 60, 4096, 32, 2, 1024, 64, moe=(512, 10, 1024), shared_intermediate=1024),
        _shape("llama-2-70b", 80, 8192, 64, 8, 128, 28672, 32000, 4096),
        _shape("llama-3.2-1b", 16, 2048, 32, 8, 64, 8192, 128256, 131072, tied=True),
        _shape("llama-3.2-3b", 28, 3072, 24, 8, 128, 8192, 128256, 131072, tied=True),
        _shape("llama-3.1-8b", 32, 4096, 32, 8, 128, 14336, 128256, 131072),
        _shape("llama-3.1-70b", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
        _shape("llama-3.3-70b", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
        _shape("llama-3.1-405b", 126, 16384, 128, 8, 128, 53248, 128256, 131072),
        _shape("llama-4-scout-17b-16e", 48, 5120, 40, 8, 128, 16384, 202048, 10485760, moe=(16, 1, 8192),
               shared_intermediate=8192),
        _shape("llama-4-maverick-17b-128e", 48, 5120, 40, 8, 128, 16384, 202048, 1048576, moe=(128, 1, 8192),
               shared_intermediate=8192, dense_layers=24),
        _shape("gemma-3-12b", 48, 3840, 16, 8, 256, 15360, 262144, 131072, tied=True, window=1024, window_layers=40),
        _shape("gemma-3-27b", 62, 5376, 32, 16, 128, 21504, 262144, 131072, tied=True, window=1024, window_layers=52),
        _shape("gemma-4-26b-a4b", 30, 2816, 16, 8, 256, 2112, 262144, 262144, moe=(128, 8, 704), tied=True,
               shared_intermediate=2112, window=1024, window_layers=25, full_kv_heads=2, full_head_dim=512),
        _shape("gemma-4-31b", 60, 5376, 32, 16, 256, 21504, 262144, 262144, tied=True, window=1024, window_layers=50,
               full_kv_heads=4, full_head_dim=512),
        _shape("granite-4.1-8b", 40, 4096, 32, 8, 128, 12800, 100352, 131072, tied=True),
        _shape("ministral-3-8b", 34, 4096, 32, 8, 128, 14336, 131072, 262144),
        _shape("mistral-7b", 32, 4096, 32, 8, 128, 14336, 32768, 32768),
        _shape("mistral-nemo", 40, 5120, 32, 8, 128, 14336, 131072, 131072),
        _shape("mixtral-8x7b", 32, 4096, 32, 8, 128, 14336, 32000, 32768, moe=(8, 2, 14336)),
        _shape("phi-4", 40, 5120, 40, 10, 128, 17920, 100352, 16384),
        _shape("gpt-oss-20b", 24, 2880, 64, 8, 64, 2880, 201088, 131072, moe=(32, 4, 2880), window_layers=12,
               **_GPT_OSS),
        _shape("gpt-oss-120b", 36, 2880, 64, 8, 64, 2880, 201088, 131072, moe=(128, 4, 2880), window_layers=18,
               **_GPT_OSS),
        _shape("deepseek-v3", 61, 7168, 128, 128, 128, 18432, 129280, 163840, moe=(256, 8, 2048), dense_layers=3,
               shared_intermediate=2048, latent=576, attention_parameters=174_063_616, mtp_layers=1, precision="fp8"),
        _shape("deepseek-v4-flash", 43, 4096, 64, 1, 512, 2048, 129280, 1048576, moe=(256, 6, 2048), mtp_layers=1,
               shared_intermediate=2048, latent=512, attention_parameters=106_954_752, window=128, window_layers=38,
               precision="mxfp4", trunk_precision="fp8"),
    ]
}  # fmt: skip

PRECISION_NAMES = {
    "fp8": "fp8",
    "mxfp8": "fp8",
    "int8": "int8",
    "w8a8": "int8",
    "nvfp4": "nvfp4",
    "fp4": "nvfp4",
    "mxfp4": "mxfp4",
}
PRECISION_NAMES |= dict.fromkeys(("int4", "awq", "gptq", "w4a16"), "int4")
# Parts of a checkpoint's name that say nothing of its size.
_VARIANT = re.compile(r"meta|instruct|it|chat|base|thinking|coder|hf|dynamic|bf16|v0\.\d|2\d[01]\d")


def find_model(name: str) -> ModelShape:
    """As `known_model`, but it asks the Hub for an id that it does not know, and raises InputError in the end."""
    if shape := known_model(name):
        return shape
    if is_hub_id(name):
        return replace(read_config(fetch_config(name)), name=name)
    if name.lower().endswith(".json"):
        raise InputError(f"{name}: No such file.")
    near = did_you_mean(name.rpartition("/")[2], MODELS)
    raise InputError(f'The shape of the model "{name}" is not built in. {WAY_OUT} {near}')


def known_model(name: str) -> ModelShape | None:
    """`name` is a built-in name, a hub id such as `Qwen/Qwen3-8B-FP8`, or a path. It never uses the network."""
    for path in (name, f"{name}/config.json"):
        if os.path.isfile(path := os.path.expanduser(path)):  # noqa: PTH111, PTH113 (Path raises on odd names)
            return read_config(Path(path))
    # A quantized checkpoint's own config tells which layers it left out, and its name does not.
    return (precision_in(name) and _cached(name)) or _built_in(name) or _cached(name)


def precision_in(name: str) -> str | None:
    """What a name such as `Qwen3-8B-FP8` or `awq_marlin` says of the weights."""
    return next((PRECISION_NAMES[part] for part in reversed(_parts(name)) if part in PRECISION_NAMES), None)


def _parts(name: str) -> list[str]:
    return re.split(r"[-_ ]", name.strip().rstrip("/").rpartition("/")[2].lower())


def _built_in(name: str) -> ModelShape | None:
    plain = "".join(part for part in _parts(name) if part not in PRECISION_NAMES and not _VARIANT.fullmatch(part))
    shape = next((shape for key, shape in MODELS.items() if key.replace("-", "") == plain), None)
    if shape and (precision := precision_in(name)):
        shape = replace(shape, name=f"{shape.name}-{precision}", precision=precision)
        if shape.name == "gemma-4-31b-nvfp4":  # NVIDIA's checkpoint quantizes only the feed-forward blocks.
            return shape.with_plain_layers(shape.layers, 0)
    return shape


def _cached(name: str) -> ModelShape | None:
    path = cached_config(name) if is_hub_id(name) else None
    return replace(read_config(path), name=name) if path else None
