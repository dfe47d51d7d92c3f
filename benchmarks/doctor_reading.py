"""The time and memory that `perwatt doctor` takes over a day of one-second samples from 8 GPUs.

python benchmarks/doctor_reading.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

SECONDS, GPUS = 86_400, 8
MOST_S, MOST_MB = 10, 300
# The least that any Python reader does, to show how fast this machine is.
BARE = "import sys\nfor line in open(sys.argv[1]): line.split(',' if ',' in line else None)"


def readings():
    chance, start = random.Random(0), datetime(2026, 3, 2)
    for second in range(SECONDS):
        for gpu in range(GPUS):
            when = start + timedelta(seconds=second, milliseconds=4 * gpu)
            yield (
                when,
                gpu,
                chance.uniform(250, 600),
                chance.randint(55, 75),
                chance.randint(85, 100),
                chance.randint(20, 70),
            )


def dmon():
    for when, gpu, watts, heat, busy, memory in readings():
        if gpu == 0 and when.second == 0:
            yield "#Date       Time        gpu    pwr  gtemp  mtemp     sm    mem    enc    dec   mclk   pclk"
            yield "#YYYYMMDD   HH:MM:SS    Idx      W      C      C      %      %      %      %    MHz    MHz"
        yield f" {when:%Y%m%d   %H:%M:%S}{gpu:7}{watts:7.0f}{heat:7}{heat:7}{busy:7}{memory:7}  0  0  2619  1980"


def query_gpu():
    yield (
        "timestamp, index, name, power.draw [W], power.limit [W], temperature.gpu, utilization.gpu [%], "
        "utilization.memory [%], memory.used [MiB], clocks.current.sm [MHz], clocks_event_reasons.active"
    )
    for when, gpu, watts, heat, busy, memory in readings():
        yield (
            f"{when.isoformat(' ', 'milliseconds').replace('-', '/')}, {gpu}, NVIDIA H100 80GB HBM3, {watts:.2f} W, "
            f"700.00 W, {heat}, {busy} %, {memory} %, {74000 + memory} MiB, 1980 MHz, 0x0000000000000000"
        )


def power_log():
    yield "time,gpu,power_w,temp_c,util,sm_mhz"
    for when, gpu, watts, heat, busy, _ in readings():
        yield f"{when.timestamp():.3f},{gpu},{watts:.3f},{heat},{busy},1980"


def measured(*arguments):
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        peak_kb = os.wait4(process.pid, 0)[2].ru_maxrss
    return output, time.perf_counter() - began, peak_kb * 1024 / 1e6


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for lines in (dmon, query_gpu, power_log):
            path = Path(folder, lines.__name__)
            with path.open("w") as file:
                file.writelines(f"{line}\n" for line in lines())
            output, seconds, peak_mb = measured("-m", "perwatt", "doctor", path, "--json")
            assert [gpu["readings"] for gpu in json.loads(output)["gpus"]] == [SECONDS] * GPUS
            bare_s = measured("-c", BARE, path)[1]
            print(
                f"{path.name:10} {path.stat().st_size / 1e6:3.0f} MB file: {seconds:.1f} s, {peak_mb:.0f} MB, "
                f"{seconds / bare_s:.1f} times a loop that only splits the lines"
            )
            missed |= seconds >= MOST_S or peak_mb >= MOST_MB
    sys.exit(missed)


if __name__ == "__main__":
    main()
