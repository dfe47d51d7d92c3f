"""`affinity` and `gather` against `least-load`, on four simulated H100s.

python -m benchmarks.router_simulated mooncake_conversation_trace.jsonl
"""

import json
import random
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np

from perwatt.analysis.summary import summarize
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig

REPLICAS, BLOCK_TOKENS, SEEDS = 4, 512, 3
SLO = {"ttft_p95": 0.5, "tpot_p95": 0.025}


def run(request_class, policy, command="qwen3-8b", **load):
    target = Target(simulate=f"h100-sxm:{REPLICAS}", command=("vllm", "serve", *command.split()))
    study = Study(engine=target, workload={"main": request_class}, **load)
    rig = SimulatedRig(study)
    rig.apply({"layout.replicas": REPLICAS, "router.policy": policy})
    return rig.run(study.load)


def one_cache(rows, tokens):
    """The share of prompt tokens that one least-recently-used cache holds. Replies take no room in it."""
    cache, hits = OrderedDict(), 0
    for row in rows:
        ids = row["hash_ids"]
        held = next((place for place, block in enumerate(ids) if block not in cache), len(ids))
        hits += min(held * BLOCK_TOKENS, row["input_length"])
        for block in reversed(ids):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * BLOCK_TOKENS > tokens:
            cache.popitem(last=False)
    return hits / sum(row["input_length"] for row in rows)


def mooncake(path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    for command, tokens, speedup in [
        ("llama-3.1-8b", 400_000, 1),
        ("llama-3.1-8b --kv-cache-dtype fp8", 800_000, 1),
        ("llama-3.2-3b --kv-cache-dtype fp8", 1_000_000, 1),
        ("llama-3.2-1b", 2_000_000, 1),
        ("llama-3.2-1b", 2_000_000, 4),
    ]:
        joint = one_cache(rows, REPLICAS * tokens)
        print(f"{command}, {tokens:,} tokens a cache, at speed {speedup}. One joint cache: {joint:.1%}")
        flags = f"{command} --num-gpu-blocks-override {tokens // 16}"
        for policy in ("least-load", "affinity"):
            s = summarize(run(RequestClass(trace=path, speedup=speedup), policy, flags, warmup_s=0))
            print(f"  {policy}: {s.cached_prompt_share:.1%} cached, TTFT p95 {s.ttft_s.p95:.2f} s, {s.requests.ok} ok")


def arrivals(path, stretches, seed):
    rng, lines, at_s, end_s = random.Random(seed), ["timestamp,prompt_tokens,output_tokens"], 0.0, 0.0
    for length_s, rate in stretches:
        end_s += length_s
        while (at_s := at_s + rng.expovariate(rate)) < end_s:
            lines.append(f"{1_700_000_000 + at_s:.4f},512,128")
    path.write_text("\n".join(lines))
    return str(path)


def gather(folder):
    full = RequestClass(concurrency=1024, prompt_tokens=512, output_tokens=128)
    capacity = summarize(run(full, "least-load", duration_s=30)).output_tokens_per_s / 128
    print(f"Capacity: {capacity:.0f} requests/s of 512 tokens in and 128 out. Limits: {SLO}")
    light = capacity / 10
    for name, stretches in {"a tenth": [(180, light)], "burst": [(60, light), (30, 5 * light), (90, light)]}.items():
        for seed in range(SEEDS):
            request_class = RequestClass(trace=arrivals(folder / f"{name}{seed}.csv", stretches, seed), slo=SLO)
            runs = {policy: run(request_class, policy, warmup_s=0) for policy in ("least-load", "gather")}
            before = summarize(runs["least-load"]).energy.joules
            for policy, result in runs.items():
                s = summarize(result)
                inside = [r for r in result.requests if 60 <= r.scheduled_s < 90]
                ttft_s = np.percentile([r.first_token_s - r.scheduled_s for r in inside], 95)
                tpot_s = np.percentile([(r.last_token_s - r.first_token_s) / 127 for r in inside], 95)
                print(
                    f"  {name}, seed {seed}, {policy}: {s.energy.mean_power_w:.0f} W"
                    f" ({s.energy.joules / before - 1:+.0%}), p95 TTFT {s.ttft_s.p95 * 1e3:.0f} ms and"
                    f" TPOT {s.tpot_s.p95 * 1e3:.1f} ms; from 60 to 90 s, {ttft_s * 1e3:.0f} and {tpot_s * 1e3:.1f} ms"
                )


if __name__ == "__main__":
    mooncake(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        gather(Path(name))
