"""GPUs through the command itself: the stand-in library, under a stand-in engine or a scripted server."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from pytest import approx

from tests.standins.engine import starts
from tests.standins.nvml import NO_PERMISSION
from tests.standins.server import GENERATING, scripted
from tests.waiting import gone, wait_until

FOUND = (140, 0)
LOAD = ("--concurrency", 2, "--prompt-tokens", 16, "--output-tokens", 8, "--warmup", 0)
BOTH = ("--set", "gpu.power-limit=110", "--set", "gpu.clock=1200")


@pytest.fixture
def server():
    with scripted(token_s=0.01, metrics=False) as running:
        yield running


def engine_on(gpu, standins):
    """The stand-in vLLM, made to show on a GPU as a real one does."""
    program = standins / "vllm"
    program.write_text(program.read_text().replace("exec ", f"echo $$ 20000 >> '{gpu.folder}/processes'\nexec "))
    return "--", "vllm", "serve", "M"


@contextmanager
def holding(gpu, tmp_path, *args):
    """A bench that has set both knobs on the GPU, and goes on."""
    command = [sys.executable, "-m", "perwatt", "bench", "--duration", "90s", *BOTH, *map(str, (*LOAD, *args))]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: gpu.state == (110, 1200) or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            process.kill()


def test_bench_caps_and_charges_only_the_gpu_of_the_server_at_the_url(nvml, server, perwatt):
    others, own = nvml.add(), nvml.add(draw_w=200)
    others.carry(5_000_000), others.set(utilization_pct=100), own.carry(os.getpid())
    args = ("--duration", "2s", "--set", "gpu.power-limit=120", "--price-per-kwh", 0.36, "--json")
    result = json.loads(perwatt("bench", "--url", server.url, *LOAD, *args).stdout)
    energy, (gpu,) = result["energy"], result["gpus"]
    assert (energy["source"], energy["joules"]) == ("counter", approx(240, rel=0.02))
    assert energy["joules_per_output_token"] == approx(240 / result["output_tokens"], rel=0.03)
    assert energy["cost_per_million_output_tokens"] == approx(energy["joules_per_output_token"] / 10)
    assert (gpu["uuid"], gpu["power_limit_w"], result["goal"]) == (own.uuid, 120, "energy")
    assert (own.state, others.calls) == (FOUND, [])


def test_a_second_perwatt_is_refused_and_a_hang_up_restores_the_gpu(nvml, server, perwatt, tmp_path):
    gpu = nvml.add()
    with holding(gpu, tmp_path, "--url", server.url) as first:
        second = perwatt("bench", "--url", server.url, "--set", "gpu.power-limit=130", "--allow-live")
        assert (second.returncode, "Another perwatt controls GPU 0" in second.stderr) == (2, True)
        assert gpu.state == (110, 1200)
        first.send_signal(signal.SIGHUP)
        assert (first.wait(60), gpu.state) == (130, FOUND)
        assert "replaces any clock lock" in first.stderr.read()


def test_after_a_kill_restore_puts_the_gpu_back_and_ends_the_engine(nvml, standins, perwatt, tmp_path):
    spare, gpu = nvml.add(), nvml.add()
    with holding(gpu, tmp_path, *engine_on(gpu, standins)) as process:
        process.kill()
    assert (gpu.state, spare.state) == ((110, 1200), FOUND)
    restored = perwatt("restore")
    assert (restored.returncode, gpu.state, "back to 140 W" in restored.stdout) == (0, FOUND, True)
    assert gone(starts(standins)[0]["pid"])


def test_without_permission_nothing_is_started(nvml, standins, perwatt):
    done = perwatt("bench", *BOTH, *engine_on(nvml.add(setter_error=NO_PERMISSION), standins))
    assert (done.returncode, "no permission" in done.stderr, starts(standins)) == (2, True, [])


def test_a_busy_gpu_gets_no_knob_and_its_server_no_request(nvml, server, perwatt):
    gpu = nvml.add(utilization_pct=60)
    done = perwatt("bench", "--url", server.url, *BOTH)
    assert (done.returncode, "--allow-live" in done.stderr, gpu.calls) == (2, True, [])
    assert [seen for seen in server.requests if seen.path in GENERATING] == []
