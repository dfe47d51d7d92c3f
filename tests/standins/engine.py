"""A stand-in for an engine's program: it takes the engine's flags, and can fail in the ways that engines do.

`install(folder)` writes `vllm`, `llama-server`, `sglang` and `docker` there. Each start adds a line to
`starts.jsonl` in that folder. `--fault` picks a failure; `--token-s` and `--ttft-s` set the speed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEEN = ("CUDA_", "OMP_", "KNOB_", "RAY_NODE", "PERWATT_PACE")  # the variables that a start records
OWNED_BY = {"vllm": "vllm", "llama-server": "llamacpp", "sglang": "sglang"}


def install(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*OWNED_BY, "docker"):
        module = "docker" if name == "docker" else f"engine {name}"
        (folder / name).write_text(
            f"#!/bin/sh\nexport STANDINS='{folder}' PYTHONPATH='{ROOT}'\n"
            f"exec '{sys.executable}' -m tests.standins.{module} \"$@\"\n"
        )
        (folder / name).chmod(0o755)
    return folder


def starts(folder: Path) -> list[dict]:
    path = folder / "starts.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def parse(program):
    parser = argparse.ArgumentParser(prog=program, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--max-num-seqs", "--parallel", "-np", "--max-running-requests", type=int, default=64)
    parser.add_argument("--scheduling-policy", choices=["fcfs", "priority"], default="fcfs")
    parser.add_argument("--api-key", default="")
    parser.add_argument("--token-s", type=float, default=0.002)
    parser.add_argument("--ttft-s", type=float, default=0.002)
    parser.add_argument("--fault", default=os.environ.get("FAULT"))
    for flag in ("--seed", "--model", "-m", "--model-path", "--tensor-parallel-size", "--gpu-memory-utilization"):
        parser.add_argument(flag)
    parser.add_argument("--scheduler-cls")
    parser.add_argument("--shutdown-timeout")
    for flag in ("--metrics", "--enable-metrics"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_known_args(sys.argv[2:])[0] if "ANY_FLAG" in os.environ else parser.parse_args(sys.argv[2:])


def script_for(fault):
    from tests.standins.server import GENERATING, Fault

    served = 0

    def script(seen):
        nonlocal served
        served += seen.path in GENERATING
        if seen.path not in GENERATING:
            return None
        if fault == "refuse-requests":
            return Fault(status=500, body="the kernel is missing")
        if (fault == "die-on-request" or (fault == "die-under-load" and served > 12)) and served:
            print("Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory.", flush=True)
            os._exit(1)
        return Fault(stall_after=0) if fault == "freeze-under-load" and served > 12 else None

    return script


def main():
    program = sys.argv[1]
    # Like vLLM's EngineCore, a child that outlives a parent which is killed alone; this one also leaves the session.
    contained = "PUBLISHED_PORT" in os.environ
    child = subprocess.Popen(["sleep", "300"], start_new_session=not contained, stdout=subprocess.DEVNULL)
    start = {"args": sys.argv[2:], "pid": os.getpid(), "child": child.pid, "uid": os.getuid()}
    seen = {name: value for name, value in os.environ.items() if name.startswith(SEEN)}
    with Path(os.environ["STANDINS"], "starts.jsonl").open("a") as file:
        file.write(json.dumps(start | {"env": seen}) + "\n")
    signal.signal(signal.SIGTERM, lambda *_: (child.kill(), os._exit(0)))
    args = parse(program)
    print(f"INFO non-default args: {vars(args)}", flush=True)
    if args.fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if args.fault == "hang":
        time.sleep(300)

    from tests.standins.server import serve

    serve(
        "127.0.0.1",
        int(os.environ.get("PUBLISHED_PORT", args.port)),
        owned_by=OWNED_BY[program],
        slots=args.max_num_seqs,
        priority=args.scheduling_policy == "priority",
        api_key=args.api_key,
        token_s=args.token_s * float(os.environ.get("SLOWER", 1)),
        ttft_s=args.ttft_s,
        script=script_for(args.fault),
    )


if __name__ == "__main__":
    main()
