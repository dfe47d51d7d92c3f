"""`affinity` beside vllm-router's cache-aware policy on scripted servers, or beside `least-load` on two real engines.

python -m benchmarks.router_affinity --peer PATH/TO/vllm-router
python -m benchmarks.router_affinity -- llama-server -m MODEL.gguf -c 16384 -np 8 -t 1
"""

import argparse
import asyncio
import json
import random
import statistics
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import pairwise

import psutil

from benchmarks.loopback import free_port, route, started
from perwatt.analysis.summary import pool
from perwatt.client.driver import run_load
from perwatt.client.filler import words
from perwatt.client.server import probe
from perwatt.net.connection import Pool
from perwatt.net.http import address_of, fetch
from perwatt.net.loop import run_to_end
from perwatt.records.load import Load, RequestClass
from tests.standins.server import scripted

REPLICAS, CONVERSATIONS, TURNS, STREAMS, PROMPT_TOKENS = 4, 64, 6, 16, 8000


async def converse(url, shared_tokens):
    address, turn = address_of(url), asyncio.Semaphore(STREAMS)
    connections = Pool(address.host, address.port, secure=False)

    async def one(name):
        own = " ".join(words(name, PROMPT_TOKENS - shared_tokens))
        messages = [{"role": "system", "content": " ".join(words("all", shared_tokens))}]
        async with turn:
            for number in range(TURNS):
                messages.append({"role": "user", "content": " ".join(words(f"{name}/{number}", 40)) if number else own})
                body = {"model": "scripted", "user": name, "messages": messages, "max_tokens": 16, "stream": True}
                data = json.dumps(body).encode()
                reply = await fetch(address, "/v1/chat/completions", data, timeout_s=60, pool=connections)
                assert reply.status == 200, reply.fault or reply.body
                messages.append({"role": "assistant", "content": "Yes."})
                await asyncio.sleep(random.Random(name + str(number)).uniform(0, 0.1))

    await asyncio.gather(*(one(f"conversation {number}") for number in range(CONVERSATIONS)))
    connections.close()


def one_round(start, shared_tokens):
    with ExitStack() as stack:
        servers = [stack.enter_context(scripted(token_s=0.005, max_model_len=1 << 20)) for _ in range(REPLICAS)]
        router = stack.enter_context(start(servers))
        threads = psutil.Process(router.pid)
        before = sum(threads.cpu_times()[:4])
        run_to_end(converse(router.url, shared_tokens))
        cpu_s = sum(threads.cpu_times()[:4]) - before
    turns = defaultdict(list)
    for place, server in enumerate(servers):
        for seen in server.requests:
            turns[seen.body["user"]].append((len(seen.body["messages"]), place))
    kept = sum(a[1] == b[1] for each in turns.values() for a, b in pairwise(sorted(each)))
    loads = Counter(place for each in turns.values() for _, place in each)
    return {
        "CPU ms a request": 1000 * cpu_s / loads.total(),
        "later turns kept, %": 100 * kept / (CONVERSATIONS * (TURNS - 1)),
        "busiest replica, times the mean": max(loads.values()) * REPLICAS / loads.total(),
    }


def beside_the_peer(program, rounds):
    def peer(backends):
        quiet = ["--log-level", "error", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        return started(program, "--policy", "cache_aware", *quiet, "--worker-urls", *(each.url for each in backends))

    starts = {"perwatt": lambda backends: route(backends, "--policy", "affinity"), "vllm-router": peer}
    print("| Median (range) | perwatt | vllm-router |\n|---|---|---|")
    for shared_tokens in (10, PROMPT_TOKENS - 40):
        results = [{name: one_round(start, shared_tokens) for name, start in starts.items()} for _ in range(rounds)]
        for figure in results[0]["perwatt"]:
            sides = [[result[name][figure] for result in results] for name in starts]
            cells = [f"{statistics.median(side):.3g} ({min(side):.3g} to {max(side):.3g})" for side in sides]
            print(f"| {shared_tokens:,} tokens shared: {figure} | {' | '.join(cells)} |", flush=True)


def on_engines(command, rounds):
    chat = RequestClass(concurrency=3, requests=24, turns=4, prompt_tokens=120, output_tokens=8, think_time_s=0.5)
    runs = {"least-load": [], "affinity": []}
    for seed in range(rounds):
        for policy in sorted(runs, reverse=seed % 2 == 1):
            with started(*command) as a, started(*command) as b, route([a, b], "--policy", policy) as router:
                load = Load(classes={"chat": chat}, duration_s=None, warmup_s=0, seed=seed)
                runs[policy].append(run_load(probe(router.url), load))
    print("| Policy | Later turns | Their TTFT, mean | p95 | Cached prompt share |\n|---|---|---|---|---|")
    for policy, its_runs in runs.items():
        later = [r for run in its_runs for r in run.requests if r.prompt_tokens > 1.5 * chat.prompt_tokens]
        ttft_s = [request.first_token_s - request.scheduled_s for request in later]
        cells = f"{statistics.mean(ttft_s):.2f} s | {statistics.quantiles(ttft_s, n=20)[-1]:.2f} s"
        print(f"| {policy} | {len(later)} | {cells} | {pool(its_runs).cached_prompt_share:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="*")
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.peer:
        beside_the_peer(given.peer, given.rounds)
    if given.command:
        on_engines(given.command, given.rounds)
