"""`tune` at flat latency on real vLLM, with no knob named and no SLO. Then its serve.sh is started and measured.

    python -m benchmarks.flat_latency_real --folder /tmp/flat-real [--hold-ttft]

vLLM runs on one CPU core. A stand-in GPU draws power in proportion to the engine's CPU time, so the saving is one of
computing and says nothing about a GPU's watts. The prompts ask for text that repeats, which ngram speculation guesses
well. Drafts are not free on a CPU, so a first token waits for a longer step: TTFT is shown, but not held.

It needs a quiet machine and about twenty minutes, and the same command resumes an interrupted study.
"""

import argparse
import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from perwatt import api
from perwatt.engines.address import free_port
from perwatt.records.settings import format_settings
from tests.real.installed import MODEL, program
from tests.standins.busy_meter import busy_meter
from tests.standins.nvml import StandIn, build
from tests.waiting import wait_until

WORDS = ["red", "green", "blue", "north", "south", "east", "cat", "dog", "bird"]
PORT_FILE = "port"


def study_in(folder, hold_ttft):
    lines = (" ".join(words * 8) for words in itertools.permutations(WORDS, 4))
    (prompts := folder / "prompts.txt").write_text("\n".join(itertools.islice(lines, 0, None, 7)))
    if not (folder / PORT_FILE).exists():  # A resumed study needs the same command.
        (folder / PORT_FILE).write_text(str(free_port()))
    flags = f"--dtype float32 --max-model-len 256 --enforce-eager --host 127.0.0.1 --port {port_in(folder)}"
    main = {"rate": 0.3, "arrivals": "constant", "prompts": str(prompts), "output_tokens": 64, "api": "completions"}
    return {
        "engine": {"command": [program("vllm", "vllm"), "serve", MODEL, *flags.split()]},
        "workload": {"main": main | {"fields": {"temperature": 0}, "slo": {} if hold_ttft else {"ttft_p95": "none"}}},
        "warmup": "10s",
        "duration": "25s",
        "budget": "20m",
    }


def port_in(folder):
    return (folder / PORT_FILE).read_text()


@contextmanager
def metered(folder):
    os.environ["OMP_NUM_THREADS"], os.environ["STANDIN_NVML"] = "1", str(folder / "gpus")
    shutil.rmtree(folder / "gpus", ignore_errors=True)
    with busy_meter(StandIn(ctypes.CDLL(build(folder)), folder / "gpus")):
        yield


@contextmanager
def serving(script, log):
    with log.open("w") as file:
        server = subprocess.Popen(["sh", script], stdout=file, stderr=file, start_new_session=True)
    try:
        wait_until(lambda: server.poll() is not None or "startup complete" in log.read_text(), 600)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def row(name, summary):
    p95s = ", ".join(f"{tail} {getattr(summary, f'{tail}_s').p95:.3f} s" for tail in ("ttft", "tpot", "e2e"))
    return f"{name}: {summary.energy.mean_power_w:.0f} W; p95 of {p95s}; tokens a step: {summary.tokens_per_step}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--hold-ttft", action="store_true", help="hold TTFT to the tolerance too")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if os.environ.get("LD_LIBRARY_PATH") != str(args.folder):  # The loader reads it only when a process starts.
        build(args.folder)
        words = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execve(sys.executable, words, os.environ | {"LD_LIBRARY_PATH": str(args.folder)})
    study = study_in(args.folder, args.hold_ttft)
    with metered(args.folder):
        result = api.tune(study, out=args.folder / "tune", progress=True)
        print(f"{result.verdict}: {format_settings(result.best.settings)}\n{result.reason}")
        print(row("baseline", result.baseline.summary), row("recipe", result.best.summary), sep="\n", flush=True)
        with serving(args.folder / "tune" / "recipe" / "serve.sh", args.folder / "serve.log"):
            served = study | {"engine": {"url": f"http://127.0.0.1:{port_in(args.folder)}"}, "gpus": ["0"], "seed": 99}
            shutil.rmtree(args.folder / "served", ignore_errors=True)
            print(row("serve.sh", api.bench(served, out=args.folder / "served")))


if __name__ == "__main__":
    main()
