"""The CPU and memory of `perwatt feed` on many short requests, its start and its check of the file included.

python -m benchmarks.feed_cost --lines 1000000
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.loopback import scripted


def measure(name, requests, url, out, processes):
    command = [sys.executable, "-m", "perwatt", "feed", requests, "--url", url, "--out", out, "--json"]
    command.append(f"--processes={processes}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        own, family, cpu_s, peak = psutil.Process(job.pid), [], {}, 0
        while job.poll() is None:
            with suppress(psutil.Error):
                family = family if len(family) == processes else [own, *own.children()]
                cpu_s |= {process.pid: sum(process.cpu_times()[:2]) for process in family}
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.05)
        result = json.load(job.stdout)
    sent = result["requests"]["ok"]
    assert result["rows_ok"] == result["requests"]["total"]
    rates = [f"{sent / seconds:,.0f}" for seconds in (sum(cpu_s.values()), cpu_s[job.pid], result["duration_s"])]
    print(f"| {name} | {sent:,} | {' | '.join(rates)} | {peak / 1e6:.0f} MB |", flush=True)


def write_requests(path, lines):
    body = {"model": "scripted", "messages": [{"role": "user", "content": "the " * 16}], "max_tokens": 8}
    rest = json.dumps({"method": "POST", "url": "/v1/chat/completions", "body": body})[1:]
    with path.open("w") as file:
        file.writelines(f'{{"custom_id": "request-{n}", {rest}\n' for n in range(lines))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines
    print("| Job | Sent | A CPU-second | Of the main process | A second | Peak RSS |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, scripted("--slots", 256, "--ttft-s", 0.005) as server:
        requests, out = write_requests(Path(folder, "requests.jsonl"), lines), Path(folder, "out.jsonl")
        measure("one process", requests, server.url, out, 1)
        with out.open("r+b") as file:
            file.truncate(out.stat().st_size * 9 // 10)
        measure("resumed at 90%", requests, server.url, out, 1)
        out.unlink()
        measure("three processes", write_requests(requests, lines // 4), server.url, out, 3)


if __name__ == "__main__":
    main()
