"""perwatt and `vllm bench serve` in turn on one real vLLM, which this starts on loopback.

    python benchmarks/against_vllm.py [--rounds 4]

perwatt's token totals must equal the growth of the server's counters. The two throughputs agree if the 95% interval of
their ratio, over pairs of runs, holds 1.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from client_cost import ENGINES, MODEL, OFFLINE
from scipy import stats

from perwatt.engines.command import parse_command
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.fleet import Fleet

VLLM = str(ENGINES / "vllm/bin/vllm")
LOAD = {"streams": 4, "requests": 8, "prompt": 64, "output": 32}
PERWATT = (
    "bench --url {url} --gpus none --api completions --concurrency {streams} --requests {requests}"
    " --prompt-tokens {prompt} --output-tokens {output} --warmup 0 --json"
)
BENCH_SERVE = (
    "bench serve --base-url {url} --model {model} --dataset-name random --random-input-len {prompt}"
    " --random-output-len {output} --ignore-eos --max-concurrency {streams} --num-prompts {requests} --seed {seed}"
    " --disable-tqdm --save-result --result-filename peer.json"
)


@contextmanager
def vllm(logs):
    command = [VLLM, "serve", MODEL, "--dtype", "float32", "--max-model-len", "4096", "--enforce-eager"]
    fleet = Fleet(Study(engine=Target(), workload={"main": RequestClass()}), logs)
    try:
        fleet.start_engines([parse_command(command)], None, {})
        yield fleet.front.url
    finally:
        fleet.stop()


def counters(url):
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        text = reply.read().decode()
    return [float(re.search(rf"\nvllm:{name}_tokens_total\S* (\S+)", text)[1]) for name in ("prompt", "generation")]


def output_of(program, arguments, folder, **values):
    command = [*program, *(word.format(model=MODEL, **LOAD, **values) for word in arguments.split())]
    options = {"cwd": folder, "env": os.environ | OFFLINE, "timeout": 300}
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def ours(url, folder, _):
    before = counters(url)
    result = json.loads(output_of([sys.executable, "-m", "perwatt"], PERWATT, folder, url=url))
    counted = [result["prompt_tokens"], result["output_tokens"]]
    served = [round(after - earlier) for after, earlier in zip(counters(url), before, strict=True)]
    print(f"perwatt counted {counted} tokens in and out, and the server {served}")
    if counted != served:
        sys.exit("The totals differ.")
    return result["output_tokens_per_s"]


def theirs(url, folder, number):
    output_of([VLLM], BENCH_SERVE, folder, url=url, seed=number)  # a repeated seed would find its prompts cached
    return json.loads((folder / "peer.json").read_text())["output_throughput"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    rounds, rates = max(parser.parse_args().rounds, 2), {ours: [], theirs: []}
    with tempfile.TemporaryDirectory() as name, vllm(Path(name)) as url:
        ours(url, Path(name), 0)  # the engine's first batches are slow
        for number in range(rounds):
            for tool in (ours, theirs) if number % 2 else (theirs, ours):
                rates[tool].append(tool(url, Path(name), number))
    for label, values in zip(("perwatt", "vllm bench serve"), rates.values(), strict=True):
        print(f"{label:18} {statistics.fmean(values):.1f} tokens/s ({min(values):.1f} to {max(values):.1f})")
    logs = [math.log(a / b) for a, b in zip(*rates.values(), strict=True)]
    low, high = map(math.exp, stats.ttest_1samp(logs, 0).confidence_interval())
    print(f"ratio {math.exp(statistics.fmean(logs)):.3f}, 95% interval {low:.3f} to {high:.3f}")
    sys.exit(not low <= 1 <= high)


if __name__ == "__main__":
    main()
