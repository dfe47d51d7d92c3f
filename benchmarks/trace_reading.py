"""The CPU time and memory of reading a week's trace, beside Python's `csv` alone, and at a tenth of the rows.

python -m benchmarks.trace_reading [ROWS]
"""

import csv
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

from perwatt.workload.trace import read_trace

WEEK_S = 7 * 86400
START = datetime(2024, 5, 6)
HEADER = "timestamp,prompt_tokens,output_tokens\n"
FORMS = {
    "seconds": (HEADER, lambda at_s, size: f"{at_s:.3f},{size},{size // 5}\n"),
    "dates": (HEADER, lambda at_s, size: f"{START + timedelta(seconds=at_s)},{size},{size // 5}\n"),
    "JSON Lines": ("", lambda at_s, size: f'{{"ts": {at_s:.3f}, "isl": {size}, "osl": {size // 5}}}\n'),
}


def cost(path: Path, rows: int) -> tuple[float, float, float]:
    """The reader's CPU seconds and peak megabytes, and the seconds of merely splitting the lines."""
    began = time.process_time()
    assert len(read_trace(str(path))) == rows
    read = time.process_time()
    with path.open(newline="") as file:
        sum(map(len, csv.reader(file)))
    return read - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, time.process_time() - read


def main(most: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, (header, line) in FORMS.items():
            for rows in (most // 10, most):
                with (path := Path(folder, "trace")).open("w") as file:
                    file.write(header)
                    file.writelines(line(row * WEEK_S / rows, 10 + row * 7919 % 4000) for row in range(rows))
                with ProcessPoolExecutor(1) as fresh:
                    read_s, megabytes, split_s = fresh.submit(cost, path, rows).result()
                print(
                    f"{name:11}{rows:11,} rows {read_s:5.1f} s, {read_s / split_s:.1f} times csv's, {megabytes:.0f} MB"
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
