"""The public tables, each row as the same kind of record."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean

from msgspec import Struct
from msgspec.structs import replace

from perwatt.hardware.models import known_model
from perwatt.hardware.shape import ModelShape

# MHz, tokens a second and watts.
V100_SWEEP = [
    (500, 17.1, 60.2), (700, 25.4, 75.2), (750, 28.3, 80.1), (800, 32.3, 87.2), (850, 35.3, 92.9),
    (900, 36.9, 96.5), (950, 37.4, 99.7), (1000, 37.8, 104.3), (1050, 37.4, 106.8), (1100, 37.8, 111.7),
]  # fmt: skip


class Point(Struct, frozen=True, kw_only=True):
    source: str  # rows of one source share an engine, a host and a workload
    gpu: str
    model: ModelShape
    gpus: int = 1
    power_limit_w: float | None = None
    locked_mhz: float | None = None
    max_num_seqs: int | None = None
    expert_parallel: bool = False
    overlap: bool = True
    top_p: bool = False
    fp8_kv: bool = False
    streams: int | None = None  # of a closed loop
    rate: float | None = None  # of an open one
    burstiness: float = 1
    requests: int | None = None
    prompt: float | None = None  # None: not published, so fitted
    output: float
    for_fit: bool = True  # the steady-state formula holds
    unseen: bool = False  # Its model played no part in the fit or in the choice of formulas.
    # What was measured.
    batch: float  # requests running, as one of them sees it
    step_s: float | None = None  # the mean time from one token to the next, prefill included
    decode_s: float | None = None  # the median one
    prompt_s: float | None = None  # from one finished prompt to the next, with one token out
    ttft_s: float | None = None
    tokens_per_s: float | None = None
    watts: float | None = None  # of one GPU
    clock_mhz: float | None = None

    @property
    def family(self) -> tuple[int, ...]:
        """Models of one shape are left out together, whatever their name and precision."""
        return self.model.layers, self.model.hidden, self.model.intermediate, self.model.experts


def read_points(folder: Path) -> list[Point]:
    readers = (_cap_sweeps, _mlenergy_v3, _mlenergy_v2, _splitwise, _rate_sweeps, _rtx_cap_sweep, _gb10)
    return [*(point for reader in readers for point in reader(folder / "measured")), *_v100_clock_sweep()]


def rows(path: Path, opener=open) -> list[dict[str, str]]:
    with opener(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def grouped(table, *keys):
    groups = defaultdict(list)
    for row in table:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups.values()


def _mean(group, key):
    return mean(float(row[key]) for row in group)


def _cap_sweeps(folder):
    for group in grouped(rows(folder / "h100_power_cap_sweep.csv"), "gpu", "power_limit_w", "phase", "concurrency"):
        row, rate = group[0], _mean(group, "tokens_per_s")
        streams, prompt = int(row["concurrency"]), int(row["prompt_tokens_per_request"])
        output, decode = int(row["output_tokens_per_request"]), row["phase"] == "decode"
        if decode and int(row["requests"]) % streams:  # the batch was not always full, so go by the chunk gap
            rate = streams * output / (_mean(group, "ttft_p50_s") + (output - 1) * _mean(group, "chunk_gap_p50_s"))
        yield Point(
            source="cap sweep",
            gpu="h100-pcie" if "PCIe" in row["gpu"] else "h100-sxm",
            model=known_model(row["model"]),
            power_limit_w=float(row["power_limit_w"]),
            max_num_seqs=64,
            streams=streams,
            prompt=prompt,
            output=output,
            batch=streams,
            step_s=streams / rate if decode else None,
            prompt_s=None if decode else prompt / rate,
            ttft_s=_mean(group, "ttft_p50_s") if decode and streams == 1 else None,
            tokens_per_s=rate,
            watts=_mean(group, "mean_power_w"),
            clock_mhz=_mean(group, "median_sm_clock_mhz"),
        )


def _mlenergy_v3(folder):
    for row in rows(folder / "mlenergy_v3.csv"):
        model = known_model(row["model_id"])
        if model is None:  # the hybrid Mamba models have no published shape
            continue
        gpu = {"H100": "h100-sxm", "B200": "b200"}[row["gpu_model"]]
        if (gpu, row["task"]) == ("b200", "gpqa"):  # up to 6 times slower than its other runs, for no reason given
            continue
        gpus, batch = int(row["num_gpus"]), float(row["avg_batch_size"])
        rate = float(row["output_throughput_tokens_per_sec"])
        yield Point(
            source=f"ml.energy {row['task']}",
            gpu=gpu,
            model=model,
            gpus=gpus,
            max_num_seqs=int(row["max_num_seqs"]),
            expert_parallel=row["expert_parallel"] != "1",
            overlap=False,  # vLLM 0.11
            top_p=True,
            streams=int(row["max_num_seqs"]),
            output=float(row["avg_output_len"]),
            for_fit=batch > 0.98 * int(row["max_num_seqs"]),
            batch=batch,
            step_s=batch / rate,
            decode_s=float(row["median_itl_ms"]) / 1000 if batch < 0.3 * float(row["avg_output_len"]) else None,
            tokens_per_s=rate,
            watts=float(row["avg_power_watts"]) / gpus,
        )


def _mlenergy_v2(folder):
    for row in rows(folder / "mlenergy_v2.csv"):
        model = known_model(row["model_id"])
        batch, rate = float(row["avg_batch_size"]), float(row["output_tokens_per_s"])
        # Past 64 streams the 40 GB GPUs' cache is full, and this engine swaps.
        if "A100" not in row["gpu"] or row["task"] != "chat" or not model or model.experts or batch > 64:
            continue
        if row["pipeline_parallel"] == row["tensor_parallel"] == "1":  # its all-reduces are its own
            output = float(row["avg_output_tokens"])
            yield Point(
                source="ml.energy 2024",
                gpu="a100",
                model=model,
                overlap=False,
                top_p=True,
                streams=round(batch),
                output=output,
                batch=batch,
                step_s=batch / rate,
                tokens_per_s=rate,
                watts=float(row["energy_per_request_j"]) / output * rate,
            )


def _splitwise(folder):
    """Only its long single prompts on two GPUs: the rest is bound by its own engine's launches and all-reduces."""
    table = [
        row
        for row in rows(folder / "splitwise_step_times.csv")
        if (row["model"], row["hardware"], row["batch_size"]) == ("llama2-70b", "a100-80gb", "1")
        and row["tensor_parallel"] == "2"
        and 1024 <= int(row["prompt_size"]) <= 4096
    ]
    for group in grouped(table, "tensor_parallel", "prompt_size"):
        yield Point(
            source="splitwise",
            gpu="a100",
            model=known_model("llama-2-70b"),
            gpus=int(group[0]["tensor_parallel"]),
            prompt=int(group[0]["prompt_size"]),
            output=1,
            batch=1,
            prompt_s=_mean(group, "prompt_time") / 1000,
        )


def _rate_sweeps(folder):
    """The 7B and 8B models on one RTX 4090, below overload. The 1.5B model's steps are all CPU there."""
    shapes = {"Llama-8B": "llama-3.1-8b", "Llama-3-8B-Instruct": "llama-3.1-8b", "Qwen-7B": "qwen2.5-7b"}
    for row in rows(folder / "vllm_rate_sweeps.csv"):
        name = next((shape for ending, shape in shapes.items() if row["model_id"].endswith(ending)), None)
        rate, count = float(row["request_rate"]), int(row["completed"])
        if name and "4090" in row["gpu_name"] and row["gpu_count"] == "1" and rate <= 8:
            output, step_s = int(row["total_output_tokens"]) / count, float(row["mean_tpot_ms"]) / 1000
            yield Point(
                source="rate sweep",
                gpu="rtx-4090",
                model=known_model(name),
                overlap=False,  # vLLM 0.8.5
                rate=rate,
                prompt=int(row["total_input_tokens"]) / count,
                output=output,
                batch=1 + rate * output * step_s,
                step_s=step_s,
                decode_s=float(row["p50_itl_ms"]) / 1000,
                ttft_s=float(row["mean_ttft_ms"]) / 1000,
            )


def _rtx_cap_sweep(folder):
    """llama.cpp on a 3-bit model: only the curve's shape and its watts count, so its speed has a free factor."""
    for row in rows(folder / "rtx_power_cap_sweeps.csv"):
        if row["sweep"] == "5" and (limit_w := float(row["power_limit_w"])) <= 450 and limit_w % 20:
            yield Point(
                source="llama.cpp cap sweep",
                gpu="rtx-4090",
                model=known_model("qwen3.6-27b-int4"),
                power_limit_w=limit_w,
                streams=1,
                prompt=32,
                output=512,
                batch=1,
                step_s=1 / float(row["tokens_per_s"]),
                watts=float(row["power_w"]),
            )


def _v100_clock_sweep():
    """One stream of Mistral 7B, from Slowist-Lee/log_vllm. The curves' shapes stand in for the A100's own."""
    for mhz, rate, watts in V100_SWEEP:
        yield Point(
            source="v100 clock sweep",
            gpu="a100",
            model=known_model("mistral-7b"),
            locked_mhz=mhz,
            streams=1,
            prompt=16,
            output=256,
            batch=1,
            step_s=1 / rate,
            watts=watts,
        )


def _gb10(folder):
    """The runs with telemetry, of the models whose shape is public."""
    for row in rows(folder / "gb10_serving.csv"):
        model = known_model(row["model"])
        if not model or not row["mean_power_w"] or row["profile"].endswith("v23"):
            continue
        if "Ministral" in row["model"]:  # this checkpoint is fp8, whatever the run's label
            model = replace(model, precision="fp8")
        if model.name == "gemma-4-26b-a4b-nvfp4":
            model = replace(model, trunk_precision="bf16")
        unseen = model.name.startswith(("qwen3.5", "qwen3.8", "gemma-4-31b"))
        count, rate = int(row["completed"]), float(row["request_rate"])
        output, step_s = int(row["total_output_tokens"]) / count, float(row["p50_tpot_ms"]) / 1000
        streams, duration_s = int(row["max_concurrency"] or 0) or None, float(row["duration"])
        yield Point(
            source="dgx spark",
            gpu="gb10",
            model=model,
            fp8_kv=row["kv_cache_dtype"].startswith("fp8"),
            streams=streams,
            rate=None if streams else rate,
            burstiness=float(row["burstiness"]),
            requests=count,
            prompt=int(row["total_input_tokens"]) / count,
            output=output,
            for_fit=not unseen and (bool(streams) or duration_s < 1.2 * count / rate),
            unseen=unseen,
            batch=streams or 1 + rate * output * step_s,
            step_s=step_s,
            decode_s=float(row["p50_itl_ms"]) / 1000,
            tokens_per_s=float(row["output_throughput"]),
            watts=float(row["mean_power_w"]),
        )
