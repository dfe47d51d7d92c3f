"""The time and power of one step, from the model's shape and the GPU's bandwidth, compute and clock.

The work of a step is first timed at the top clock. Compute and small kernels then stretch as the clock falls, and
memory traffic does so below a knee. A power limit picks the highest clock whose mean power stays under it.
"""

from functools import lru_cache
from math import ceil, hypot, sqrt
from statistics import NormalDist
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perwatt.hardware.ceilings import all_reduces, link_bytes, peak_flops
from perwatt.hardware.gpus import Profile
from perwatt.hardware.shape import ACTIVATION_BYTES, ModelShape

CLOCK_LEVELS = 24  # between which a power limit's clock is interpolated: about 8% apart
# The limit holds on a mean, so a GPU that has just rested may draw more. In the H100 sweeps a lone prompt's step runs
# at a higher clock than steps back to back do, by what a rest of this length allows.
LONGEST_REST_S = 0.02
# A step that holds a prompt runs its attention outside the CUDA graph. In the H200's step logs that takes the host a
# third of the time that launching every kernel does.
PIECEWISE_LAUNCH_SHARE = 1 / 3
KNEE_POWER = 1.3  # in the V100's sweep, reading slows somewhat faster than the clock falls


class StepConfig(Struct, frozen=True, kw_only=True):
    """All that the cost of a step depends on, besides what is in it."""

    gpu: Profile
    model: ModelShape
    tensor_parallel: int = 1
    expert_parallel: bool = False  # each GPU holds whole experts, not a slice of all
    expert_ranks: int = 1  # data-parallel ranks that share out the experts, and are taken to be equally busy
    across_hosts: bool = False
    kv_value_bytes: float = 2
    overlap: bool = True  # async scheduling: the CPU prepares a step while the last one runs
    graph_tokens: int = 512  # of the largest step that has a CUDA graph
    top_p: bool = False
    draft_tokens: int = 0
    draft_head: bool = False  # drafts come from a layer of the model, not from a look-up
    draft_model: ModelShape | None = None  # or from a small model of their own
    shares_gpu: bool = False
    power_limit_w: float | None = None
    clock_mhz: float | None = None


class Cost(NamedTuple):
    """Of one step, on each of its GPUs."""

    seconds: float
    watts: float
    clock_mhz: float
    busy: float  # the share of the time in which kernels run
    capped: bool
    host_s: float  # to prepare and launch it


class _Level(NamedTuple):
    clock_mhz: float
    stretch: float
    memory_stretch: float
    voltage: float  # squared, over the top one's
    idle_w: float
    active_w: float


class StepModel:
    def __init__(self, config: StepConfig) -> None:
        gpu, model, gpus, fit = config.gpu, config.model, config.tensor_parallel, config.gpu.fit
        self._config, self._fit, self._model = config, fit, model
        self._by_drafts = {config.draft_tokens: self}
        self._levels = _levels(gpu, min(config.clock_mhz or gpu.max_clock_mhz, gpu.max_clock_mhz))
        self.idle_w, self.idle_clock_mhz = self._levels[-1].idle_w, self._levels[-1].clock_mhz
        if self.idle_clock_mhz <= gpu.min_clock_mhz and gpu.lowest_clock_idle_w is not None:
            self.idle_w = min(self.idle_w, gpu.lowest_clock_idle_w)
        self._limit_w = config.power_limit_w or gpu.power_limit_w
        self._bandwidth, self._flops = gpu.bytes_per_s, gpu.tflops * 1e12

        # A draft head is one more layer and the output head, run once for each draft token. With no draft to
        # make, it still runs once, to keep its own cache whole.
        passes = max(1, config.draft_tokens) if config.draft_head else 0
        depth = 1 + passes / model.layers
        quantized = (model.trunk_precision or model.precision) != "bf16"
        active = model.active_parameters - model.head_parameters
        routed = model.expert_parameters * model.experts_touched(1) / active
        # Products are counted as the plain 16-bit ones that take as long and as much energy.
        narrow = self._flops / peak_flops(gpu, model) / (fit.quantized_compute if quantized else 1)
        narrow *= 1 - routed + routed / fit.expert_compute
        self._trunk_bytes = (model.trunk_bytes * depth + 2 * model.head_parameters * (1 + passes)) / gpus
        self._weight_bandwidth = gpu.bytes_per_s * fit.weight_bandwidth * (fit.quantized_bandwidth if quantized else 1)
        self._expert_bytes = model.expert_bytes * depth / (holders := gpus * config.expert_ranks)
        self._imbalance = 0.0
        if config.expert_parallel and model.experts:
            # All GPUs wait for the one with the most experts to read. Blom's formula estimates that maximum.
            self._imbalance = NormalDist().inv_cdf((holders - 0.375) / (holders + 0.25)) * sqrt(holders / model.experts)
        self._token_flops = 2 * active * depth * narrow / gpus
        self._logit_flops = 2 * model.head_parameters * (1 + config.draft_tokens + passes) / gpus
        self._kv_bytes = model.kv_layer_bytes(gpus, config.kv_value_bytes) * depth
        self._state_bytes = 2 * model.recurrent_layers * model.state_layer_bytes(gpus)  # read and written
        self._pair_flops = 4 * model.heads * model.head_dim / gpus
        self._full_layers = model.kv_layers - model.window_layers
        self._full_width = model.full_layer_share(gpus)
        activations = fit.activation_passes * model.layers * (model.hidden + model.widest / gpus)
        copies = fit.routing_passes * model.expert_layers * model.experts_per_token * model.hidden
        self._token_bytes = (activations + copies) * ACTIVATION_BYTES
        self._widening = 2 * model.expert_parameters / model.expert_bytes if model.experts else 1.0
        self._sample_s = fit.top_p_ps * 1e-12 * model.vocab if config.top_p else 0.0
        self._kernels_s = (model.layers * fit.layer_us + model.expert_layers * fit.expert_layer_us) * depth * 1e-6
        self._launch_s = model.layers * fit.launch_us * depth * 1e-6
        latency_us = gpu.network_latency_us if config.across_hosts else fit.all_reduce_us
        self._link_s = all_reduces(model) * latency_us * 1e-6 if gpus > 1 else 0.0
        link_gbs = gpu.network_gbs if config.across_hosts else gpu.link_gbs
        self._token_link_s = link_bytes(model, gpus) / (link_gbs * 1e9 * fit.link_bandwidth)
        if (
            config.expert_ranks > 1
        ):  # Tokens go to their experts' ranks and back, at about an all-reduce's cost each way.
            self._link_s += 2 * model.expert_layers * latency_us * 1e-6
            self._token_link_s += link_bytes(model, config.expert_ranks) / (link_gbs * 1e9 * fit.link_bandwidth)
        if draft := config.draft_model:
            runs = max(1, config.draft_tokens)
            self._trunk_bytes += runs * draft.step_bytes() / gpus
            self._logit_flops += runs * 2 * draft.active_parameters / gpus
            self._kernels_s += runs * draft.layers * fit.layer_us * 1e-6
            self._kv_bytes *= 1 + runs * draft.kv_bytes() / max(1, model.kv_bytes())

    def with_drafts(self, tokens: int) -> "StepModel":
        """The same engine, in a step with another draft length."""
        if tokens not in self._by_drafts:
            self._by_drafts[tokens] = StepModel(replace(self._config, draft_tokens=tokens))
        return self._by_drafts[tokens]

    def cost(
        self,
        decodes: float,
        context: float,
        prompts: float = 0,
        tokens: float = 0,
        pairs: float = 0,
        rest_s: float = 0,
        lead_s: float = 0,
    ) -> Cost:
        """`decodes` sequences with `context` tokens among them, beside chunks of `prompts` with `tokens` among them.

        `pairs` adds up, over the chunks' tokens, how many tokens each attends to. The GPU has rested for `rest_s`, or
        the host began on this step `lead_s` before the last one ended.
        """
        fit, model, config = self._fit, self._model, self._config
        sequences, width = decodes + prompts, 1 + config.draft_tokens
        all_tokens = decodes * width + tokens
        reads, attended = self._full_layers * self._full_width * context, self._full_layers * pairs
        if model.window_layers:
            reads += model.window_layers * min(context, decodes * model.window)
            attended += model.window_layers * min(pairs, tokens * model.window)
        kv_bytes = (reads + (attended * prompts / tokens if prompts else 0)) * self._kv_bytes
        kv_bytes += sequences * self._state_bytes
        if all_tokens > config.graph_tokens:
            launch_s, routed = self._launch_s, all_tokens
        else:
            launch_s, routed = self._launch_s * PIECEWISE_LAUNCH_SHARE if prompts else 0.0, _padded(all_tokens)
        expert_bytes = busiest_bytes = 0.0
        if model.experts:
            touched = model.experts_touched((routed * config.expert_ranks) ** fit.expert_spread)
            expert_bytes = self._expert_bytes * touched
            busiest_bytes = self._expert_bytes * min(1.0, touched + self._imbalance * sqrt(touched * (1 - touched)))
        activation_bytes = all_tokens * self._token_bytes
        matmul_flops = all_tokens * self._token_flops + sequences * self._logit_flops
        attention_flops = (attended + reads * width) * self._pair_flops

        weights_s = (self._trunk_bytes + busiest_bytes / fit.expert_bandwidth) / self._weight_bandwidth
        matmul_s = matmul_flops / fit.matmul_compute / self._flops
        kv_s = kv_bytes / fit.kv_bandwidth / self._bandwidth
        attention_s = attention_flops / fit.attention_compute / self._flops
        kernels_s = self._kernels_s + activation_bytes / self._bandwidth + sequences * self._sample_s
        link_s, serial = self._link_s + all_tokens * self._token_link_s, fit.serial_share
        host_s = (fit.host_step_us + fit.host_sequence_us * sequences) * 1e-6
        moved = self._trunk_bytes + expert_bytes + kv_bytes + activation_bytes
        memory_j = moved * fit.memory_pj * 1e-12
        # Inside the chip an expert's weights are widened to 16 bits, and a GPU that waits for the busiest spins.
        handled = moved + expert_bytes * (self._widening - 1) + busiest_bytes - expert_bytes
        flops = matmul_flops + attention_flops
        core_j = (handled * fit.core_byte_pj + kv_bytes * fit.kv_byte_pj + flops * fit.flop_pj) * 1e-12
        shared, rest_s = config.shares_gpu, min(rest_s, LONGEST_REST_S)
        # The GPU can't finish before its last kernel is launched. Without overlap it waits out the preparing too.
        least_s, before_s = (host_s + launch_s - lead_s, 0.0) if config.overlap else (launch_s, host_s)
        host_s += launch_s

        def at(level: _Level) -> tuple[float, float, float, float]:
            """The step's time, its kernels' time, the energy above idle, and the power that the limit sees."""
            _, stretch, memory, voltage, idle_w, active_w = level
            # Reading and multiplying overlap, but not fully: the hypotenuse rounds the roofline's corner.
            read_s, multiply_s = weights_s * memory, matmul_s * stretch
            gpu_s = (1 - serial) * hypot(read_s, multiply_s) + serial * (read_s + multiply_s)
            gpu_s += hypot(kv_s * memory, attention_s * stretch) + kernels_s * stretch + link_s
            step_s = before_s + (gpu_s if gpu_s > least_s else least_s)
            joules = memory_j + core_j * voltage + active_w * gpu_s
            # On a shared GPU the neighbour fills the gaps.
            return step_s, gpu_s, joules, idle_w + joules / (gpu_s if shared else step_s + rest_s)

        levels, limit_w = self._levels, self._limit_w
        low, high = 0, len(levels) - 1
        above = at(levels[high])
        if above[3] <= limit_w:
            step_s, gpu_s, joules, _ = above
            return Cost(step_s, self.idle_w + joules / step_s, self.idle_clock_mhz, gpu_s / step_s, False, host_s)
        below = None
        while high - low > 1:
            middle = (low + high) // 2
            trial = at(levels[middle])
            if trial[3] <= limit_w:
                low, below = middle, trial
            else:
                high, above = middle, trial
        below = below or at(levels[0])
        # Between two clocks the GPU alternates. At the lowest it can do no more, and overdraws.
        share = (limit_w - below[3]) / (above[3] - below[3]) if below[3] < limit_w else 0.0
        rest = 1 - share
        step_s, gpu_s = below[0] * rest + above[0] * share, below[1] * rest + above[1] * share
        watts = (levels[low].idle_w + below[2] / below[0]) * rest + (levels[high].idle_w + above[2] / above[0]) * share
        clock_mhz = levels[low].clock_mhz * rest + levels[high].clock_mhz * share
        return Cost(step_s, watts, clock_mhz, gpu_s / step_s, True, host_s)


def _padded(tokens: float) -> int:
    """A step is filled up to the next graph's size: 1, 2, 4, or a multiple of 8. The filling reaches experts too."""
    return ceil(tokens) if tokens <= 2 else 4 if tokens <= 4 else 8 * ceil(tokens / 8)


@lru_cache(maxsize=64)
def _levels(gpu: Profile, highest_mhz: float) -> list[_Level]:
    ratio = gpu.max_clock_mhz / gpu.min_clock_mhz
    clocks = [gpu.min_clock_mhz * ratio ** (i / CLOCK_LEVELS) for i in range(CLOCK_LEVELS)]
    return [_level(gpu, clock) for clock in [*(clock for clock in clocks if clock < highest_mhz), highest_mhz]]


def _level(gpu: Profile, clock_mhz: float) -> _Level:
    fit, share = gpu.fit, clock_mhz / gpu.max_clock_mhz
    lift = max(0.0, (share - fit.voltage_knee) / (1 - fit.voltage_knee)) ** fit.voltage_curve
    voltage = fit.voltage_floor + (1 - fit.voltage_floor) * lift
    return _Level(
        clock_mhz=clock_mhz,
        stretch=1 / share,
        memory_stretch=max(1 + fit.memory_clock_share * (1 / share - 1), (fit.memory_knee / share) ** KNEE_POWER),
        voltage=voltage,
        idle_w=gpu.idle_w * (fit.idle_floor + (1 - fit.idle_floor) * share * voltage),
        active_w=gpu.power_limit_w * fit.active_share * share * voltage,
    )
