"""The precision of a checkpoint's weights, from the notes that its quantizer left."""

import json
import re
from typing import Any

from perwatt.records.errors import InputError

# Quantization entries that do not describe the weights.
_NOT_WEIGHTS = ("kv_cache_quant_algo", "kv_cache_scheme", "expert_dtype", "producer")
_LEFT_OUT = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")
_BESIDE_THE_MODEL = ("visual", "vision", "audio", "mtp")
# About the share of a block's weights that each part holds. Other parts, such as norms and routers, are small.
_PARTS = {"q_proj": 0.4, "k_proj": 0.1, "v_proj": 0.1, "o_proj": 0.4, "in_proj_qkv": 0.45, "in_proj_z": 0.27}
_PARTS |= {"out_proj": 0.28, "gate_proj": 1 / 3, "up_proj": 1 / 3, "down_proj": 1 / 3, "": 1.0}


def plain_layers(config: dict[str, Any], layers: int) -> tuple[float, float]:
    """How many layers' attention, and how many layers' feed-forward blocks, a quantized checkpoint leaves out."""
    notes, counts = _notes(config), {"attn": 0.0, "mlp": 0.0}
    names = {name for key in _LEFT_OUT if isinstance(listed := notes.get(key), list) for name in map(str, listed)}
    for name in sorted(name[-200:] for name in names if not any(word in name for word in _BESIDE_THE_MODEL)):
        # A name may be a glob or a regular expression. It is read for its words, and never run.
        if found := re.search(r"(attn|mlp)\W*(\w*)\W*$", name):
            one_layer = re.search(r"layers\W+\d", name)
            counts[found[1]] += _PARTS.get(found[2], 0.0) * (1 if one_layer else layers)
    return counts["attn"], counts["mlp"]


def _notes(config: dict[str, Any]) -> dict[str, Any]:
    notes = config.get("quantization_config")
    if isinstance(notes, dict) and isinstance(notes.get("quantization"), dict):  # ModelOpt's own file
        notes = notes["quantization"]
    return notes if isinstance(notes, dict) else {}


def precisions(config: dict[str, Any], where: str) -> tuple[str, str | None]:
    """The weights' precision, and that of the other layers if only the routed experts are quantized so."""
    if not (notes := _notes(config)):
        return "bf16", None
    precision = _precision({key: notes[key] for key in notes if key not in (*_NOT_WEIGHTS, *_LEFT_OUT)}, where)
    v4 = config.get("model_type") == "deepseek_v4"
    # As in vLLM, DeepSeek-V4's experts have four bits unless it says otherwise, whatever the method's name.
    if (config.get("expert_dtype") or notes.get("expert_dtype") or ("fp4" if v4 else None)) == "fp4":
        return "nvfp4" if precision == "nvfp4" else "mxfp4", "fp8"
    left_out = json.dumps([notes.get(key) for key in _LEFT_OUT])
    whole_attention = re.search(r'self_attn(\*|\.\*)?"', left_out)
    return precision, "bf16" if precision == "mxfp4" or whole_attention else None


def _precision(notes: dict[str, Any], where: str) -> str:
    text = json.dumps(notes).lower()
    if "mxfp4" in text:
        return "mxfp4"
    floats = '"type": "float"' in text or "fp8" in text
    if re.search(r'w4a(8|16)|int4|"load_in_4bit": true', text) and "nvfp4" not in text:
        return "int4"
    if "fp4" in text and '"load_in_8bit": true' not in text:
        return "nvfp4"
    if re.search(r'(bits|w_bit)": 4\b', text):
        return "nvfp4" if floats else "int4"
    if floats:
        return "fp8"
    if re.search(r'(bits|w_bit)": 8\b|int8|w8a|"load_in_8bit": true', text):
        return "int8"
    if not notes or notes.get("quant_algo", "") is None:  # only the KV cache is quantized
        return "bf16"
    raise InputError(f"{where}: perwatt can't tell the size of weights quantized as {text:.80}. It knows 4 and 8 bits.")
