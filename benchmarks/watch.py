"""What `perwatt watch` costs, and how its drift behaves over a day: `python -m benchmarks.watch cpu|week|day`.

The GPUs are the stand-in library's or the simulator's, and the engines are scripted or simulated.
"""

import ctypes
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from perwatt import api
from perwatt.engines.address import free_port
from perwatt.records.gpu import GpuSample
from perwatt.records.load import Stretch
from perwatt.records.watch_status import Rates
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.watch.proved import Proved, proved_in
from perwatt.watch.series import series_of
from perwatt.watch.watcher import Round, Watcher
from tests.standins.nvml import StandIn, build
from tests.standins.server import Server, scripted
from tests.watch.rounds import GPU, PERIOD_S, WINDOW_S, rounds_of, scrape
from tests.watch.running import Watch

COUNT, DAY_S, STRETCH_S = 8, 86400, 900
ENERGY_READ_S = 0.0041  # on an H200
# A real vLLM's /metrics is about 60 kB, mostly of histograms.
BUCKETS = b"".join(
    b'vllm:other_seconds_bucket{engine="0",le="%d.0",model_name="qwen3-8b"} 1234.0\n' % n for n in range(800)
)


def cpu(folder, seconds=150):
    library = build(folder)
    os.environ |= {"LD_LIBRARY_PATH": str(library.parent), "STANDIN_NVML": str(folder / "gpus")}
    gpus = StandIn(ctypes.CDLL(library), folder / "gpus")
    for _ in range(COUNT):
        gpus.add(utilization_pct=90)
    plain = Server.metrics
    Server.metrics = lambda server: plain(server) + BUCKETS
    with ExitStack() as stack:
        urls = [word for _ in range(COUNT) for word in ("--url", stack.enter_context(scripted()).url)]
        port = free_port()
        command = [sys.executable, "-m", "perwatt", "watch", *urls, "--port", str(port)]
        watch = Watch(subprocess.Popen(command, stdout=subprocess.DEVNULL), f"http://127.0.0.1:{port}/metrics")
        stack.callback(watch.process.terminate)
        time.sleep(35)  # past the imports of the first diagnosis
        process = psutil.Process(watch.process.pid)
        before = sum(process.cpu_times()[:2])
        for _ in range(seconds // 15):
            time.sleep(15)
            assert watch.figures()["gpu_up"] == COUNT
        share = (sum(process.cpu_times()[:2]) - before) / seconds
    driver = COUNT * ENERGY_READ_S / (2 * PERIOD_S)  # So many counters are read every other round.
    print(f"{share:.2%} of a core, and up to {driver:.2%} more if a real driver spins through its reads")


def week(_):
    level = Rates(seconds=60, power_w=100, prompt_tokens_per_s=900, output_tokens_per_s=300, prompt_tokens=90)
    gpus, names = [replace(GPU, uuid=f"GPU-{n}", index=n) for n in range(COUNT)], list(map(str, range(COUNT)))
    watcher = Watcher(gpus, names, PERIOD_S, WINDOW_S, Proved(levels=[level], baseline=[level], gpus=1))
    for t_s in range(0, 7 * DAY_S + 1, int(PERIOD_S)):
        sample = GpuSample(t_s=t_s, energy_j=100.0 * t_s, power_w=100, utilization_pct=90, sm_clock_mhz=1695)
        up_s = t_s % 40_000  # Engines restart.
        scrapes = {name: scrape(300 * up_s, t_s, prompt_tokens=900 * up_s, finished=10 * up_s) for name in names}
        status = watcher.add(Round(t_s=t_s, gpus=gpus, samples={c.uuid: sample for c in gpus}, scrapes=scrapes))
        if t_s % 600 == 0:
            list(series_of(status))
        if t_s % DAY_S == 0 and t_s:
            print(f"day {t_s // DAY_S}: {psutil.Process().memory_info().rss / 2**20:.1f} MB", flush=True)


def day(folder):
    """The study sees one day, and the watch another with the same habits."""
    study = {
        "engine": {"simulate": "h200", "model": "qwen3-8b"},
        "workload": {"chat": {"trace": _trace(folder, 1), "slo": {"tpot_p95": "26ms", "e2e_p95": "none"}}},
        "knobs": {"pace.tpot": ["25ms"]},
        "gpu_control": False,
    }
    result = api.tune(study, out=folder / "result")
    print(result.verdict, result.best.settings, [level.name for level in result.levels], flush=True)
    proved, rig = proved_in(folder / "result"), SimulatedRig(study_of(study))
    load, next_day, doubled = study_of(study).load, _trace(folder, 2), _trace(folder, 2, prompts=2)

    def play(trace, start_s, settings=result.best.settings):
        rig.apply(settings)
        request_class = replace(
            load.classes["chat"], trace=trace, stretch=Stretch(start_s=start_s, end_s=start_s + STRETCH_S)
        )
        return rig.run(replace(load, classes={"chat": request_class}, duration_s=STRETCH_S, warmup_s=20, wraps=True))

    def statuses(runs):
        watcher = Watcher(rig.facts.gpus, ["e"], PERIOD_S, WINDOW_S, proved)
        return (watcher.add(each) for each in rounds_of(runs))

    compared, raised, rounds = {}, {}, 0
    for status in statuses(play(next_day, start_s) for start_s in range(0, DAY_S - STRETCH_S + 1, STRETCH_S)):
        rounds += 1
        for each in status.drift:
            compared[each.figure] = compared.get(each.figure, 0) + 1
            raised[each.figure] = raised.get(each.figure, 0) + each.drifted
    print({figure: f"raised in {raised[figure]} of {count}" for figure, count in compared.items()}, f"{rounds} rounds")
    saved, spent = status.estimated_saved_joules, status.gpus[0].joules
    print(f"estimated saving {saved / (saved + spent):.1%}, and the study's gain {result.gain.estimate:.1%}")
    for hour in (3, 9, 15):
        start_s = hour * 3600
        changes = {"prompt_tokens": play(doubled, start_s), "pace": play(next_day, start_s, {})}
        for figure, changed in changes.items():
            seen = statuses([play(next_day, start_s - STRETCH_S), changed])
            at_s = next((s.elapsed_s for s in seen if any(d.drifted and d.figure == figure for d in s.drift)), math.inf)
            print(f"at {hour}:00, {figure} is raised after {at_s - STRETCH_S:.0f} s")


def _trace(folder, seed, prompts=1):
    """From 0.3 requests a second at 3:00 to 3 at 15:00, with lengths that vary by about their mean."""
    chance = np.random.default_rng(seed)
    times = np.sort(chance.uniform(0, DAY_S, 3 * DAY_S))
    times = times[chance.uniform(0, 3, len(times)) < 1.65 - 1.35 * np.cos((times / 3600 - 3) / 24 * 2 * np.pi)]
    lengths = [np.clip(chance.lognormal(math.log(median), 0.8, len(times)), 4, 8000) for median in (450, 90)]
    path = folder / f"day-{seed}-{prompts}.csv"
    rows = np.c_[times - times[0], prompts * lengths[0], lengths[1]]
    np.savetxt(path, rows, "%.3f,%d,%d", header="time_s,prompt_tokens,output_tokens", comments="")
    return str(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"cpu": cpu, "week": week, "day": day}[sys.argv[1]](Path(scratch))
