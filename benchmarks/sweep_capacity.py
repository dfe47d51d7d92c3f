"""`perwatt sweep` on stand-in servers whose capacity is their slots over the time that a request holds one.

python -m benchmarks.sweep_capacity
"""

import tempfile
from pathlib import Path

from perwatt import api
from tests.standins.server import scripted

SERVERS = [(4, 0.2), (16, 0.4)]  # slots, and seconds a request


def main() -> None:
    for slots, hold_s in SERVERS:
        with scripted(slots=slots, ttft_s=hold_s, record=False) as server, tempfile.TemporaryDirectory() as folder:
            workload = {"main": {"prompt_tokens": 20, "output_tokens": 1, "slo": {"ttft_p95": "2s"}}}
            study = {"engine": {"url": server.url}, "workload": workload, "duration": "12s", "warmup": "1s"}
            found = api.sweep(study, out=Path(folder, "out")).capacity
        true = slots / hold_s
        print(f"{true:g} requests/s: found {found.rate_per_s:g} ({found.low:g} to {found.high:g}), ", end="")
        print(f"{found.rate_per_s / true:.2f} of it (target 0.9 to 1.1)")


if __name__ == "__main__":
    main()
