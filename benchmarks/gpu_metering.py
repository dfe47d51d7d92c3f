"""How exact the joules are, and what sampling costs the load: `python -m benchmarks.gpu_metering`.

The GPUs are the stand-in library's, so this measures perwatt's arithmetic and threads, not a real sensor.
"""

import ctypes
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml

from perwatt.analysis.gpu_series import gpu_energy
from perwatt.analysis.summary import summarize
from perwatt.client.driver import run_load
from perwatt.client.server import probe
from perwatt.gpu.nvml import devices
from perwatt.gpu.sampler import sampling
from perwatt.records.load import Load, RequestClass
from tests.standins.nvml import StandIn, build

SECONDS, ROUNDS = 20, 5
LOAD = Load(classes={"main": RequestClass(rate=100, prompt_tokens=32, output_tokens=64)}, duration_s=5, warmup_s=1)


def accuracy(gpus):
    """Power jumps between 50 and 140 W, at random, two or three times a second."""
    chance, truth = random.Random(0), 0.0
    with sampling(devices()[:2], time.monotonic()) as meter:
        start = last = meter.now_s()
        watts = 100
        while last - start < SECONDS:
            time.sleep(chance.uniform(0.05, 0.8))
            now = meter.now_s()
            truth, last, watts = truth + watts * (now - last), now, chance.uniform(50, 140)
            for gpu in gpus[:2]:
                gpu.set(draw_w=watts)
    for name, history in zip(("100 ms counter", "no counter"), meter.histories(), strict=True):
        print(f"{name}: {gpu_energy(history, (start, last)).joules / truth - 1:+.2%} of {truth:.0f} J")


def delay(gpus):
    command = [sys.executable, "-m", "tests.standins.server", "--port", "0", "--ttft-s", "0.05", "--token-s", "0.01"]
    ways = {"no GPUs": ([], None), "8 GPUs": (devices(), None), "8 GPUs, 20 ms a call": (devices(), 0.02)}
    ttfts = {name: [] for name in ways}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = probe(process.stdout.readline().split()[-1])
            for name, (sources, delay_s) in [*ways.items()] * ROUNDS:
                for gpu in gpus:
                    gpu.set(delay_s=delay_s)
                with sampling(sources, origin := time.monotonic()):
                    ttfts[name].append(summarize(run_load(server, LOAD, origin=origin)).ttft_s)
        finally:
            process.kill()
    for figure in ("p50", "p99"):
        medians = {name: statistics.median(getattr(each, figure) for each in ttfts[name]) for name in ways}
        for name, value in medians.items():
            print(f"TTFT {figure}, {name}: {value * 1000:.1f} ms ({value / medians['no gpus']:.3f} of no GPUs)")


def main():
    with tempfile.TemporaryDirectory() as name:
        library = ctypes.CDLL(build(Path(name)))
        pynvml.CDLL, os.environ["STANDIN_NVML"] = lambda _: library, name
        standin = StandIn(library, Path(name))
        gpus = [standin.add(counter_tick_s=None if index == 1 else 0.1) for index in range(8)]
        accuracy(gpus)
        delay(gpus)


if __name__ == "__main__":
    main()
