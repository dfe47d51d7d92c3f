"""The CPU time and memory that `tune --dry-run` takes to read a week's trace and plan its levels.

python -m benchmarks.day_planning
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WEEK_S = 7 * 86400
PIECES = 100


def write_week(path, rows):
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("timestamp,prompt_tokens,output_tokens\n")
        for piece in range(PIECES):
            evenly_s = np.sort(random.uniform(piece, piece + 1, rows // PIECES)) * WEEK_S / PIECES
            times = evenly_s + 0.8 * np.sin(evenly_s * 2 * np.pi / 86400) * 86400 / (2 * np.pi)  # a daily wave
            lengths = (random.integers(1, most, len(times)).tolist() for most in (2000, 400))
            file.writelines(map("{:.3f},{},{}\n".format, times.tolist(), *lengths))


def plan(path):
    words = ["tune", "--simulate", "h100-sxm", "--model", "qwen3-8b", "--trace", path, "--dry-run"]
    with subprocess.Popen([sys.executable, "-m", "perwatt", *words], stdout=subprocess.PIPE, text=True) as process:
        assert "played as these levels" in process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (200_000, 2_000_000):
            write_week(path := Path(folder, "week.csv"), rows)
            figures.append(plan(path))
            print("{:,} rows: {:.1f} s of CPU, {:.0f} MB".format(rows, *figures[-1]), flush=True)
    print("Ten times the rows: {:.1f} times the CPU, {:.1f} times the memory".format(*np.divide(*figures[::-1])))


if __name__ == "__main__":
    main()
