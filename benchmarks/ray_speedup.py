"""The time of one whole study of scripted engines, confirmation included, on one Ray node and on two.

python -m tests.isolated python -m benchmarks.ray_speedup
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.standins import engine
from tests.standins.cluster import ADDRESSES, ray_cluster

# 128 settings, of which one is a gain.
SLOTS = [*range(1, 128), 256]
# The prompts are short and the tokens slow, so that two lanes do not compete for this machine's cores.
STUDY = [
    "--prompt-tokens",
    "16",
    "--goal",
    "throughput",
    "--concurrency",
    "256",
    "--duration",
    "1.5s",
    "--warmup",
    "0",
    "--output-tokens",
    "5",
]
ENGINE = ["vllm", "serve", "M", "--max-num-seqs", "128", "--token-s", "0.1"]


def timed_study(address: str, folder: Path) -> float:
    knob = f"engine.max-num-seqs={','.join(map(str, SLOTS))}"
    words = [
        sys.executable,
        "-m",
        "perwatt",
        "tune",
        "--json",
        "--ray",
        address,
        "--out",
        folder,
        *STUDY,
        "--knob",
        knob,
    ]
    began = time.monotonic()
    done = subprocess.run([*words, "--", *ENGINE], capture_output=True, check=True)
    seconds, result = time.monotonic() - began, json.loads(done.stdout)
    runs = dict(Counter(json.loads(path.read_text())["stage"] for path in folder.glob("journal/*/*-measured.json")))
    print(f"{folder.name}: {seconds:.0f} s, runs {runs}, {result['verdict']} with {result['best']['settings']}")
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PATH"] = f"{engine.install(Path(scratch, 'bin'))}{os.pathsep}{os.environ['PATH']}"
        os.environ["PERWATT_STATE_DIR"] = f"{scratch}/state"
        with ray_cluster(envs=[{}]) as cluster:
            one = timed_study(cluster.address, Path(scratch, "one node"))
            cluster.start(ADDRESSES[1])
            two = timed_study(cluster.address, Path(scratch, "two nodes"))
    print(f"Two nodes are {one / two:.2f} times faster. The target is 1.7.")


if __name__ == "__main__":
    main()
