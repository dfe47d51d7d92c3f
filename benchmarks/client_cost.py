"""What a load generator costs, measured on its whole process tree against the scripted server on loopback.

    python benchmarks/client_cost.py cpu      CPU for each streamed chunk, beside the peers
    python benchmarks/client_cost.py tail     TTFT p99 and memory at 512 streams, beside a bare aiohttp loop
    python benchmarks/client_cost.py scale    time and memory for ten times the requests

The clients take turns within each round, and the figures are medians over the rounds. The exit status is 1 if a target
is missed. With --keep FILE, finished rounds are kept there, and a later call with more --rounds adds to them.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("PERWATT_PEERS", "~/.cache/perwatt-peers")).expanduser()
ENGINES = Path(os.environ.get("PERWATT_ENGINES", "~/.cache/perwatt-engines")).expanduser()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used, by the peers, from the local cache
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
LIMIT_S = 300

CLIENTS = {
    "perwatt": (
        [sys.executable, "-m", "perwatt"],
        "bench --url {url} --gpus none --concurrency {streams} --requests {requests} --prompt-tokens 32"
        " --output-tokens {tokens} --warmup 0 --json",
    ),
    "bare aiohttp": (
        [sys.executable, ROOT / "benchmarks/bare_client.py"],
        "{url} {model} {streams} {requests} {tokens}",
    ),
    "vllm bench serve": (
        [ENGINES / "vllm/bin/vllm"],
        "bench serve --backend openai-chat --endpoint /v1/chat/completions --base-url {url} --model {model}"
        " --tokenizer {tokenizer} --dataset-name random --random-input-len 32 --random-output-len {tokens}"
        " --max-concurrency {streams} --num-prompts {requests} --disable-tqdm",
    ),
    "AIPerf": (
        ["env", "-u", "HF_HUB_OFFLINE", PEERS / "aiperf/bin/aiperf"],  # offline, it takes no tokenizer from a folder
        "profile -m {model} --url {url} --endpoint-type chat --streaming --tokenizer {tokenizer}"
        " --isl 32 --osl {tokens} --concurrency {streams} --request-count {requests}"
        " --no-gpu-telemetry --no-server-metrics --ui none",
    ),
    "GuideLLM": (
        [PEERS / "guidellm/bin/guidellm"],
        "run --backend kind=openai_http,target={url},model={model} --profile kind=concurrent,streams={streams}"
        " --constraint kind=max_requests,count={requests} --tokenizer kind=hf_auto,model={tokenizer}"
        " --data kind=synthetic_text,prompt_tokens=32,output_tokens={tokens} --disable-progress",
    ),
}


@contextlib.contextmanager
def server(*options):
    command = [sys.executable, "-m", "tests.standins.server", "--model", MODEL, *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def tokens_served(url):
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return float(re.search(r"generation_tokens_total\S* (\S+)", reply.read().decode())[1])


def command_for(name, **values):
    program, arguments = CLIENTS[name]
    if "{tokenizer}" in arguments:
        from huggingface_hub import hf_hub_download

        values["tokenizer"] = Path(hf_hub_download(MODEL, "tokenizer.json", local_files_only=True)).parent
    return [*program, *(word.format(model=MODEL, **values) for word in arguments.split())]


def measure(name, url, streams, requests, tokens):
    command = command_for(name, url=url, streams=streams, requests=requests, tokens=tokens)
    served, began, cpu_s, memory = tokens_served(url), time.monotonic(), {}, 0
    with tempfile.TemporaryDirectory() as folder:
        out, errors = Path(folder, "stdout"), Path(folder, "stderr")
        with out.open("w") as stdout, errors.open("w") as stderr:
            process = psutil.Popen(command, cwd=folder, env=os.environ | OFFLINE, stdout=stdout, stderr=stderr)
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0] and time.monotonic() < began + LIMIT_S:
                with contextlib.suppress(psutil.Error):
                    tree = [process, *process.children(recursive=True)]
                    cpu_s |= {member: sum(member.cpu_times()[:2]) for member in tree}
                    memory = max(memory, sum(member.memory_full_info().pss for member in tree))
                time.sleep(0.2)
        finally:
            for member in cpu_s:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        chunks = tokens_served(url) - served
        if not ended[0] or ended[1] or chunks < requests * tokens:
            sys.exit(f"{name} failed after {chunks:.0f} tokens:\n{out.read_text()[-1500:]}{errors.read_text()[-1500:]}")
        result = json.loads(out.read_text()) if name in ("perwatt", "bare aiohttp") else None
    if result and result["output_tokens"] != requests * tokens:
        sys.exit(f"{name} counted {result['output_tokens']} tokens, not {requests * tokens}.")
    return {
        "chunks": chunks,
        # The kernel's total is exact, but leaves out children that nobody waited for.
        "cpu_s": max(ended[2].ru_utime + ended[2].ru_stime, sum(cpu_s.values())),
        "wall_s": time.monotonic() - began,
        "memory_mb": memory / 1e6,
        "ttft_p99_ms": result and result["ttft_s"]["p99"] * 1000,
    }


def cpu_round():
    """The slope between two sizes leaves out what it costs to start."""
    figures = {}
    with server("--ttft-s", "0.2", "--token-s", "0.01") as url:
        for name in CLIENTS:
            small, large = (measure(name, url, 256, requests, 256) for requests in (256, 1024))
            slope = (large["cpu_s"] - small["cpu_s"]) / (large["chunks"] - small["chunks"])
            figures[name] = {"cpu_s_per_100k_chunks": slope * 1e5, "memory_mb": large["memory_mb"]}
    return figures


def cpu_targets(medians):
    ours = medians["perwatt"]["cpu_s_per_100k_chunks"]
    limits = {"AIPerf": 1 / 3, "GuideLLM": 1 / 3, "vllm bench serve": 0.8, "bare aiohttp": 1.4}
    return [(f"CPU / {name}'s", ours / medians[name]["cpu_s_per_100k_chunks"], most) for name, most in limits.items()]


def tail_round():
    with server("--ttft-s", "0.2", "--token-s", "0.01") as url:
        runs = {name: measure(name, url, 512, 1024, 256) for name in ("perwatt", "bare aiohttp")}
    return {name: {key: run[key] for key in ("ttft_p99_ms", "memory_mb")} for name, run in runs.items()}


def tail_targets(medians):
    ours, bare = medians["perwatt"], medians["bare aiohttp"]
    return [("TTFT p99 / bare's", ours["ttft_p99_ms"] / bare["ttft_p99_ms"], 1.15), ("MB", ours["memory_mb"], 200)]


def scale_round():
    """The server answers at once, so the time is the client's own and not the wait for tokens."""
    with server() as url:
        runs = {f"{requests:,} requests": measure("perwatt", url, 64, requests, 4) for requests in (10_000, 100_000)}
    return {name: {key: run[key] for key in ("wall_s", "cpu_s", "memory_mb")} for name, run in runs.items()}


def scale_targets(medians):
    small, large = medians.values()
    return [(f"{key}, large / small", large[key] / small[key], 10) for key in small]


def main():
    parts = {"cpu": (cpu_round, cpu_targets), "tail": (tail_round, tail_targets), "scale": (scale_round, scale_targets)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="FILE")
    options = parser.parse_args()
    one_round, targets_of = parts[options.part]
    rounds = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else []
    while len(rounds) < options.rounds:
        rounds.append(one_round())
        if options.keep:
            options.keep.write_text(json.dumps(rounds))
    medians = {}
    for name, keys in rounds[0].items():
        series = {key: [figures[name][key] for figures in rounds] for key in keys}
        medians[name] = {key: statistics.median(values) for key, values in series.items()}
        shown = [f"{key} {medians[name][key]:.4g} ({min(v):.4g} to {max(v):.4g})" for key, v in series.items()]
        print(f"{name:18}", "   ".join(shown))
    targets = targets_of(medians)
    for what, value, most in targets:
        print(f"{what}: {value:.3g}, at most {most:.3g}: {'met' if value <= most else 'MISSED'}")
    sys.exit(any(value > most for _, value, most in targets))


if __name__ == "__main__":
    main()
