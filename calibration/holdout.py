"""Each figure here comes from the whole simulator, under a fit that has not seen the row."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from calibration.fit import fit_gpu
from calibration.measurements import Point, rows
from calibration.steady import Unknowns, gpu_for, lengths, predict
from perwatt.analysis.summary import summarize
from perwatt.hardware.gpus import Coefficients, Profile
from perwatt.hardware.models import find_model
from perwatt.records.load import Distribution, Load, RequestClass
from perwatt.sim.engine_args import EngineArgs
from perwatt.sim.run import simulate
from perwatt.sim.startup import Machine, start_up

SMALLEST_CHANGE = 0.05  # a smaller one is lost in a measurement's own noise


class Result(NamedTuple):
    point: Point
    predicted: dict[str, float]

    def pair(self, figure: str) -> tuple[float, float]:
        """Measured and predicted."""
        point = self.point
        measured = point.watts * point.gpus / point.tokens_per_s if figure == "joules" else getattr(point, figure)
        return measured, self.predicted[figure]

    def error(self, figure: str) -> float:
        measured, predicted = self.pair(figure)
        return predicted / measured - 1


def leave_out(
    tested: list[Point], points: list[Point], fold: Callable[[Point], object], start: Coefficients
) -> Iterator[Result]:
    """Test each fold's rows under a fit to the rows of all other folds, whatever their source."""
    for key in dict.fromkeys(map(fold, tested)):
        held = [point for point in tested if fold(point) == key]
        # Only a test of MoE rows needs the experts' coefficients.
        needs_experts = held[0].gpu not in ("h100-sxm", "b200") or held[0].model.experts
        others = [point for point in points if fold(point) != key and (needs_experts or not point.model.experts)]
        gpu, unknowns = fit_gpu(held[0].gpu, others, start)
        for point in held:
            yield Result(point, run_point(point, gpu, unknowns))


def run_point(point: Point, gpu: Profile, unknowns: Unknowns) -> dict[str, float]:
    """Of a row, this reads the settings and the lengths, and nothing that was measured."""
    args = EngineArgs(
        tensor_parallel_size=point.gpus,
        enable_expert_parallel=point.expert_parallel,
        async_scheduling=point.overlap,
        kv_cache_dtype="fp8" if point.fp8_kv else "auto",
        max_num_seqs=point.max_num_seqs,
        enable_prefix_caching=point.source != "cap sweep",
        max_model_len=-1,
    )
    config = start_up(Machine(gpu=gpu_for(point, gpu, unknowns), count=point.gpus), point.model, args)
    config = replace(config, step=replace(config.step, power_limit_w=point.power_limit_w))
    summary = summarize(simulate(config, _load(point, gpu, unknowns, config.context_tokens)))
    tokens = summary.prompt_tokens if point.output == 1 else summary.output_tokens
    return {
        "tokens_per_s": tokens / summary.duration_s,
        "joules": summary.energy.joules / tokens,
        "watts": summary.energy.mean_power_w / point.gpus,
        "step_s": summary.tpot_s.p50,
    }


def _load(point: Point, gpu: Profile, unknowns: Unknowns, context: int) -> Load:
    prompt, spread = lengths(point, unknowns)
    longest = min(context - round(prompt), round(8 * point.output))
    varied = Distribution(distribution="lognormal", mean=point.output, stddev=spread * point.output, max=longest)
    request_class = RequestClass(
        rate=point.rate,
        concurrency=point.streams,
        arrivals="bursty",
        burstiness=point.burstiness,
        prompt_tokens=round(prompt),
        output_tokens=varied if spread else round(point.output),
        fields={"top_p": 0.95} if point.top_p else {},
    )
    if point.requests or not spread:
        return Load(
            classes={"main": request_class}, duration_s=None, requests=point.requests or 5 * point.streams, warmup_s=0
        )
    life_s = point.output * predict(replace(point, batch=point.streams), gpu, unknowns)["step_s"]
    return Load(classes={"main": request_class}, warmup_s=3 * life_s, duration_s=max(2, 800 / point.streams) * life_s)


def replay(folder: Path, gpu: Profile) -> dict[str, list[tuple[float, float]]]:
    """Each request's measured and predicted latencies on the overloaded RTX 4090. No fit sees this run."""
    (run,) = (row for row in rows(folder / "measured" / "vllm_replay_runs.csv") if row["run"].startswith("RTX4090"))
    requests = [row for row in rows(folder / "measured" / "vllm_replay_requests.csv") if row["run"] == run["run"]]
    requests.sort(key=lambda row: float(row["arrival_time"]))
    arrivals_s = [float(row["arrival_time"]) for row in requests]
    # The engine's clock is another one. The request that waited least for a step to end lines the two up.
    offset_s = min(float(row["queued_ts"]) - at_s for row, at_s in zip(requests, arrivals_s, strict=True))
    args = EngineArgs(
        max_num_seqs=int(run["max_num_seqs"]),
        max_num_batched_tokens=int(run["max_num_batched_tokens"]),
        max_model_len=int(run["max_model_len"]),
        num_gpu_blocks_override=int(run["num_kv_tokens"]) // 16,
    )
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as trace:
        for row, at_s in zip(requests, arrivals_s, strict=True):
            sizes = {"input_length": int(row["input_toks"]), "output_length": int(row["output_toks"])}
            print(json.dumps({"timestamp_ms": 1000 * (at_s - arrivals_s[0]), **sizes}), file=trace, flush=True)
        load = Load(classes={"main": RequestClass(trace=trace.name, api="completions")}, duration_s=None, warmup_s=0)
        records = simulate(start_up(Machine(gpu=gpu), find_model(run["model"]), args), load).requests
    return {
        name: [
            (float(row[f"{token}_ts"]) - at_s - offset_s, getattr(record, f"{token}_s") - record.scheduled_s)
            for row, at_s, record in zip(requests, arrivals_s, records, strict=True)
        ]
        for name, token in (("TTFT", "first_token"), ("end-to-end time", "last_token"))
    }


def gain_error(changes: list[tuple[float, float]]) -> float:
    """Changes are measured and predicted ratios. In nine of ten, the two effects differ by at most this factor."""
    effects = [(math.log(measured), math.log(predicted)) for measured, predicted in changes]
    factors = [max(a / b, b / a) if a * b > 0 else math.inf for a, b in effects if abs(b) >= SMALLEST_CHANGE]
    return float(np.quantile(factors, 0.9, method="higher"))


def changes_by(setting: str, results: list[Result]) -> list[tuple[float, float]]:
    """What each value of a setting does to speed and energy, against the highest that was run on the same load."""

    def load(point: Point) -> object:
        return point.source, point.model, point.gpus, point.output == 1, setting == "streams" or point.streams

    tops = {load(result.point): result for result in sorted(results, key=lambda each: getattr(each.point, setting))}
    return [
        tuple(np.divide(result.pair(figure), tops[load(result.point)].pair(figure)))
        for result in results
        for figure in ("tokens_per_s", "joules")
    ]


def median_and_worst(errors: list[float]) -> str:
    return f"{median(map(abs, errors)):.1%} (worst {max(map(abs, errors)):.0%})"
