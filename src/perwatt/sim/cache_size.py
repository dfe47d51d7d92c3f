"""How much KV cache an engine gets, and what each request takes of it."""

import math
from bisect import bisect_right

from msgspec import Struct
from msgspec.structs import replace

from perwatt.hardware.ceilings import kv_room_bytes
from perwatt.records.errors import Crashed
from perwatt.sim.engine_args import EngineArgs
from perwatt.sim.sequence import BLOCK_TOKENS, blocks_for
from perwatt.sim.step import StepConfig

GIB = 2**30
CONVOLUTION_SHARE = 1.02  # A recurrent layer's page also holds its convolution's last few inputs.


class CacheSize(Struct, frozen=True, kw_only=True):
    """A block holds 16 tokens in the layers that keep every token. What other layers keep is counted in such blocks."""

    blocks: int
    window: int = 0  # tokens that the sliding layers keep
    window_ratio: float = 0.0  # what a token takes in the sliding layers, over what it takes in the others
    state_blocks: int = 0  # for each request, of the recurrent layers' state
    page_tokens: int = BLOCK_TOKENS  # The prefix cache hits in whole pages. A hybrid model's are as large as a state.

    def side_blocks(self, prompt_tokens: int, output_tokens: int) -> int:
        """What a request holds beside its blocks, on average while it runs."""
        held = min(self.window, prompt_tokens + output_tokens / 2)
        return self.state_blocks + math.ceil(held * self.window_ratio / BLOCK_TOKENS)


def size_cache(
    step: StepConfig, args: EngineArgs, memory: float, batched: int, sequences: int, context: int
) -> tuple[CacheSize, int]:
    """Also returns the longest request. `memory` is what the engine may use of a GPU. Raises Crashed as vLLM would."""
    model, width, value_bytes = step.model, step.tensor_parallel, step.kv_value_bytes
    sliding_bytes = model.window_layers * model.kv_layer_bytes(width, value_bytes)
    full_bytes = model.kv_bytes(1, width, value_bytes) - sliding_bytes
    slides = sliding_bytes > 0 and full_bytes > 0  # If all layers slide, their blocks are counted as if none did.
    block_bytes = BLOCK_TOKENS * (full_bytes if slides else max(1, full_bytes + sliding_bytes))
    # Each draft token needs a copy of the state, to go back to if it is refused.
    state_bytes = model.recurrent_layers * model.state_layer_bytes(width) * CONVOLUTION_SHARE * (1 + step.draft_tokens)

    def size(tokens: int) -> float:
        return model.kv_bytes(tokens, width, value_bytes) + state_bytes

    room = _room(step, args, memory, batched, block_bytes)
    fitting = bisect_right(range(1, context + 1), room, key=size)
    if fitting < context and not (fitting and (args.max_model_len == -1 or args.fits_itself)):
        raise Crashed(
            f"One request of max-model-len ({context}) needs {size(context) / GIB:.2f} GiB of KV cache, and "
            f"{room / GIB:.2f} GiB are left. Lower --max-model-len to {fitting} or less."
        )
    page_tokens = _page_tokens(step)
    if state_bytes and not args.enforce_eager and not args.fits_itself:
        _check_state_pages(step, room, page_tokens, sequences)
    cache = CacheSize(
        blocks=int(room // block_bytes),
        window=model.window + BLOCK_TOKENS if slides else 0,
        window_ratio=sliding_bytes / full_bytes if slides else 0.0,
        # On average half of a request's last page stands empty.
        state_blocks=round(state_bytes / block_bytes + (page_tokens - BLOCK_TOKENS) / BLOCK_TOKENS / 2),
        page_tokens=page_tokens,
    )
    longest = blocks_for(fitting + step.draft_tokens) + cache.side_blocks(fitting, 0)
    return replace(cache, blocks=max(cache.blocks, longest)), fitting


class TooManySequences(Crashed):
    """A hybrid model's cache has fewer pages than max-num-seqs."""

    def __init__(self, sequences: int, most: int) -> None:
        super().__init__(
            f"max-num-seqs ({sequences}) exceeds the {most} cache blocks for the state of a hybrid model. "
            f"Lower --max-num-seqs to {most} or less."
        )
        self.most = most


def _room(step: StepConfig, args: EngineArgs, memory: float, batched: int, block_bytes: float) -> float:
    model, width = step.model, step.tensor_parallel
    # Data-parallel ranks share out the experts, with or without expert parallelism.
    elsewhere = model.expert_bytes * (1 - 1 / step.expert_ranks) / width
    drafter = step.draft_model.weight_bytes if step.draft_model else 0.0
    if step.draft_head:
        drafter = (model.trunk_bytes + model.expert_bytes / step.expert_ranks) / model.layers
    room = kv_room_bytes(memory, model, width, batched) + elsewhere - drafter / width
    asked = (args.num_gpu_blocks_override or 0) * block_bytes or args.kv_cache_memory_bytes
    if asked and asked <= room + memory * (1 / args.gpu_memory_utilization - 1):  # it overrides the share
        return asked
    if asked or room < block_bytes:
        raise Crashed(
            f"Out of memory: {model.name} needs {(memory - room + (asked or 0)) / GIB:.1f} GiB on each GPU, "
            f"{(model.weight_bytes / width - elsewhere) / GIB:.1f} of them for its weights, "
            f"and may use {memory / GIB:.1f}."
        )
    return room


def _page_tokens(step: StepConfig) -> int:
    """vLLM widens attention's blocks until one takes as much memory as a recurrent layer's state."""
    model, width = step.model, step.tensor_parallel
    if not model.kv_layers:
        return BLOCK_TOKENS
    tokens = model.state_layer_bytes(width) * CONVOLUTION_SHARE / model.kv_layer_bytes(width, step.kv_value_bytes)
    return BLOCK_TOKENS * max(1, blocks_for(round(tokens)))


def _check_state_pages(step: StepConfig, room: float, page_tokens: int, sequences: int) -> None:
    """To capture its CUDA graphs, vLLM needs a block for each sequence. A block spans the rarer kind of layer."""
    model = step.model
    layers = max(1, min(model.kv_layers, model.recurrent_layers))
    most = int(room // (layers * page_tokens * model.kv_layer_bytes(step.tensor_parallel, step.kv_value_bytes)))
    if sequences > most:
        raise TooManySequences(sequences, most)
