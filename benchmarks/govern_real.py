"""The governor beside a real engine on the CPU, with a stand-in GPU that draws power while the engine computes.

    python -m benchmarks.govern_real vllm [kill]
    python -m tests.isolated python -m benchmarks.govern_real sglang [kill]

Steady traffic runs for five short pairs of blocks. A second governor is then killed while it paces the server.
"""

import ctypes
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from perwatt.client.driver import run_load
from perwatt.client.metrics import scrape
from perwatt.client.server import probe
from perwatt.records.load import Load, RequestClass
from tests.govern.running import governing
from tests.real.installed import MODEL, program, running
from tests.real.streams import measure, one_request
from tests.standins.busy_meter import busy_meter
from tests.standins.nvml import StandIn, build
from tests.waiting import wait_until

SLO_S, BLOCK_S, WASHOUT_S, BLOCKS = 0.5, 15, 5, 10
FLAGS = {
    "vllm": "--max-model-len 4096 --enforce-eager",
    "sglang": "--device cpu --attention-backend torch_native --grammar-backend none --sleep-on-idle"
    " --max-total-tokens 8192 --enable-metrics",
}
TRAFFIC = RequestClass(rate=1.0, arrivals="constant", prompt_tokens=16, output_tokens=9)


def prove(server, flags, folder, meter):
    load = Load(classes={"main": TRAFFIC}, duration_s=BLOCKS * BLOCK_S + 10, warmup_s=0)
    with ThreadPoolExecutor() as pool:
        run, totals = pool.submit(run_load, server, load), []
        with governing(folder, *flags, "--block", f"{BLOCK_S}s", "--duration", f"{BLOCKS * BLOCK_S}s") as governor:
            began_s = time.monotonic()
            while governor.process.poll() is None:
                totals.append((time.monotonic() - began_s, meter.joules))
                time.sleep(0.1)
    result = json.loads((folder / "stdout").read_text())
    joules = [0.0, 0.0]
    for block in map(json.loads, (folder / "out" / "blocks.jsonl").read_text().splitlines()):
        edges_s = [block["number"] * BLOCK_S + WASHOUT_S, (block["number"] + 1) * BLOCK_S]
        joules[block["governed"]] += np.diff(np.interp(edges_s, *zip(*totals, strict=True)))[0] * block["whole"]
    tpots_s = [(r.last_token_s - r.first_token_s) / 8 for r in run.result().requests if r.status == "ok"]
    print(f"{result['verdict']}: {result['gain']}; the meter's own saving is {1 - joules[1] / joules[0]:.1%}")
    print(f"governed: {result['governed']}\nholdout: {result['holdout']}\nnotes: {result['notes']}")
    print(f"The client's TPOT has p25, p75 and p95 of {np.percentile(tpots_s, [25, 75, 95]).round(3)} s.", flush=True)


def kill(server, flags, folder):
    with governing(folder, *flags, "--holdout", "0") as governor:
        wait_until(lambda: time.sleep(0.5) or scrape(server.url)["0"].pace_s)
        paced_s = measure(server, main=one_request(9))["main"].tpot_s.p50
        governor.process.kill()
    killed_s = time.monotonic()
    wait_until(lambda: time.sleep(1) or not scrape(server.url)["0"].pace_s)
    after_s, own_s = time.monotonic() - killed_s, measure(server, main=one_request(9))["main"].tpot_s.p50
    print(f"TPOT was {paced_s:.3f} s at the SIGKILL. The pace ended {after_s:.0f} s later, and TPOT was {own_s:.3f} s.")


def main(engine, only=None):
    with tempfile.TemporaryDirectory() as name:
        library, control = build(folder := Path(name)), folder / "pace.json"
        os.environ |= {"LD_LIBRARY_PATH": name, "STANDIN_NVML": str(folder / "gpus"), "OMP_NUM_THREADS": "1"}
        os.environ |= {"PERWATT_STATE_DIR": str(folder / "state"), "XDG_DATA_HOME": name}
        pace = [sys.executable, "-m", "perwatt", "pace", "0", f"--control={control}", "--"]
        command = [*pace, program(engine, engine), "serve", MODEL, "--dtype", "float32", *FLAGS[engine].split()]
        with busy_meter(StandIn(ctypes.CDLL(library), folder / "gpus")) as meter, running(command, folder) as url:
            measure(server := probe(url), main=one_request(2))
            flags = ["--url", url, "--control", control, "--slo", f"ttft_p95=5s,tpot_p95={SLO_S}s,e2e_p95=none"]
            for part in ("proof", "kill"):
                (folder / part).mkdir()
            if only != "kill":
                prove(server, flags, folder / "proof", meter)
            kill(server, flags, folder / "kill")


if __name__ == "__main__":
    main(*sys.argv[1:])
