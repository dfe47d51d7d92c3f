"""`length` against `least-load` on two real llama.cpp replicas, with the same arrivals for both.

python -m benchmarks.router_length -- llama-server -m MODEL.gguf -c 4096 -np 4 -t 1
"""

import argparse

from benchmarks.loopback import route, started
from perwatt.analysis.summary import pool
from perwatt.client.driver import run_load
from perwatt.client.server import probe
from perwatt.records.load import Load, RequestClass

CLASSES = {
    "chat": RequestClass(rate=1.0, requests=30, prompt_tokens=48, output_tokens=8),
    "docs": RequestClass(rate=0.2, requests=6, prompt_tokens=600, output_tokens=8),
}


def show(name, runs):
    summary = pool(runs)
    spreads = [summary.classes[kind].ttft_s for kind in CLASSES]
    cells = [f"{value:.2f}" for spread in spreads for value in (spread.p50, spread.p95)]
    cells += [f"{summary.classes['chat'].e2e_s.p95:.2f}", f"{summary.requests.ok} of {summary.requests.sent}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    runs = {"least-load": [], "length": []}
    print("| Policy | Chat TTFT p50, s | p95 | Document TTFT p50, s | p95 | Chat end-to-end p95, s | Ok |")
    for seed in range(given.seeds):
        for policy in sorted(runs, reverse=seed % 2 == 1):
            with (
                started(*given.command) as a,
                started(*given.command) as b,
                route([a, b], "--policy", policy) as router,
            ):
                load = Load(classes=CLASSES, duration_s=None, warmup_s=0, seed=seed)
                runs[policy].append(run_load(probe(router.url), load))
            show(f"{policy}, seed {seed}", runs[policy][-1:])
    for policy, its_runs in runs.items():
        show(policy, its_runs)


if __name__ == "__main__":
    main()
