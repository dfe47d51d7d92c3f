"""What the governor costs, and what a kill leaves behind: `python -m benchmarks.govern cpu|week|kills`.

The GPUs are the stand-in library's, and the servers are made of formulas.
"""

import ctypes
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.watch import BUCKETS, COUNT, DAY_S, ENERGY_READ_S
from perwatt.govern.governor import Governor
from perwatt.govern.limits import Limits
from perwatt.govern.plan import Plan
from perwatt.govern.policy import Clocks, Policy
from perwatt.govern.tally import Tally
from tests.govern.plant import LOWEST_MHZ, TOP_MHZ, Plant, served
from tests.govern.running import SLO, governing
from tests.standins.nvml import StandIn, build
from tests.waiting import wait_until

PERIOD_S, KILLS = 5, 30


def stand_in_gpus(folder, count):
    library = build(folder)
    os.environ |= {"LD_LIBRARY_PATH": str(folder), "STANDIN_NVML": str(folder / "gpus")}
    os.environ["PERWATT_STATE_DIR"] = str(folder / "state")
    nvml = StandIn(ctypes.CDLL(library), folder / "gpus")
    return [nvml.add() for _ in range(count)]


def cpu(folder, seconds=150):
    """Eight replicas at 8 requests/s each, at flat latency with clock control, which is the most work."""
    with ExitStack() as stack:
        flags = ["--gpu-control", "--seed", "1"]
        for gpu in stand_in_gpus(folder, COUNT):
            server = stack.enter_context(served(folder / f"{gpu.index}.json", gpu, rate=8, padding=BUCKETS.decode()))
            flags += ["--url", server.url, "--control", server.control, "--gpus", gpu.uuid]
        governor = stack.enter_context(governing(folder, *flags))
        time.sleep(35)  # past the imports of the first diagnosis
        processes = [parent := psutil.Process(governor.process.pid), *parent.children()]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        for _ in range(seconds // 15):
            time.sleep(15)
            assert governor.figures()["gpu_up"] == COUNT
        share = (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds
        megabytes = [round(each.memory_info().rss / 1e6) for each in processes]
        governor.process.terminate()
        governor.process.wait()
    driver = COUNT * ENERGY_READ_S / (2 * PERIOD_S)
    print(
        f"{share:.2%} of a core, and up to {driver:.2%} more if a real driver spins through its reads; {megabytes} MB"
    )


def week(_):
    plan = Plan(seed=0, block_s=600, holdout=0.1, limits=Limits(), gpu_control=True, replicas=1, gpus=1)
    policy, plant, joules = Policy(plan.limits, Clocks(LOWEST_MHZ, TOP_MHZ), plan.window_s), Plant(), 0.0
    governor = Governor(tally := Tally(plan), [policy], lambda _: tally.result(None, []))
    for t_s in range(0, 7 * DAY_S + 1, PERIOD_S):
        plant.rate = 0.2 + 1.5 * abs(t_s % DAY_S / DAY_S - 0.5)
        reading = plant.reading(policy.setting, PERIOD_S)
        governor.step(t_s, [reading], joules := joules + PERIOD_S * plant.watts)
        if t_s and t_s % DAY_S == 0:
            print(f"day {t_s // DAY_S}: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)
    print(tally.result(None, []).verdict, tally.proof.gain())


def kills(folder):
    """SIGKILL at a random moment, to the governor or to its whole process group. Nobody runs `restore`."""
    gpus, chance, waits_s, lowered = stand_in_gpus(folder, 2), random.Random(0), [], 0
    for number in range(KILLS):
        (own := folder / str(number)).mkdir()
        with served(own / "pace.json", rate=0 if number % 5 == 0 else 100) as server:
            flags = ["--url", server.url, "--control", server.control, "--gpus", ",".join(gpu.uuid for gpu in gpus)]
            with governing(own, *flags, "--gpu-control", *SLO, "--holdout", "0", "--block", "3s") as governor:
                time.sleep(chance.uniform(0, 4) + (0 if server.plant.rate else 10))
                lowered += any(gpu.state[1] for gpu in gpus)
                (os.killpg if number % 2 else os.kill)(governor.process.pid, signal.SIGKILL)
            killed_s = time.monotonic()
            wait_until(lambda: all(gpu.state == (140, 0) for gpu in gpus) and not list(folder.glob("state/*.json")))
            waits_s.append(time.monotonic() - killed_s)
    print(
        f"All {KILLS} kills, {lowered} of them at a lowered clock, left the GPUs as found within {max(waits_s):.1f} s."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"cpu": cpu, "week": week, "kills": kills}[sys.argv[1]](Path(name))
