"""The share of a core that an engine spends on its control file and its pacing metrics, whatever the file holds.

    python -m benchmarks.pacing_control

It exits with 1 above 1%, or if the pace in force is ever neither the server's nor the file's.
"""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from perwatt.pace.loop import PacedLoop
from perwatt.pace.options import Options
from perwatt.pace.rule import Capacity
from perwatt.pace.startup import UPDATE_EVERY_S, Updater

SECONDS, OWN_S, ASKED_S = 3, 0.025, 0.04
VALID = json.dumps({"tpot_ms": ASKED_S * 1000, "expires": time.time() + 3600})


def replace_again_and_again(path, done):
    while not done.wait(0.001):
        path.with_suffix(".new").write_text(VALID)
        path.with_suffix(".new").replace(path)
        path.write_text(VALID)  # in place too, so that a read can find it empty


def huge(path, _done):
    path.touch()
    os.truncate(path, 10 << 30)


CASES = {
    "valid": lambda path, _: path.write_text(VALID),
    "missing": lambda path, _: None,
    "10 GB": huge,
    "malformed": lambda path, _: path.write_text("[" * 4000),
    "expired": lambda path, _: path.write_text('{"tpot_ms": 40, "expires": 1}'),
    "replaced all the time": replace_again_and_again,
}


def measure(prepare):
    with tempfile.TemporaryDirectory() as folder:
        path, done = Path(folder, "control.json"), threading.Event()
        writer = threading.Thread(target=prepare, args=(path, done))
        writer.start()
        loop = PacedLoop(Options(OWN_S, control_path=str(path)), Capacity(slots=256, kv_tokens=100_000))
        updater, paces_s = Updater(loop, 0), set()
        updater.open_files()
        began_s, cpu_s = time.monotonic(), time.thread_time()
        while time.monotonic() - began_s < SECONDS:
            time.sleep(UPDATE_EVERY_S)
            updater.update()
            paces_s.add(loop.period_s)
        done.set()
        writer.join()
        return (time.thread_time() - cpu_s) / (time.monotonic() - began_s), paces_s


if __name__ == "__main__":
    results = {name: measure(prepare) for name, prepare in CASES.items()}
    for name, (share, paces_s) in results.items():
        print(f"{name}: {share:.2%} of a core, paces of {sorted(paces_s)} s")
    sys.exit(any(share > 0.01 or paces_s - {OWN_S, ASKED_S} for share, paces_s in results.values()))
