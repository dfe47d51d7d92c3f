"""GPU profiles: a datasheet, and the coefficients of the step model. A user's file has the same keys as ours."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perwatt.host.files import expanded
from perwatt.inputs.yaml_values import convert, plain_key, read_yaml
from perwatt.records.errors import InputError, did_you_mean

FOLDER = Path(__file__).parent / "profiles"
MAX_GPUS = 512
BATCH_SIZE_ERROR = 2.24  # of the effect of a batch size, on H100 and B200 runs that were left out of the fit

Positive = Annotated[float, Meta(ge=0.001, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Factor = Annotated[float, Meta(ge=1, le=100)]
Fraction = Annotated[float, Meta(ge=0.001, le=1)]


class Coefficients(Struct, frozen=True, kw_only=True):
    """What a datasheet does not say. The defaults are round guesses, and the start of every fit."""

    # Time, at the top clock. The first five are shares of the datasheet's figure.
    weight_bandwidth: Fraction = 0.85
    kv_bandwidth: Fraction = 0.7
    link_bandwidth: Fraction = 0.7
    matmul_compute: Fraction = 0.8
    attention_compute: Fraction = 0.5
    quantized_bandwidth: Fraction = 0.8  # these four are shares of what plain 16-bit weights reach
    quantized_compute: Fraction = 0.8
    expert_bandwidth: Fraction = 0.8
    expert_compute: Fraction = 0.5
    serial_share: Fraction = 0.3  # 0: reading weights and multiplying overlap well; 1: their times add up
    expert_spread: Fraction = 0.8  # routing is correlated: n real tokens reach as many experts as n**this random ones
    activation_passes: NonNegative = 4  # of each token's hidden and feed-forward values through memory, in a layer
    routing_passes: NonNegative = 8  # passes of a token's hidden values through memory to route it to one expert
    layer_us: NonNegative = 30  # the small kernels of a layer
    expert_layer_us: NonNegative = 30  # routing, on top of that
    all_reduce_us: NonNegative = 10
    top_p_ps: NonNegative = 200  # for each logit, where a request asks for top-p or top-k
    host_step_us: NonNegative = 1000  # the engine's CPU, for each step
    host_sequence_us: NonNegative = 20  # the engine's CPU time for each sequence in a step
    launch_us: NonNegative = 400  # CPU time to launch one layer's kernels, in a step too large for a CUDA graph
    memory_knee: NonNegative = 0.7  # the share of the top clock under which the chip can't keep its memory busy
    memory_clock_share: NonNegative = 0.05  # of the time in memory that stretches as the SM clock falls
    api_latency_us: NonNegative = 3000  # a request's and its first token's way between the processes
    # The API server's CPU. The costs of an output token and a chunk are guesses.
    api_request_us: NonNegative = 1500
    api_prompt_token_us: NonNegative = 2
    api_output_token_us: NonNegative = 10
    api_chunk_us: NonNegative = 15
    # Power, at the top clock.
    memory_pj: NonNegative = 60  # for each byte, in the memory itself
    core_byte_pj: NonNegative = 40  # for each byte moved inside the chip; it scales with voltage
    kv_byte_pj: NonNegative = 40  # on top of that for the KV cache, which attention multiplies in padded tiles
    flop_pj: NonNegative = 1
    active_share: Fraction = 0.1  # of the power limit, drawn while any kernel runs
    idle_floor: Fraction = 0.6  # the share of idle power that no clock lowers
    voltage_floor: Fraction = 0.5  # the lowest voltage over the highest, squared
    voltage_knee: Annotated[float, Meta(ge=0, le=0.95)] = 0.5  # the share of the top clock where the voltage lifts
    voltage_curve: Annotated[float, Meta(ge=0.1, le=10)] = 1  # the power by which it rises from there


class GainError(Struct, frozen=True, kw_only=True):
    """By what factor a simulated effect may be too large or too small. `python -m calibration` measures them.

    Where a GPU has no measurement of its own, the widest that was measured stands in.
    """

    gpu: Factor = BATCH_SIZE_ERROR  # of a limit or a clock
    pace: Factor = BATCH_SIZE_ERROR
    other: Factor = BATCH_SIZE_ERROR


class Profile(Struct, frozen=True, kw_only=True):
    name: str  # as the driver reports it
    grade: Literal["fitted", "datasheet"] = "datasheet"
    basis: str = ""  # what it was fitted to
    gain_error: GainError = GainError()
    pattern: str | None = None  # found in the driver's name for this GPU
    memory_gib: Positive
    bandwidth_gbs: Positive  # of memory, in GB/s
    tflops: Positive  # dense, 16-bit, at `max_clock_mhz`
    fp8: bool = False  # it multiplies 8-bit floats, at twice the rate
    unified_memory: bool = False
    power_limit_w: Positive
    min_power_limit_w: Positive | None = None  # None where the limit can't be set
    idle_w: NonNegative  # with a model loaded
    # Where these two are None, they follow from `fit`. They are never taken from the profile that this one is like.
    lowest_clock_idle_w: NonNegative | None = None  # with the clock locked at its lowest
    parked_w: NonNegative | None = None  # at rest under CUDA_DISABLE_PERF_BOOST, which lowers the memory's clock too
    wake_ms: NonNegative = 140  # what the first request after such a rest waits longer
    min_clock_mhz: Positive = 210
    max_clock_mhz: Positive  # the highest that it holds under load
    link_gbs: Positive = 25  # to a GPU in the same host, each way, in GB/s
    graph_tokens: Annotated[int, Meta(ge=0)] = 512  # vLLM's largest CUDA graph on this GPU, by default
    network_gbs: Positive = 23.7  # to another host: measured on ConnectX-7
    network_latency_us: NonNegative = 60  # of one small all-reduce between hosts
    fit: Coefficients = Coefficients()

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def bytes_per_s(self) -> float:
        return self.bandwidth_gbs * 1e9


def profile_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def find_profile(name: str) -> Profile:
    """A built-in profile, or the one in a file."""
    key = plain_key(name).replace("_", "-")
    key = {"h100": "h100-sxm", "rtx4090": "rtx-4090", "4090": "rtx-4090", "dgx-spark": "gb10"}.get(key, key)
    if key in profile_names():
        return _built_in(key)
    if not re.search(r"[/.]", name):
        near = did_you_mean(name, profile_names())
        raise InputError(f'There is no GPU profile "{name}". {near} The path of a profile file works too.')
    return _read(expanded(name))


def find_gpus(text: str) -> tuple[Profile, int]:
    """`GPU[:COUNT]` as a profile and a count."""
    name, colon, count = text.strip().rpartition(":")
    if not colon:
        return find_profile(count), 1
    if not re.fullmatch(r"[0-9]{1,4}", count.strip()) or not 1 <= int(count) <= MAX_GPUS:
        raise InputError(f'"{text}": the count after the colon must be from 1 to {MAX_GPUS}, as in a10:2.')
    return find_profile(name), int(count)


def profile_of(gpu_name: str) -> Profile | None:
    """The built-in profile for a name that the driver reports, such as `NVIDIA H100 80GB HBM3`."""
    profiles = map(_built_in, profile_names())
    return next((each for each in profiles if each.pattern and re.search(each.pattern, gpu_name, re.I)), None)


@cache
def _built_in(name: str) -> Profile:
    return _read(FOLDER / f"{name}.yaml")


def _read(path: Path) -> Profile:
    profile = convert(_with_inherited(read_yaml(path), path), Profile, str(path))
    if not profile.idle_w < (profile.min_power_limit_w or profile.power_limit_w) <= profile.power_limit_w:
        raise InputError(f"{path}: idle_w must be below min_power_limit_w, and that at most power_limit_w.")
    if profile.min_clock_mhz >= profile.max_clock_mhz:
        raise InputError(f"{path}: min_clock_mhz must be below max_clock_mhz.")
    return profile


def _with_inherited(data: Any, path: Path) -> Any:
    """`like: NAME` takes each key that the file lacks from a built-in profile, but never its grade or error."""
    if not isinstance(data, dict):
        return data
    own = {plain_key(key): value for key, value in data.items()}
    if "like" not in own:
        return data
    like = str(own.pop("like")).lower()
    if like not in profile_names():
        raise InputError(f'{path}: like: "{like}" is not a built-in profile. {did_you_mean(like, profile_names())}')
    base = _with_inherited(read_yaml(FOLDER / f"{like}.yaml"), path)
    if isinstance(own.get("fit"), dict):
        own["fit"] = base.get("fit", {}) | {plain_key(key): value for key, value in own["fit"].items()}
    for key in ("gain_error", "lowest_clock_idle_w", "parked_w"):
        base.pop(key, None)
    return base | {"grade": "datasheet", "basis": f"coefficients borrowed from {like}", "pattern": None} | own
