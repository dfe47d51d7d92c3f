"""Paced and unpaced requests on one real vLLM, which this starts under `perwatt pace`, on the CPU and on loopback.

    python benchmarks/pacing.py [--layout asynchronous|tensor-parallel]

The pace is three times the unpaced TPOT, and the requests arrive so that the unpaced engine is just busy. It exits with
1 if a promise of docs/pacing.md is missed.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from client_cost import ENGINES, MODEL, OFFLINE
from loopback import started

SLOTS, REQUESTS, TOKENS = 16, 16, 24
VLLM = [ENGINES / "vllm/bin/vllm", "serve", MODEL, "--dtype", "float32", "--max-model-len", "4096", "--enforce-eager"]
# vLLM turns asynchronous scheduling off on a CPU. This plugin turns it on again.
ASYNCHRONOUS = """
def register():
    from vllm.platforms.cpu import CpuPlatform
    check = CpuPlatform.check_and_update_config
    def check_then_overlap(cls, config):
        check(config)
        config.scheduler_config.async_scheduling = True
    CpuPlatform.check_and_update_config = classmethod(check_then_overlap)
"""
EVEN_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}  # the model's nine can't be halved
LAYOUTS = {
    "asynchronous": (ASYNCHRONOUS, []),
    "tensor-parallel": (None, ["-tp", 2, "--load-format", "dummy", "--hf-overrides", json.dumps(EVEN_HEADS)]),
}


class Reply(NamedTuple):
    text: str
    ttft_s: float
    tpot_s: float
    longest_gap_s: float


def ask(server, tokens=TOKENS, *, pace_ms=0, after_s=0.0, on_chunk=None):
    time.sleep(after_s)
    body = {"model": MODEL, "prompt": "The history of the bicycle", "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "vllm_xargs": {"perwatt_pace_ms": pace_ms}}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    sent_s, times, text = time.monotonic(), [], ""
    with urllib.request.urlopen(request, timeout=120) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                times.append(time.monotonic())
                text += json.loads(line[6:])["choices"][0]["text"]
                if on_chunk and len(times) < tokens:
                    on_chunk()
    longest_s = max((b - a for a, b in pairwise(times)), default=0.0)
    return Reply(text, times[0] - sent_s, (times[-1] - times[0]) / (tokens - 1), longest_s)


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, **request), requests))


def steps(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        return float(re.search(r"\nvllm:iteration_tokens_total_count\S* (\S+)", reply.read().decode())[1])


def cores(server, seconds=0.3):
    tree = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    time.sleep(0.05)
    before = sum(sum(process.cpu_times()[:2]) for process in tree)
    time.sleep(seconds)
    return (sum(sum(process.cpu_times()[:2]) for process in tree) - before) / seconds


def just_busy(server):
    """Unpaced requests, each sent as the one before it ends. Returns their replies and the times of their arrival."""
    began_s, replies, arrivals_s = time.monotonic(), [], []
    for _ in range(REQUESTS):
        arrivals_s.append(time.monotonic() - began_s)
        replies.append(ask(server))
    return replies, arrivals_s


def last_of_a_queue_s(server, pace_ms):
    """The TTFT of the last of more requests than there are slots."""
    return max(reply.ttft_s for reply in together(server, [{"tokens": 6, "pace_ms": pace_ms}] * (SLOTS + 4)))


def install_plugin(source, folder):
    (folder / "on_cpu.py").write_text(source)
    (folder / "on_cpu-1.dist-info").mkdir()
    (folder / "on_cpu-1.dist-info/METADATA").write_text("Name: on_cpu\nVersion: 1\n")
    (folder / "on_cpu-1.dist-info/entry_points.txt").write_text("[vllm.general_plugins]\non_cpu = on_cpu:register\n")
    os.environ["PYTHONPATH"] = str(folder)


def compare(server):
    ask(server, 8)  # the first steps are slow
    first = steps(server)
    free, arrivals_s = just_busy(server)
    free_steps, step_s = steps(server) - first, statistics.median(reply.tpot_s for reply in free)
    pace_ms = min(1000, round(3000 * step_s))
    pace_s = pace_ms / 1000
    print(f"unpaced TPOT {step_s * 1000:.0f} ms, pace {pace_ms} ms", flush=True)
    paced = together(server, [{"after_s": at_s, "pace_ms": pace_ms} for at_s in arrivals_s])
    paced_steps = steps(server) - first - free_steps
    # An arrival waits for the step in progress, which holds three requests when paced. On a CPU that takes longer.
    full_step_s = statistics.median(reply.tpot_s for reply in together(server, [{}] * 3))
    print(f"a step of three requests takes {full_step_s * 1000:.0f} ms", flush=True)
    paced_alone = ask(server, pace_ms=pace_ms)
    # Paced and unpaced pairs alternate, because the machine's speed drifts.
    pairs = [together(server, [{"tokens": 10}, {"tokens": 14, "pace_ms": ms}]) for _ in range(3) for ms in (pace_ms, 0)]
    # At the slowest pace, each rest would add most of a second.
    free_queue_s, queue_s = (last_of_a_queue_s(server, ms) for ms in (0, 1000))
    samples = []
    ask(server, 10, pace_ms=1000, on_chunk=lambda: samples.append(cores(server)))
    resting, idle = statistics.fmean(samples), cores(server, 3)

    tpot_s = statistics.median(reply.tpot_s for reply in paced)
    ttft_s, free_ttft_s = (np.percentile([reply.ttft_s for reply in replies], 95) for replies in (paced, free))
    silent = max(reply.longest_gap_s for reply in (paced_alone, *(neighbour for _, neighbour in pairs[::2]))) / pace_s
    beside = statistics.median(a.tpot_s / b.tpot_s for (a, _), (b, _) in zip(pairs[::2], pairs[1::2], strict=True))
    return {
        f"TPOT p50 {tpot_s * 1000:.0f} ms, {tpot_s / pace_s - 1:+.1%} of the pace": abs(tpot_s / pace_s - 1) <= 0.05,
        "the same greedy text for a lone request": paced_alone.text == free[0].text,
        f"{paced_steps:.0f} steps against {free_steps:.0f}": paced_steps <= free_steps / 2,
        f"TTFT p95 {ttft_s * 1000:.0f} ms against {free_ttft_s * 1000:.0f}": ttft_s <= free_ttft_s + full_step_s,
        f"an unpaced request beside a paced one: {beside:.2f} times its TPOT beside an unpaced one": beside < 1.25,
        f"the longest gap, also after running ahead: {silent:.2f} periods": silent <= 2,
        f"the last of a queue starts after {queue_s:.1f} s against {free_queue_s:.1f}": queue_s < free_queue_s + 1,
        f"{resting:.1%} of a core while resting, {idle:.1%} idle": resting < 0.1,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layout", choices=LAYOUTS)
    plugin, flags = LAYOUTS.get(parser.parse_args().layout, (None, []))
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= OFFLINE | {
            "XDG_DATA_HOME": folder,
            "OMP_NUM_THREADS": "1",
        }  # one thread keeps the steps even
        if plugin:
            install_plugin(plugin, Path(folder))
        command = [*VLLM, "--max-num-seqs", SLOTS, *flags]
        with started(sys.executable, "-m", "perwatt", "pace", "0", "--", *command) as server:
            kept = compare(server)
    for promise, was_kept in kept.items():
        print("ok    " if was_kept else "MISSED", promise)
    sys.exit(not all(kept.values()))


if __name__ == "__main__":
    main()
