"""What starts under given flags: vLLM's defaults and refusals, where each engine runs, and how much cache it gets."""

import re

from msgspec import Struct
from msgspec.structs import replace

from perwatt.hardware.gpus import Profile
from perwatt.hardware.models import find_model, precision_in
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import Crashed
from perwatt.sim.cache_size import size_cache
from perwatt.sim.engine_args import KV_VALUE_BYTES, EngineArgs
from perwatt.sim.scheduler import SchedulerConfig
from perwatt.sim.step import StepConfig

VERSION = "0.31.0"  # of the vLLM whose scheduler and defaults are followed, unless an image's tag names an older one
START_S = 60.0  # imports, compiling and capturing graphs
LOAD_BYTES_PER_S = 2e9  # weights from a local NVMe disk


class Machine(Struct, frozen=True, kw_only=True):
    gpu: Profile
    count: int = 1
    hosts: int = 1

    def host_of(self, index: int) -> int:
        return index * self.hosts // self.count


class ClusterConfig(Struct, frozen=True, kw_only=True):
    machine: Machine
    step: StepConfig
    scheduler: SchedulerConfig
    context_tokens: int
    # For each replica, for each of its data-parallel ranks: the tensor-parallel group of GPUs that it runs on.
    places: tuple[tuple[int, ...], ...]
    api_servers: int
    stream_interval: int
    method: str | None  # of speculation
    memory_used_bytes: int  # on a GPU in use
    start_s: float
    can_pace: bool = True
    high_priority_first: bool = False  # Otherwise the lowest number is served first.
    pace_s: float | None = None  # the server's own, for requests that ask for none; 0 is full speed
    idle_switch: bool = False  # CUDA_DISABLE_PERF_BOOST is set.
    paces_unstreamed: bool = False  # The server's pace is also for unstreamed requests, and those that offer tools.


def start_up(
    machine: Machine, model: ModelShape, args: EngineArgs, replicas: int = 1, version: str = VERSION
) -> ClusterConfig:
    """Raises Crashed where vLLM would not start."""
    width, ranks = args.tensor_parallel_size, args.data_parallel_size
    if width * ranks > machine.count:
        raise Crashed(
            f"A replica needs {width * ranks} GPUs, and there are {machine.count}. Give --simulate GPU:COUNT."
        )
    if not model.splits_over(width):
        raise Crashed(
            f"{model.name} has {model.heads} attention heads and {model.kv_heads} KV heads, "
            f"which tensor parallelism of {width} does not divide."
        )
    groups = machine.count // width
    places = tuple(tuple((replica * ranks + rank) % groups for rank in range(ranks)) for replica in range(replicas))
    engines_per_gpu = -(-replicas * ranks // groups)
    step = _step_config(machine, model, args, shares_gpu=engines_per_gpu > 1)
    context = _context(model, args)
    batched, sequences = _limits(machine.gpu, args, context)
    step = replace(step, graph_tokens=min(batched, graph_tokens(machine.gpu, args, sequences)))
    memory = machine.gpu.memory_bytes * args.gpu_memory_utilization / engines_per_gpu
    cache, context = size_cache(step, args, memory, batched, sequences, context)
    if args.long_prefill_token_threshold > context:
        raise Crashed(
            f"long-prefill-token-threshold ({args.long_prefill_token_threshold}) is above max-model-len ({context})."
        )
    return ClusterConfig(
        machine=machine,
        step=step,
        scheduler=SchedulerConfig(
            batched_tokens=batched,
            sequences=sequences,
            cache=cache,
            long_prefill=args.long_prefill_token_threshold,
            lone_exempt=[*map(int, re.findall(r"\d+", version)[:2])] >= [0, 31],
            priority=args.scheduling_policy == "priority",
            chunked=args.enable_chunked_prefill,
            caching=args.enable_prefix_caching,
            draft_tokens=step.draft_tokens,
            # Ranks must agree on the draft length, so vLLM keeps it fixed for them.
            drafts_by_batch=args.speculative_config.by_batch if args.speculative_config and ranks == 1 else (),
        ),
        context_tokens=context,
        places=places,
        api_servers=args.api_server_count or ranks,
        stream_interval=args.stream_interval,
        method=args.speculative_config.method if args.speculative_config else None,
        memory_used_bytes=int(memory * engines_per_gpu),
        high_priority_first=args.high_priority_first,
        # Replicas that share a GPU start one after another.
        start_s=engines_per_gpu * (START_S + step.model.weight_bytes / LOAD_BYTES_PER_S),
    )


def _step_config(machine: Machine, model: ModelShape, args: EngineArgs, *, shares_gpu: bool) -> StepConfig:
    drafts, width = args.speculative_config, args.tensor_parallel_size
    method = drafts.method if drafts else None
    if method == "mtp" and not model.mtp_layers:
        raise Crashed(f"{model.name} has no MTP head, so it can't speculate with the method mtp.")
    on_cpu = bool(drafts and drafts.on_cpu)
    if on_cpu and args.async_scheduling:
        raise Crashed("Async scheduling does not work together with ngram speculation.")
    if args.quantization and model.precision == "bf16":
        model = replace(model, precision=precision_in(args.quantization) or model.precision)
    return StepConfig(
        gpu=machine.gpu,
        model=model,
        tensor_parallel=width,
        expert_parallel=args.enable_expert_parallel,
        expert_ranks=args.data_parallel_size if model.experts and args.ranks_share_experts else 1,
        across_hosts=machine.count // machine.hosts % width != 0,
        kv_value_bytes=KV_VALUE_BYTES[args.kv_cache_dtype],
        overlap=args.async_scheduling is not False and not on_cpu,
        draft_tokens=drafts.tokens if drafts else 0,
        draft_head=method in ("mtp", "eagle"),
        draft_model=find_model(drafts.model) if drafts and drafts.model else None,
        shares_gpu=shares_gpu,
    )


def _context(model: ModelShape, args: EngineArgs) -> int:
    asked = args.max_model_len or -1
    if asked > model.context:
        raise Crashed(f"max-model-len ({asked}) is above the {model.context} tokens that {model.name} allows.")
    return asked if asked > 0 else model.context


def _limits(gpu: Profile, args: EngineArgs, context: int) -> tuple[int, int]:
    """The tokens and the sequences of a step, as `engine/arg_utils.py` settles them."""
    large = gpu.memory_gib >= 70 and "A100" not in gpu.name and not gpu.unified_memory
    scale = 2 if args.performance_mode == "throughput" else 1
    batched = scale * (2048 if not large else 8192 if gpu.memory_gib < 160 else 16384)
    sequences = args.max_num_seqs or scale * (1024 if large else 256)
    if not args.enable_chunked_prefill:
        batched = max(batched, context)
    batched = args.max_num_batched_tokens or min(batched, sequences * context)
    sequences = args.max_num_seqs or min(sequences, batched)
    if batched < sequences:
        raise Crashed(f"max-num-batched-tokens ({batched}) must be at least max-num-seqs ({sequences}).")
    if batched < context and not args.enable_chunked_prefill:
        raise Crashed(
            f"Without chunked prefill, max-num-batched-tokens ({batched}) must reach max-model-len ({context})."
        )
    return batched, sequences


def graph_tokens(gpu: Profile, args: EngineArgs, sequences: int) -> int:
    """The largest step that gets a CUDA graph, as `config/vllm.py` settles it."""
    if args.enforce_eager:
        return 0
    width = 1 + (args.speculative_config.tokens if args.speculative_config else 0)
    return args.max_cudagraph_capture_size or min(2 * sequences * width, gpu.graph_tokens)
