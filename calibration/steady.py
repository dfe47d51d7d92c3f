"""The step model's steady-state prediction for a row: smooth and quick, as the fit needs."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from calibration.measurements import Point
from perwatt.hardware.gpus import Profile
from perwatt.sim.engine_args import EngineArgs
from perwatt.sim.frontend import intake_s
from perwatt.sim.startup import graph_tokens
from perwatt.sim.step import StepConfig, StepModel

Unknowns = Mapping[tuple[str, str], float]  # by source and name
USUAL_SEQUENCES = 256
# Sources that ran on a relative of the GPU.
DATASHEETS = {
    "ml.energy 2024": {"memory_gib": 40, "bandwidth_gbs": 1555},
    "v100 clock sweep": {
        "bandwidth_gbs": 900,
        "tflops": 106,
        "power_limit_w": 300,
        "idle_w": 55,
        "max_clock_mhz": 1300,
    },
}


def gpu_for(point: Point, gpu: Profile, unknowns: Unknowns) -> Profile:
    """The GPU as this row's source had it: what belongs to another engine is no part of a profile."""
    own = {
        name: value for (source, name), value in unknowns.items() if source == point.source and hasattr(gpu.fit, name)
    }
    gpu = replace(gpu, fit=replace(gpu.fit, **own)) if own else gpu
    return replace(gpu, **DATASHEETS.get(point.source, {}))


def lengths(point: Point, unknowns: Unknowns) -> tuple[float, float]:
    """The mean prompt, and the standard deviation of the outputs over their mean."""
    return point.prompt or unknowns[point.source, "prompt"], unknowns.get((point.source, "spread"), 0.0)


def predict(point: Point, gpu: Profile, unknowns: Unknowns) -> dict[str, float]:
    setup = StepConfig(
        gpu=gpu_for(point, gpu, unknowns),
        model=point.model,
        tensor_parallel=point.gpus,
        expert_parallel=point.expert_parallel,
        kv_value_bytes=1 if point.fp8_kv else 2,
        overlap=point.overlap,
        graph_tokens=graph_tokens(gpu, EngineArgs(), point.max_num_seqs or USUAL_SEQUENCES),
        top_p=point.top_p,
        clock_mhz=point.locked_mhz,
        power_limit_w=point.power_limit_w,
    )
    model, (prompt, spread) = StepModel(setup), lengths(point, unknowns)
    api_s = intake_s(gpu.fit, prompt) + gpu.fit.api_latency_us * 1e-6
    if point.output == 1:
        return _prompts_only(point, model, prompt, api_s)
    # Long outputs stay longer, so they weigh more among the running.
    batch, context = point.batch, prompt + point.output * (1 + spread**2) / 2
    others = batch - 1 if point.rate else batch
    arrivals = max(others / point.output, 1e-9)  # a step
    mixed = -math.expm1(-arrivals)
    prompts = arrivals / mixed
    decode = model.cost(batch, batch * context)
    both = model.cost(batch, batch * context, prompts, prompts * prompt, prompts * prompt**2 / 2)
    step_s = (1 - mixed) * decode.seconds + mixed * both.seconds
    watts = ((1 - mixed) * decode.seconds * decode.watts + mixed * both.seconds * both.watts) / step_s
    idle = math.exp(-others) if point.rate else 0.0
    speed = unknowns.get((point.source, "speed"), 1.0)
    return {
        "step_s": step_s / speed,
        "decode_s": decode.seconds,
        "ttft_s": api_s + (0 if point.streams == 1 else step_s / 2) + both.seconds,
        "watts": (watts * (1 - idle) + model.idle_w * idle) * unknowns.get((point.source, "draw"), 1.0),
        "clock_mhz": decode.clock_mhz,
    }


def _prompts_only(point: Point, model: StepModel, prompt: float, reading_s: float) -> dict[str, float]:
    """A lone stream leaves the GPU idle while the API server reads its next prompt; many fill each step with two."""
    count, rest_s = (2, 0.0) if point.batch > 1 else (1, reading_s if point.streams else 0.0)
    cost = model.cost(0, 0, count, count * prompt, count * prompt**2 / 2, rest_s)
    cycle_s = cost.seconds + rest_s
    watts = (cost.watts * cost.seconds + model.idle_w * rest_s) / cycle_s
    return {"prompt_s": cycle_s / count, "watts": watts, "clock_mhz": cost.clock_mhz}
