"""Simulated fleets, and the series that a Prometheus would have scraped from them."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

from perwatt.records.load import Load, RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig

SCRAPE_S = 30
LENGTH_BOUNDS = [base * 10**power for power in range(5) for base in (1, 2, 5)]
TTFT_BOUNDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 40.0]


def requests(length_s, low_per_s, high_per_s, *, prompt=700, output=150, seed=0):
    """Times and lengths, as three rows. The rate rises from low to high and falls again."""
    draws = np.random.default_rng(seed)
    times = np.sort(draws.uniform(0, length_s, draws.poisson(high_per_s * length_s)))
    rates = low_per_s + (high_per_s - low_per_s) * np.sin(np.pi * times / length_s) ** 4
    times = times[draws.random(len(times)) * high_per_s < rates]
    lengths = (
        np.ceil(np.minimum(draws.lognormal(math.log(n) - 0.18, 0.6, len(times)), 8 * n)) for n in (prompt, output)
    )
    return np.array([times, *lengths])


@dataclass
class Pod:
    name: str
    start_s: float = 0
    end_s: float = math.inf
    down_s: tuple[float, float] = (0, 0)  # It restarts, and its counters begin again.
    idle: bool = False  # The Service sends it nothing.

    def is_up(self, times_s):
        inside = (self.start_s <= times_s) & (times_s < self.end_s)
        return inside & ~((self.down_s[0] <= times_s) & (times_s < self.down_s[1]))


@dataclass
class Model:
    name: str
    gpus: str  # of one replica
    trace: np.ndarray
    length_s: float
    pods: list[Pod]
    flags: tuple[str, ...] = ()
    served_as: str | None = None
    traffic: dict = field(default_factory=dict)  # more keys of its request class

    def runs(self, folder, settings=None, pods=None):
        """Each pod's run, with its times on the fleet's clock less the offset. Requests go to a pod at random."""
        pods = pods or self.pods
        takes = np.array([pod.is_up(self.trace[0]) & (not pod.idle) for pod in pods])
        chosen = (takes * (1 + np.random.default_rng(1).random(takes.shape))).argmax(axis=0)
        return [
            (pod, *self._run(Path(folder), self.trace[:, chosen == n], settings or {})) for n, pod in enumerate(pods)
        ]

    def _run(self, folder, rows, settings):
        rows = rows if rows.size else np.array([[0.0], [1], [1]])
        path = folder / f"{abs(hash(rows.tobytes()))}.csv"
        np.savetxt(path, rows.T, "%.3f,%d,%d", header="timestamp,input_tokens,output_tokens", comments="")
        command = ("vllm", "serve", self.name, "--max-model-len=auto", *self.flags)
        rig = SimulatedRig(Study(engine=Target(simulate=self.gpus, command=command), workload={}))
        rig.apply(settings)
        load = Load(classes={"main": RequestClass(trace=str(path), **self.traffic)}, duration_s=None, warmup_s=0)
        with mock.patch("perwatt.sim.run.SAMPLE_EVERY_S", 10), mock.patch("perwatt.sim.run.FULL_RATE_SAMPLES", 1e9):
            return rig.run(load), rows[0, 0]

    def kwh_per_day(self, runs):
        times_s = np.arange(0, self.length_s + 1, 10.0)
        joules = sum(
            (np.diff(joules_at(gpu, offset_s, times_s)) * held(pod, times_s[1:] - 5)).sum()
            for pod, run, offset_s in runs
            for gpu in run.gpus
        )
        return joules / self.length_s * 24 / 1000


def held(pod, times_s):
    """A pod keeps its GPUs while it restarts."""
    return pod.is_up(times_s) | ((pod.down_s[0] <= times_s) & (times_s < pod.down_s[1]))


def joules_at(gpu, offset_s, times_s):
    own_s, joules = np.array([(sample.t_s + offset_s, sample.energy_j) for sample in gpu.samples]).T
    outside_s = np.minimum(times_s, own_s[0]) + np.maximum(times_s - own_s[-1], 0)
    return np.interp(times_s, own_s, joules) + gpu.idle_power_w * outside_s


def scraped(model, runs, *, gap_s=(0, 0), namespace="llm"):
    """Each series as its name, labels, times and values, with the labels of kube-prometheus-stack."""
    for number, (pod, run, offset_s) in enumerate(runs):
        times_s = np.arange(3 + 7 * number % SCRAPE_S, model.length_s, SCRAPE_S, dtype=float)
        times_s = times_s[(times_s < gap_s[0]) | (times_s >= gap_s[1])]
        own = {"namespace": namespace, "pod": pod.name, "instance": f"{pod.name}.pods:8000", "job": "vllm"}
        own |= {"model_name": model.served_as or model.name, "engine": "0"}
        up_s = times_s[pod.is_up(times_s)]
        for name, labels, values in _engine_series(run, up_s - offset_s):
            if name != "num_requests_running" and (after := up_s >= pod.down_s[1]).any() and pod.down_s[1]:
                values = values - after * values[after][0]
            yield f"vllm:{name}", own | labels, up_s, values
        for index, gpu in enumerate(run.gpus):
            labels = {"UUID": f"GPU-{pod.name}-{index}", "modelName": gpu.info.name, "Hostname": f"node-{pod.name}"}
            labels |= {"gpu": str(index), "pod": "nvidia-dcgm-exporter-x", "namespace": "gpu-operator", "job": "dcgm"}
            mine, free = held(pod, times_s), {"exported_pod": pod.name, "exported_namespace": namespace}
            for when, more in ((mine, free), (~mine, {})):
                if when.any():
                    at_s = times_s[when]
                    joules = joules_at(gpu, offset_s, at_s)
                    watts = (joules - joules_at(gpu, offset_s, at_s - 1)).round(1)
                    yield "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", labels | more, at_s, (1e9 + 1000 * joules).round()
                    yield "DCGM_FI_DEV_POWER_USAGE", labels | more, at_s, watts


def _engine_series(run, times_s):
    rows = [
        (r.scheduled_s, r.first_token_s, r.last_token_s, r.prompt_tokens, r.output_tokens, r.cached_tokens)
        for r in run.requests
        if r.status == "ok" and r.prompt_tokens > 1
    ]
    came, first, last, prompts, outputs, cached = np.array(rows, dtype=float).reshape(-1, 6).T

    def total(when, amounts=1.0):
        order = np.argsort(when)
        sums = np.cumsum([0, *(np.ones_like(when) * amounts)[order]])
        return sums[np.searchsorted(when[order], times_s, "right")]

    def growing(amounts):
        """Each request adds its amount evenly between its first and its last token."""
        slopes = amounts / np.maximum(last - first, 1e-3)
        ends = np.maximum(last, first + 1e-3)
        rise = times_s * (total(first, slopes) - total(ends, slopes)) - total(first, slopes * first)
        return np.maximum.accumulate((rise + total(ends, slopes * ends)).round(3))

    yield "num_requests_running", {}, total(came) - total(last)
    yield "request_success_total", {"finished_reason": "stop"}, total(last, outputs % 2)
    yield "request_success_total", {"finished_reason": "length"}, total(last, 1 - outputs % 2)
    yield "prompt_tokens_total", {}, total(first, prompts)
    yield "generation_tokens_total", {}, (total(first) + growing(outputs - 1)).round()
    yield "inter_token_latency_seconds_sum", {}, growing(last - first)
    yield "time_to_first_token_seconds_count", {}, total(first)
    yield "time_to_first_token_seconds_sum", {}, total(first, first - came)
    yield "prefix_cache_queries_total", {}, total(first, prompts)
    yield "prefix_cache_hits_total", {}, total(first, cached)
    for name, seen, bounds in [
        ("request_prompt_tokens", prompts, LENGTH_BOUNDS),
        ("request_generation_tokens", outputs, LENGTH_BOUNDS),
        ("time_to_first_token_seconds", first - came, TTFT_BOUNDS),
    ]:
        for bound in (*bounds, math.inf):
            yield f"{name}_bucket", {"le": str(float(bound)).replace("inf", "+Inf")}, total(last, seen <= bound)


def save_reply(path, series, start_s):
    """As `query_range` gives raw series."""
    result = [
        {
            "metric": {"__name__": name, **labels},
            "values": list(zip((times + start_s).tolist(), map(str, values.tolist()), strict=True)),
        }
        for name, labels, times, values in series
    ]
    path.write_text(json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}}))
    return path


def save_open_metrics(path, series, start_s):
    """For `promtool tsdb create-blocks-from openmetrics`."""
    with path.open("w") as file:
        for name, labels, times, values in sorted(series, key=lambda each: each[0]):
            head = f"{name}{{{','.join(f'{label}={json.dumps(value)}' for label, value in labels.items())}}}"
            file.writelines(
                f"{head} {v} {t:.0f}\n" for t, v in zip((times + start_s).tolist(), values.tolist(), strict=True)
            )
        file.write("# EOF\n")
    return path


def two_models(length_s, load=1.0):
    """One has a rollout and an idle replica. The other has a restart, two GPUs a replica and a shared prefix."""
    third_s = length_s / 3
    chat_pods = [Pod("chat-old-0", end_s=third_s + 90), Pod("chat-old-1", end_s=third_s + min(400, third_s))]
    chat_pods += [
        Pod("chat-new-0", third_s),
        Pod("chat-new-1", third_s + min(300, third_s / 2)),
        Pod("chat-new-2"),
        Pod("chat-new-3", idle=True),
    ]
    code_pods = [
        Pod("code-0", down_s=(2 * third_s, 2 * third_s + min(200, length_s / 8))),
        Pod("code-1"),
        Pod("code-2"),
    ]
    return [
        Model("Qwen/Qwen3-8B", "h100-sxm", requests(length_s, 0.2 * load, 3 * load), length_s, chat_pods),
        Model(
            "Qwen/Qwen3-32B",
            "h200:2",
            requests(length_s, 0.1 * load, load, prompt=2000, output=250, seed=1),
            length_s,
            code_pods,
            ("--tensor-parallel-size=2",),
            traffic={"shared_prefix": 800},
        ),
    ]
