"""Least squares on relative errors, regularized towards the starting values."""

from functools import partial

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from calibration.measurements import Point
from calibration.steady import Unknowns, predict
from perwatt.hardware.gpus import Coefficients, Profile, find_profile

EXPERTS = ["expert_bandwidth", "expert_compute", "expert_spread", "expert_layer_us", "routing_passes"]
QUANTIZED = ["quantized_bandwidth", "quantized_compute"]
API_SERVER = ["api_request_us", "api_output_token_us", "api_chunk_us"]  # no table constrains these
PLAIN = [name for name in Coefficients.__struct_fields__ if name not in [*EXPERTS, *QUANTIZED, *API_SERVER]]
TIME = ["weight_bandwidth", "kv_bandwidth", "matmul_compute", "layer_us"]
POWER = ["memory_pj", "core_byte_pj", "kv_byte_pj", "flop_pj", "active_share"]
_CLOCK = ["memory_knee", "memory_clock_share", "idle_floor", "voltage_floor", "voltage_knee", "voltage_curve"]
# The coefficients that each GPU's data constrain. The other GPUs take the rest from the H100 SXM.
FREE = {
    "h100-sxm": PLAIN,
    "h100-pcie": [*TIME, "serial_share", *POWER, *_CLOCK],
    "a100": ["memory_knee", "voltage_knee", "idle_floor", "matmul_compute", "memory_pj", "core_byte_pj", "flop_pj"],
    "rtx-4090": [*TIME, "memory_pj", *_CLOCK],
    "b200": [*TIME, "serial_share", "all_reduce_us", "top_p_ps", "host_step_us", "host_sequence_us", *POWER],
    "gb10": [*TIME, "attention_compute", *QUANTIZED, *EXPERTS, *POWER],
}
# Where the H100 SXM's fit is no fair first guess. A byte from GDDR takes two to three times the energy of one from HBM.
OWN_START = {"rtx-4090": {"memory_pj": 110, "memory_knee": 0.7}, "a100": {"memory_knee": 0.7}}
# No kernel reaches a datasheet's figure.
HIGHEST = {
    "weight_bandwidth": 0.95,
    "kv_bandwidth": 0.95,
    "matmul_compute": 0.92,
    "voltage_knee": 0.95,
    "voltage_curve": 10,
}
SHARES = ("bandwidth", "compute", "spread", "share", "floor")
WEIGHTS = {"step_s": 1, "decode_s": 0.5, "prompt_s": 1, "ttft_s": 0.3, "watts": 0.5, "joules": 1, "clock_mhz": 0.3}
CAP_SWEEP_WEIGHT = 2
PRIOR_WEIGHT = 0.05  # a coefficient that is off by a factor of e costs as much as a row that is off by this much
OUTLIER = 0.05  # larger errors count linearly

# What a source does not publish, with a first guess. Each but `spread`, the outputs' standard deviation over their
# mean, is fitted to training rows only.
UNKNOWNS = {
    ("ml.energy lm-arena-chat", "prompt"): 500,
    ("ml.energy lm-arena-chat", "spread"): 0.8,
    ("ml.energy gpqa", "prompt"): 250,
    ("ml.energy gpqa", "spread"): 0.5,
    ("ml.energy sourcegraph-fim", "prompt"): 1000,
    ("ml.energy sourcegraph-fim", "spread"): 0.7,
    ("ml.energy 2024", "prompt"): 300,
    ("ml.energy 2024", "spread"): 0.7,
    ("ml.energy 2024", "host_step_us"): 10_000,
    ("ml.energy 2024", "host_sequence_us"): 200,
    ("rate sweep", "spread"): 1.0,
    ("rate sweep", "host_step_us"): 1000,
    ("rate sweep", "host_sequence_us"): 20,
    ("llama.cpp cap sweep", "speed"): 1.0,
    ("llama.cpp cap sweep", "core_byte_pj"): 150,  # it unpacks 3-bit weights
    ("v100 clock sweep", "speed"): 1.0,
    ("v100 clock sweep", "draw"): 1.0,
    ("dgx spark", "spread"): 0.5,
}


def fit_gpu(name: str, points: list[Point], start: Coefficients) -> tuple[Profile, Unknowns]:
    """Only `points` and `start` shape the result: the coefficients in the GPU's file play no part."""
    gpu = replace(find_profile(name), fit=replace(start, **OWN_START.get(name, {})))
    points = [point for point in points if point.gpu == name and point.for_fit]
    stages = [(FREE[name], points)]
    if name in (
        "h100-sxm",
        "b200",
    ):  # quantized and MoE rows scatter widely, so they set their own coefficients and no others
        dense = [point for point in points if not point.model.experts]
        stages = [
            (FREE[name], [point for point in dense if point.model.precision == "bf16"]),
            (QUANTIZED, [point for point in dense if point.model.precision != "bf16"]),
            (EXPERTS, [point for point in points if point.model.experts]),
        ]
    unknowns, settled = UNKNOWNS, set()
    for names, some in stages:
        if some:
            sources = {point.source for point in some}
            keys = [key for key in unknowns if key[0] in sources - settled and key[1] != "spread"]
            gpu, unknowns = solve(gpu, unknowns, names, keys, partial(_errors, some))
            settled |= sources
    return gpu, unknowns


def _errors(points: list[Point], gpu: Profile, unknowns: Unknowns) -> list[tuple[float, float]]:
    errors = []
    for point in points:
        weight = CAP_SWEEP_WEIGHT if point.source == "cap sweep" else 1
        predicted = predict(point, gpu, unknowns)
        ratios = {name: value / getattr(point, name) for name, value in predicted.items() if getattr(point, name)}
        if "watts" in ratios:
            ratios["joules"] = ratios["watts"] * (ratios.get("step_s") or ratios["prompt_s"])
        errors += [(ratio, weight * WEIGHTS[name]) for name, ratio in ratios.items()]
    return errors


def solve(gpu: Profile, unknowns: Unknowns, names, keys, errors, near=None) -> tuple[Profile, Unknowns]:
    """Fit the coefficients `names` and the unknowns `keys`. `errors` gives weighted ratios, predicted to measured."""
    start = np.log([*(getattr(gpu.fit, name) for name in names), *(unknowns[key] for key in keys)])
    highest = np.log([*map(_highest, names), *[np.inf] * len(keys)])

    def unpack(logs):
        values = [float(value) for value in np.exp(logs)]
        fit = replace(gpu.fit, **dict(zip(names, values, strict=False)))
        return replace(gpu, fit=fit), {**unknowns, **dict(zip(keys, values[len(names) :], strict=True))}

    def residuals(logs):
        ratios, weights = np.array(errors(*unpack(logs))).T
        return np.concatenate([np.log(ratios) * weights, PRIOR_WEIGHT * (logs - start)])

    first = np.minimum(np.log([getattr(near, name) for name in names]) if near else start, highest - 1e-3)
    found = least_squares(residuals, first, bounds=(-np.inf, highest), loss="soft_l1", f_scale=OUTLIER, ftol=1e-4)
    return unpack(found.x)


def _highest(name: str) -> float:
    return HIGHEST.get(name, 1 if name.endswith(SHARES) else np.inf)
