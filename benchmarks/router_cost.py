"""`perwatt route` beside vllm-router on scripted servers: cost, added latency, a burst, a flood and a killed replica.

python -m benchmarks.router_cost PATH/TO/vllm-router
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import psutil
import uvloop

from benchmarks.loopback import free_port, route, scripted, started
from perwatt.host.open_files import allow_many_open_files

STREAMS = TOKENS = 256


@dataclass
class Result:
    ttft_s: float | None = None
    whole: bool = False


class Client(asyncio.Protocol):
    """A minimal client, so that its own cost does not hide the router's."""

    @classmethod
    async def open(cls, url):
        began_s = time.perf_counter()
        _, client = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", int(url.split(":")[-1]))
        client.connect_s = time.perf_counter() - began_s
        return client

    def connection_made(self, transport):
        self.transport, self.done = transport, None

    def ask(self, tokens, tenant="one"):
        messages = [{"role": "user", "content": "the " * 32}]
        body = json.dumps({"model": "scripted", "messages": messages, "max_tokens": tokens, "stream": True})
        headers = f"Host: a\r\nContent-Type: application/json\r\nX-Tenant: {tenant}\r\nContent-Length: {len(body)}"
        self.result, self.tail, self.done = Result(), b"", asyncio.get_running_loop().create_future()
        self.sent_s, self.connect_s = time.perf_counter() - self.connect_s, 0.0
        self.transport.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        return self.done

    def data_received(self, data):
        if self.result.ttft_s is None and b" w0" in data:
            self.result.ttft_s = time.perf_counter() - self.sent_s
        self.tail = (self.tail + data[-32:])[-32:]
        if self.tail.endswith((b"\r\n0\r\n\r\n", b"}")):
            self.result.whole = b"[DONE]" in self.tail
            self.connection_lost(None)

    def connection_lost(self, error):
        if self.done and not self.done.done():
            self.done.set_result(self.result)


async def stream(url, tokens, count=1, tenant="one"):
    client = await Client.open(url)
    with contextlib.closing(client.transport):
        return [await client.ask(tokens, tenant) for _ in range(count)]


async def streams(url, many, tokens, count=1, tenant="one"):
    each = await asyncio.gather(*(stream(url, tokens, count, tenant) for _ in range(many)))
    return [result for results in each for result in results]


async def added_ms(router, server):
    """The two are asked in turn, so that both see the same machine."""
    clients = [await Client.open(url) for url in (router.url, server.url)]
    times = [[(await client.ask(1)).ttft_s for client in clients] for _ in range(1000)]
    return 1000 * float(np.subtract(*np.median(times, axis=0)))


async def under_load(router):
    burst = await streams(router.url, STREAMS, TOKENS)
    before = sum(psutil.Process(router.pid).cpu_times()[:4])
    steady = await streams(router.url, STREAMS, TOKENS, count=2)
    cpu_s = sum(psutil.Process(router.pid).cpu_times()[:4]) - before
    assert all(result.whole for result in burst + steady)
    return {
        "CPU-s per 100,000 chunks": cpu_s / (len(steady) * TOKENS) * 1e5,
        "TTFT p99 of 256 at once, ms (200 is the server's)": 1000 * np.percentile([r.ttft_s for r in burst], 99),
        "Memory (RSS), MB": psutil.Process(router.pid).memory_info().rss / 1e6,
    }


async def flood(router):
    """A place is held for 0.5 s, and 64 requests of one tenant want 4 places: 8 s of work."""
    flooding = asyncio.create_task(streams(router.url, 64, 31, tenant="flood"))
    await asyncio.sleep(0.25)
    (other,) = await stream(router.url, 1, tenant="other")
    await flooding
    return {"TTFT behind a flood, ms (450 is the next free place)": 1000 * other.ttft_s}


async def kill(router, victim):
    """Each replica runs 16 and has 48 waiting when one dies."""
    running = asyncio.create_task(streams(router.url, 128, 50))
    await asyncio.sleep(0.5)
    victim.kill()
    failed = [result for result in await running if not result.whole]
    begun = sum(result.ttft_s is not None for result in failed)
    return {
        "Replica killed: begun streams that failed": begun,
        "Replica killed: others that failed": len(failed) - begun,
    }


def one_round(start, limit):
    timed = ("--ttft-s", 0.2, "--token-s", 0.01)
    with scripted() as server, start([server]) as router:
        figures = {"Added to TTFT at the median, ms": uvloop.run(added_ms(router, server))}
    with scripted(*timed) as server, start([server]) as router:
        figures |= uvloop.run(under_load(router))
    with scripted(*timed, "--slots", 16) as a, scripted(*timed, "--slots", 16) as b, start([a, b]) as router:
        figures |= uvloop.run(kill(router, a))
    if limit is not None:
        with scripted(*timed, "--slots", 4) as server, start([server], *limit) as router:
            figures |= uvloop.run(flood(router))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_router")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    allow_many_open_files()

    def peer(backends):
        quiet = ["--log-level", "error", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        urls = [backend.url for backend in backends]
        return started(given.vllm_router, "--policy", "round_robin", *quiet, "--worker-urls", *urls)

    table = defaultdict(lambda: defaultdict(list))
    for number in range(given.rounds):
        for name, start, limit in [("perwatt", route, ["--max-in-flight", 4]), ("vllm-router", peer, [])]:
            for figure, value in one_round(start, None if number else limit).items():
                table[figure][name].append(value)
    print("| Median (range) | perwatt | vllm-router |\n|---|---|---|")
    for figure, sides in table.items():
        cells = [f"{statistics.median(v):.4g} ({min(v):.4g} to {max(v):.4g})" for v in sides.values()]
        print(f"| {figure} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
