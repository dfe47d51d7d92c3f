"""`perwatt feed` left to itself against fixed concurrencies: whole jobs, ramp and drain included.

python -m benchmarks.feed_concurrency
python -m benchmarks.feed_concurrency -- llama-server -m MODEL.gguf -c 4096 -np 4 -t 2
"""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.loopback import scripted, started
from perwatt.client.filler import words

# Each replica's slots and mean seconds a request, the job's length at full speed, and the fixed concurrencies.
SCRIPTED = {
    "16 slots": ([(16, 0.2)], 20, [16, 24, 64]),
    "256 slots": ([(256, 0.4)], 28, [256, 384, 1024]),
    "4,096 slots": ([(4096, 1.0)], 55, [5120]),
    "64 fast and 16 slow slots": ([(64, 0.2), (16, 0.6)], 20, [16, 64, 96]),
}


def feed(rows, servers, *flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        requests = Path(folder, "requests.jsonl")
        requests.write_text("".join(json.dumps(row) + "\n" for row in rows))
        urls = [f"--url={stack.enter_context(server).url}" for server in servers]
        command = [sys.executable, "-m", "perwatt", "feed", requests, *urls, "--out", Path(folder, "out"), "--json"]
        result = json.loads(subprocess.run([*command, *map(str, flags)], capture_output=True, check=True).stdout)
    assert result["rows_ok"] == len(rows)
    return result


def show(name, fixed, by_metrics, by_timings):
    """Each is a list of results, and `fixed` holds such a list for each concurrency."""

    def rate(results):
        return sum(each["output_tokens"] for each in results) / sum(each["duration_s"] for each in results)

    best = max(fixed, key=lambda concurrency: rate(fixed[concurrency]))
    cells = []
    for results in (by_metrics, by_timings):
        held = " and ".join(str(replica["concurrency"]) for replica in results[-1]["replicas"])
        cells.append(f"{rate(results) / rate(fixed[best]):.1%} at {held}")
    print(f"| {name} | {rate(fixed[best]):,.0f} tokens/s at {best} | {' | '.join(cells)} |", flush=True)


def on_scripted(name):
    replicas, job_s, concurrencies = SCRIPTED[name]
    rng, count = random.Random(0), round(job_s * sum(slots / request_s for slots, request_s in replicas))
    rows = [{"prompt": "a b c", "max_tokens": rng.randint(10, 30)} for _ in range(count)]

    def servers(*flags):
        return [scripted("--slots", slots, "--ttft-s", s / 20, "--token-s", s / 20, *flags) for slots, s in replicas]

    fixed = {each: [feed(rows, servers(), "--concurrency", each)] for each in concurrencies}
    show(name, fixed, [feed(rows, servers())], [feed(rows, servers("--no-metrics"))])


def on_llama_cpp(command):
    """In turn and twice over, the second time backwards, since a CPU's speed drifts."""
    rows = [{"prompt": " ".join(words(str(n), 8)), "max_tokens": 8 + n % 9, "ignore_eos": True} for n in range(60)]
    runs = {4: [], 8: [], "metrics": [], "timings": []}
    for kind in [*runs, *reversed(runs)]:
        server = started(*command, *["--metrics"] * (kind == "metrics"))
        runs[kind].append(feed(rows, [server], *["--concurrency", kind] * isinstance(kind, int)))
    by_metrics, by_timings = runs.pop("metrics"), runs.pop("timings")
    show("llama.cpp", runs, by_metrics, by_timings)


if __name__ == "__main__":
    print("| Servers | Best fixed | With metrics | Without |\n|---|---|---|---|")
    if "--" in sys.argv:
        on_llama_cpp(sys.argv[sys.argv.index("--") + 1 :])
    else:
        with ThreadPoolExecutor(len(SCRIPTED)) as pool:  # a scripted server mostly sleeps
            list(pool.map(on_scripted, SCRIPTED))
