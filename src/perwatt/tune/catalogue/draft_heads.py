"""The published draft heads of common models, and which of them a study may use. Nothing here downloads anything."""

import json
import re
from contextlib import suppress
from pathlib import Path

from perwatt.hardware.models import MODELS, PRECISION_NAMES, known_model
from perwatt.records.errors import InputError
from perwatt.records.rig_facts import RigFacts

# A head is trained for one checkpoint, so the names are those of checkpoints. All are EAGLE-3 heads.
_SPECULATORS = """Qwen3-8B Qwen3-14B Qwen3-32B Qwen3-30B-A3B-Instruct-2507 Qwen3-235B-A22B Llama-3.1-8B-Instruct
    Llama-3.3-70B-Instruct Llama-4-Maverick-17B-128E-Instruct gpt-oss-20b gemma-4-31B-it"""
_PLAIN = {
    **{model: f"AngelSlim/{model}_eagle3" for model in ("Qwen3-1.7B", "Qwen3-4B", "Qwen3-8B", "Qwen3-14B")},
    "Llama-3.1-8B-Instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
    "Llama-3.3-70B-Instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
    "gpt-oss-120b": "nvidia/gpt-oss-120b-Eagle3-v2",
}
# Red Hat's heads are in the format of vLLM's `speculators` library.
HEADS = {
    "vllm": _PLAIN | {model: f"RedHatAI/{model}-speculator.eagle3" for model in _SPECULATORS.split()},
    "sglang": _PLAIN,
}
METHODS = ("eagle3", "eagle", "dflash", "dspark", "medusa")  # as a head's name or its config.json spells them
WHOLE_MODEL = "draft_model"  # a small model of the same family, in place of a head


def known_head(model: str, engine: str = "vllm") -> str | None:
    """The published head of this checkpoint or of a quantized copy. A built-in shape stands for all its checkpoints."""
    heads = HEADS.get(engine, {})
    if head := next((head for name, head in heads.items() if _checkpoint(name) == _checkpoint(model)), None):
        return head
    if model.lower() not in MODELS:
        return None
    return next((head for name, head in heads.items() if known_model(name) == MODELS[model.lower()]), None)


def is_at_hand(head: str, facts: RigFacts) -> bool:
    """Whether the engine could load this head without a download."""
    if facts.simulated:
        return True
    in_container = any(Path(word).name in ("docker", "podman", "nerdctl") for word in facts.command)
    if in_container and not any("huggingface" in word or "HF_HOME" in word for word in facts.command):
        return False
    config = _config_path(head)
    return bool(config and any(file.suffix in (".safetensors", ".bin") for file in config.parent.iterdir()))


def method_of(head: str) -> str:
    """vLLM's name for the method that this head needs. It is `eagle3` where nothing says otherwise."""
    described = Path(head).name
    with suppress(OSError, ValueError, AttributeError):
        if path := _config_path(head):
            config = json.loads(path.read_bytes())
            described = f"{config.get('speculators_model_type')} {config.get('architectures')} {described}"
    if method := next((method for method in METHODS if method in described.lower().replace("eagle-3", "eagle3")), None):
        return method
    with suppress(InputError):
        if (shape := known_model(head)) and shape.layers > 1:
            return WHOLE_MODEL
    return METHODS[0]


def _checkpoint(name: str) -> str:
    parts = re.split(r"[-_]", name.rstrip("/").rpartition("/")[2].lower())
    return "-".join(part for part in parts if part not in (*PRECISION_NAMES, "meta", "dynamic", "block"))


def _config_path(head: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if (local := Path(head, "config.json")).is_file():
            return local
        if isinstance(cached := try_to_load_from_cache(head, "config.json"), str):
            return Path(cached)
    return None
