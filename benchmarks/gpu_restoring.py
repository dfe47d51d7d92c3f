"""Ends `perwatt tune` at random moments, and looks at what is left: `python -m benchmarks.gpu_restoring [ROUNDS]`.

The GPUs and the engine are stand-ins. `--gpus` names the stand-in's UUIDs, so no real GPU can be reached.
"""

import ctypes
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.standins import engine
from tests.standins.nvml import StandIn, build
from tests.waiting import gone

PERWATT = [sys.executable, "-m", "perwatt"]
STUDY = "--duration 0.3s --warmup 0 --output-tokens 8 --knob gpu.power-limit=120,100 --knob gpu.clock=1200"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *[signal.SIGKILL] * 4]
FOUND = [(140, 0)] * 2


def one_round(folder, library, number, chance):
    """Whether a GPU was changed when the signal came, and whether all was as found in the end."""
    standin, programs = StandIn(ctypes.CDLL(library), folder / "gpus"), engine.install(folder / "bin")
    gpus = [standin.add(draw_w=200) for _ in FOUND]
    env = os.environ | {
        "LD_LIBRARY_PATH": str(library.parent),
        "STANDIN_NVML": str(folder / "gpus"),
        "PERWATT_STATE_DIR": str(folder / "state"),
    }
    uuids = ",".join(gpu.uuid for gpu in gpus)
    command = [
        *PERWATT,
        "tune",
        *STUDY.split(),
        "--gpus",
        uuids,
        "--out",
        folder / "out",
        "--",
        programs / "vllm",
        "serve",
        "M",
    ]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as tune:
        while not gpus[0].calls and tune.poll() is None:
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 8))
        changed = [gpu.state for gpu in gpus] != FOUND
        tune.send_signal(number)
    if number == signal.SIGKILL:
        subprocess.run([*PERWATT, "restore"], env=env, stdout=subprocess.DEVNULL, check=True)
    ended = all(gone(start["pid"]) and gone(start["child"]) for start in engine.starts(programs))
    clean = ended and [gpu.state for gpu in gpus] == FOUND and not list(folder.glob("state/*.json"))
    return changed, clean and tune.returncode == (-number if number == signal.SIGKILL else 130)


def main(rounds):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, perwatt would rightly ignore it
    chance, counts = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as name:
        library = build(Path(name))
        for turn in range(rounds):
            number = SIGNALS[turn % len(SIGNALS)]
            changed, clean = one_round(Path(name, str(turn)), library, number, chance)
            counts.update({(number, "sent"): 1, (number, "changed"): changed, (number, "clean"): clean})
    for number in dict.fromkeys(SIGNALS):
        sent, changed, clean = (counts[number, what] for what in ("sent", "changed", "clean"))
        print(f"{number.name}: {sent} sent, {changed} while a GPU was changed, {clean} left all as found")
    return any(counts[number, "sent"] != counts[number, "clean"] for number in SIGNALS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 32))
