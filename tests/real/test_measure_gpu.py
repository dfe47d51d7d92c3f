"""`make measure-gpu`, on the CPU engine and a stand-in GPU that draws power while the engine computes."""

import json

import pytest

from benchmarks import measure_gpu
from tests.standins.busy_meter import IDLE_W, busy_meter

pytestmark = pytest.mark.engines
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def test_it_prints_the_four_rows_and_only_reads_the_gpu(vllm_command, nvml, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    load = "--rate 0.5 --prompt-tokens 40 --output-tokens 10 --warmup 6s --duration 8s --pace 600ms"
    with busy_meter(nvml) as meter:
        measure_gpu.main([*load.split(), "--speculation", json.dumps(NGRAM), "--", *vllm_command])
    table = capsys.readouterr().out
    print(table)
    rows = {cells[0]: cells for line in table.splitlines() if len(cells := line.strip("| ").split(" | ")) == 8}
    assert list(rows) == ["Setting", "stock", "paced", "speculation", "speculation, paced back"]
    assert float(rows["paced"][6].removesuffix(" ms")) == pytest.approx(600, rel=0.1)
    stock_w, paced_w = (int(rows[name][2].removesuffix(" W")) for name in ("stock", "paced"))
    assert stock_w > paced_w > IDLE_W
    assert meter.gpu.calls == []
