"""What starts under given flags: vLLM's defaults and refusals, where each engine runs, and how much cache it gets."""

from bisect import bisect_right
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from perwatt.hardware.cards import Profile
from perwatt.hardware.ceilings import kv_room_bytes
from perwatt.hardware.models import PRECISION_WORDS
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import Crashed
from perwatt.sim.options import Options
from perwatt.sim.scheduler import Rules
from perwatt.sim.sequence import BLOCK_TOKENS, blocks_for
from perwatt.sim.step import Setup

GIB = 2**30
START_S = 60.0  # imports, compiling and capturing graphs
LOAD_BYTES_PER_S = 2e9


class Machine(Struct, frozen=True, kw_only=True):
    card: Profile
    count: int = 1
    hosts: int = 1

    def host_of(self, index: int) -> int:
        return index * self.hosts // self.count


class Deployment(Struct, frozen=True, kw_only=True):
    machine: Machine
    setup: Setup
    rules: Rules
    context_tokens: int
    # For each replica, for each of its data-parallel ranks: the tensor-parallel group of cards that it runs on.
    places: tuple[tuple[int, ...], ...]
    api_servers: int
    stream_interval: int
    method: str | None  # of speculation
    memory_used_bytes: int  # on a card in use

    @property
    def start_s(self) -> float:
        """Replicas that share a card start in turn."""
        turns = max(Counter(group for ranks in self.places for group in ranks).values())
        return turns * (START_S + self.setup.model.weight_bytes / LOAD_BYTES_PER_S)


def deploy(machine: Machine, model: ModelShape, options: Options, replicas: int = 1) -> Deployment:
    """Raises Crashed where vLLM would not start."""
    width, ranks = options.tensor_parallel_size, options.data_parallel_size
    if width * ranks > machine.count:
        raise Crashed(f"A replica needs {width * ranks} cards, and there are {machine.count}.")
    if not model.splits_over(width):
        raise Crashed(
            f"{model.name} has {model.heads} attention heads and {model.kv_heads} KV heads, "
            f"which tensor parallelism of {width} does not divide."
        )
    groups = machine.count // width
    places = tuple(tuple((replica * ranks + rank) % groups for rank in range(ranks)) for replica in range(replicas))
    tenants = -(-replicas * ranks // groups)
    setup = _setup(machine, model, options, shares_card=tenants > 1)
    context = _context(model, options)
    batched, sequences = _limits(machine.card, options, context)
    memory = machine.card.memory_bytes * options.gpu_memory_utilization / tenants
    blocks, context = _cache(setup, options, memory, batched, context)
    if options.long_prefill_token_threshold > context:
        raise Crashed(
            f"long-prefill-token-threshold ({options.long_prefill_token_threshold}) is above max-model-len ({context})."
        )
    rules = Rules(
        batched_tokens=batched,
        sequences=sequences,
        blocks=blocks,
        long_prefill=options.long_prefill_token_threshold,
        priority=options.scheduling_policy == "priority",
        chunked=options.enable_chunked_prefill,
        caching=options.enable_prefix_caching,
        draft_tokens=setup.draft_tokens,
    )
    return Deployment(
        machine=machine,
        setup=setup,
        rules=rules,
        context_tokens=context,
        places=places,
        api_servers=options.api_server_count or ranks,
        stream_interval=options.stream_interval,
        method=options.speculative_config.method if options.speculative_config else None,
        memory_used_bytes=int(memory * tenants),
    )


def _setup(machine: Machine, model: ModelShape, options: Options, *, shares_card: bool) -> Setup:
    drafts, width = options.speculative_config, options.tensor_parallel_size
    method = drafts.method if drafts else None
    if method == "mtp" and not model.mtp_layers:
        raise Crashed(f"{model.name} has no MTP head, so it can't speculate with the method mtp.")
    if method == "ngram" and options.async_scheduling:
        raise Crashed("Async scheduling does not work together with ngram speculation.")
    if options.quantization and model.precision == "bf16":
        word = next(word for word in options.quantization.split("_") if word in PRECISION_WORDS)
        model = replace(model, precision=PRECISION_WORDS[word])
    return Setup(
        card=machine.card,
        model=model,
        tensor_parallel=width,
        across_hosts=machine.count // machine.hosts % width != 0,
        kv_value_bytes=1 if options.kv_cache_dtype.startswith("fp8") else 2,
        overlap=options.async_scheduling is not False and method != "ngram",
        draft_tokens=drafts.tokens if drafts else 0,
        draft_head=method in ("mtp", "eagle"),
        shares_card=shares_card,
    )


def _context(model: ModelShape, options: Options) -> int:
    asked = options.max_model_len or -1
    if asked > model.context:
        raise Crashed(f"max-model-len ({asked}) is above the {model.context} tokens that {model.name} allows.")
    return asked if asked > 0 else model.context


def _limits(card: Profile, options: Options, context: int) -> tuple[int, int]:
    """The tokens and the sequences of a step, as `engine/arg_utils.py` settles them."""
    large = card.memory_gib >= 70 and "A100" not in card.name and not card.unified_memory
    scale = 2 if options.performance_mode == "throughput" else 1
    batched = scale * (2048 if not large else 8192 if card.memory_gib < 160 else 16384)
    sequences = options.max_num_seqs or scale * (1024 if large else 256)
    if not options.enable_chunked_prefill:
        batched = max(batched, context)
    batched = options.max_num_batched_tokens or min(batched, sequences * context)
    sequences = options.max_num_seqs or min(sequences, batched)
    if batched < sequences:
        raise Crashed(f"max-num-batched-tokens ({batched}) must be at least max-num-seqs ({sequences}).")
    if batched < context and not options.enable_chunked_prefill:
        raise Crashed(
            f"Without chunked prefill, max-num-batched-tokens ({batched}) must reach max-model-len ({context})."
        )
    return batched, sequences


def _cache(setup: Setup, options: Options, memory: float, batched: int, context: int) -> tuple[int, int]:
    """The KV blocks, and the longest request."""
    model, width = setup.model, setup.tensor_parallel

    def size(tokens: int) -> float:
        return model.kv_bytes(tokens, width, setup.kv_value_bytes)

    block_bytes = BLOCK_TOKENS * max(size(1), 1)
    room = kv_room_bytes(memory, model, width, batched)
    asked = (options.num_gpu_blocks_override or 0) * block_bytes or options.kv_cache_memory_bytes
    if asked and asked <= room + memory * (1 / options.gpu_memory_utilization - 1):  # it overrides the share
        room = asked
    elif asked or room < block_bytes:
        raise Crashed(
            f"Out of memory: {model.name} needs {(memory - room + (asked or 0)) / GIB:.1f} GiB on each card, "
            f"{model.weight_bytes / width / GIB:.1f} of them for its weights, and may use {memory / GIB:.1f}."
        )
    fitting = bisect_right(range(1, context + 1), room, key=size)
    if fitting < context and options.max_model_len != -1:
        raise Crashed(
            f"One request of max-model-len ({context}) needs {size(context) / GIB:.2f} GiB of KV cache, and "
            f"{room / GIB:.2f} GiB are left. Lower --max-model-len to {fitting} or less."
        )
    # A block is counted at its size in every layer, though sliding layers let the longest request fit in less.
    return max(int(room // block_bytes), blocks_for(fitting + setup.draft_tokens)), fitting
