"""`perwatt audit` against a real Prometheus: `python -m benchmarks.audit day | traces A.csv B.csv | size`.

`day` and `traces` backfill a simulated fleet, and set each option's saving against a replay of the true requests with
it. `size` backfills two weeks of 100 replicas, and times the command on all of them and on ten.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from perwatt import api
from perwatt.workload.trace import read_trace
from tests.audit.fleets import SCRAPE_S, Pod, requests, scraped, two_models
from tests.real.prometheus import backfill, prometheus

DAY_S = 86400
BLOCK_S = 18 * 3600  # promtool reads its whole input again for each block that it makes
MIDNIGHT_S = int(time.time()) // DAY_S * DAY_S


@dataclasses.dataclass
class ScaledPod(Pod):
    hours: tuple[int, ...] = ()

    def is_up(self, times_s):
        return np.isin(times_s // 3600, self.hours)


def day(folder):
    chat, code = two_models(DAY_S, load=0.01)
    chat = dataclasses.replace(chat, name="llama-3.1-8b", gpus="a100", trace=requests(DAY_S, 0.05, 1.2, prompt=2500))
    code = dataclasses.replace(
        code, gpus="h100-sxm:2", trace=requests(DAY_S, 0.03, 0.4, prompt=2000, output=400, seed=1)
    )
    compare(folder, [chat, code], slo="ttft_p95=1s,tpot_p95=20ms")


def traces(folder, *paths):
    """Real requests, whose bursts the scrapes can't show."""
    read = [read_trace(path) for path in paths]
    length_s = min(trace.span_s for trace in read)
    models = []
    for model, trace in zip(two_models(length_s, load=0.01), read, strict=True):
        rows = np.array([trace.times_s - trace.times_s[0], trace.prompt_tokens, trace.output_tokens])
        models.append(dataclasses.replace(model, trace=rows[:, rows[0] < length_s], traffic={}))
    compare(folder, models, slo="ttft_p95=5s,tpot_p95=100ms")


def compare(folder, models, slo):
    runs, gap_s = {model.name: model.runs(folder) for model in models}, 0.8 * models[0].length_s
    series = [each for model in models for each in scraped(model, runs[model.name], gap_s=(gap_s, 1.03 * gap_s))]
    backfill(folder, series, MIDNIGHT_S - DAY_S)
    with prometheus(folder) as url:
        result = api.audit(url, slo=slo, out=folder / "audit")
    for model in models:
        (found,) = (each for each in result.models if each.model == model.name)
        true_kwh = model.kwh_per_day(runs.pop(model.name))
        print(
            f"{model.name}: {found.replicas} replicas, {found.gpus} GPUs, kWh {found.kwh_per_day / true_kwh - 1:+.1%}"
        )
        print(
            f"  the simulator's error: { ({name: round(error, 3) for name, error in found.simulator_error.items()}) }"
        )
        for option in found.options:
            if "layout.replicas" in option.settings:
                table = np.array(option.replicas_by_hour or [option.replicas] * 24)
                pods = [ScaledPod(f"{n}", hours=tuple(np.flatnonzero(table > n))) for n in range(option.replicas)]
                replayed = model.runs(folder, pods=pods)
            else:
                replayed = model.runs(folder, option.settings)
            gain = 1 - model.kwh_per_day(replayed) / true_kwh
            print(f"  {option.name:24} {option.gain:6.1%} said, {gain:6.1%} replayed", flush=True)


def size(folder):
    draws, end_s = np.random.default_rng(0), int(time.time()) // 3600 * 3600
    totals = np.zeros((100, 2))
    for block_s in range((end_s - 14 * DAY_S) // BLOCK_S * BLOCK_S, end_s, BLOCK_S):
        times_s = np.arange(block_s, min(end_s, block_s + BLOCK_S), SCRAPE_S)
        backfill(folder, [each for n in range(100) for each in _replica(n, times_s, totals[n], draws)], 0)
    with prometheus(folder, "--storage.tsdb.max-block-duration=2h") as url:
        (server,) = psutil.Process().children()
        for name, flags in (("10 replicas", ["--match", 'pod=~"p[0-9]"']), ("100 replicas", [])):
            command = [
                sys.executable,
                "-m",
                "perwatt",
                "audit",
                "--prometheus",
                url,
                "--since",
                "14d",
                "--json",
                *flags,
            ]
            began_s, server_s = time.monotonic(), sum(server.cpu_times()[:2])
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as audit:
                total = json.load(audit.stdout)["total"]
                usage = os.wait4(audit.pid, 0)[2]
            print(
                f"{name}: {time.monotonic() - began_s:.1f} s, of which {usage.ru_utime + usage.ru_stime:.1f} CPU-s of "
                f"perwatt's and {sum(server.cpu_times()[:2]) - server_s:.1f} of Prometheus's; "
                f"{usage.ru_maxrss / 1000:.0f} MB; {total['gpus']} GPUs and {len(total['options'])} options"
            )


def _replica(number, times_s, totals, draws):
    """Made-up counters, near enough to the simulator's for every option to be worked out. It has no histograms."""
    rates = 0.2 + 3 * np.sin(np.pi * times_s / DAY_S) ** 4
    finished = totals[0] + np.cumsum(draws.poisson(rates * SCRAPE_S))
    joules = totals[1] + np.cumsum(SCRAPE_S * (115 + 370 * (1 - np.exp(-rates))))
    totals[:] = finished[-1], joules[-1]
    pod = {"namespace": f"n{number % 4}", "pod": f"p{number}"}
    values = {"num_requests_running": draws.poisson(rates), "inter_token_latency_seconds_sum": finished}
    values |= {"request_success_total": finished, "time_to_first_token_seconds_count": finished}
    values |= {"prompt_tokens_total": 700 * finished, "generation_tokens_total": 150 * finished}
    for name, each in values.items():
        yield f"vllm:{name}", pod | {"model_name": "qwen3-8b"}, times_s, each.astype(int)
    gpu = {"UUID": f"GPU-{number}", "modelName": "NVIDIA H100 80GB HBM3"}
    yield "DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL", pod | gpu, times_s, joules.astype(int)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"day": day, "traces": traces, "size": size}[sys.argv[1]](Path(scratch), *sys.argv[2:])
