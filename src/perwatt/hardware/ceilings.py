"""Roofline limits, from datasheet figures alone. No engine beats these."""

from perwatt.hardware.gpus import Profile
from perwatt.hardware.shape import ACTIVATION_BYTES, ModelShape


def memory_step_s(gpu: Profile, model: ModelShape, gpus: int = 1, batch: float = 1, context: float = 0) -> float:
    """The least time in which `gpus` in tensor parallel read the weights and KV cache of one decode step."""
    return (model.step_bytes(batch) / gpus + batch * model.kv_bytes(context, gpus)) / gpu.bytes_per_s


def compute_step_s(gpu: Profile, model: ModelShape, gpus: int = 1, tokens: float = 1) -> float:
    """The least time in which they multiply so many tokens by the weights."""
    return 2 * model.active_parameters * tokens / gpus / peak_flops(gpu, model)


def peak_flops(gpu: Profile, model: ModelShape) -> float:
    """Other quantized formats are widened to 16 bits before they are multiplied."""
    return gpu.tflops * 1e12 * (2 if gpu.fp8 and model.precision == "fp8" else 1)


def all_reduces(model: ModelShape) -> int:
    """In one step under tensor parallelism: one after attention and one after the feed-forward block."""
    return 2 * model.layers


def link_bytes(model: ModelShape, gpus: int) -> float:
    """What each GPU sends for one token, in ring all-reduces."""
    return all_reduces(model) * model.hidden * ACTIVATION_BYTES * 2 * (gpus - 1) / gpus


def kv_room_bytes(memory_bytes: float, model: ModelShape, gpus: int = 1, batched_tokens: int = 2048) -> float:
    """What is left on each GPU for the KV cache, of the `memory_bytes` that an engine may use there.

    Below zero the model does not fit. The working memory is an estimate: the runtime, the logits, and the widest
    activations of one full step.
    """
    working = 2**30 + batched_tokens * ACTIVATION_BYTES * (3 * model.widest / gpus + 4 * model.hidden)
    return memory_bytes - model.weight_bytes / gpus - working
