import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from perwatt.doctor import live
from perwatt.doctor.live import NearGpus
from perwatt.doctor.processes import CpuWatch, engines_among
from perwatt.records.errors import InputError
from tests.doctor.pastes import (
    ask,
    codes,
    problems,
    ruled_out,
    write,
)
from tests.standins.server import scripted


def watch(server, **question):
    return ask(urls=[server.url], duration_s=0.05, **question)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_without_a_probe_it_only_reads(nvml):
    gpu = nvml.add(draw_w=60)
    with scripted() as server:
        diagnosis = watch(server)
    assert {seen.method for seen in server.requests} <= {"GET"} and gpu.calls == []
    assert (diagnosis.gpus[0].power_w, diagnosis.engines[0].running) == (60, 0)
    assert diagnosis.verdict.startswith("All is well at rest")


def test_a_gpu_that_is_busy_while_the_engine_is_idle(nvml):
    nvml.add(utilization_pct=95, draw_w=60)
    with scripted() as server:
        assert "busy-wait" in codes(watch(server))


def test_a_pool_of_100_connections():
    body = json.dumps({"model": "scripted", "prompt": "a", "stream": True})
    with scripted(ttft_s=600) as server, ExitStack() as stack:
        for _ in range(100):
            connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        wait_until(lambda: server.running == 100)
        assert problems(watch(server)) == ["connection-limit"]


def test_a_server_without_metrics_and_one_whose_api_needs_a_key():
    with scripted(metrics=False) as server:
        assert codes(watch(server)) == ["stats-disabled", "too-little-evidence"]
    with scripted(api_key="a-long-key") as server:
        assert len(watch(server).engines) == 1


def test_a_url_at_which_nothing_listens_is_bad_input():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Is the server running"):
            ask(urls=[f"127.0.0.1:{unlistening.getsockname()[1]}"])


@pytest.mark.parametrize("heeds", [False, True])
def test_the_probe_tells_whether_priority_reorders_requests(heeds):
    with scripted(slots=1, ttft_s=0.15, priority=heeds) as server:
        diagnosis = watch(server, probe=True)
    assert ("priority-ignored" in ruled_out(diagnosis)) == heeds == ("priority-ignored" not in codes(diagnosis))
    assert problems(diagnosis) == []


@pytest.fixture
def spinning_engine(tmp_path):
    """A process of ours whose command is an engine's, beside one that only names an engine."""
    script = write(tmp_path, vllm="while True: pass") / "vllm"
    with scripted() as server:
        commands = [
            [sys.executable, script, "serve", "m", "--port", str(server.port), "--disable-log-stats"],
            [sys.executable, "-c", "input()", "vllm", "serve", "other"],
        ]
        started = [subprocess.Popen(command, stdin=subprocess.PIPE) for command in commands]
        yield server, [psutil.Process(process.pid) for process in started]
        for process in started:
            process.kill()
            process.communicate()


def test_with_no_url_the_engines_come_from_the_process_table(spinning_engine, monkeypatch):
    server, processes = spinning_engine
    monkeypatch.setattr(psutil, "process_iter", lambda: processes)
    monkeypatch.setenv("OPENAI_API_KEY", "for-named-servers-only")
    evidence, _ = live.watch([], 0.05, NearGpus([], [], []))
    assert evidence.launch.model == "m" and evidence.launch.has("disable-log-stats")
    assert [engine.name for engine in evidence.engines] == [f"127.0.0.1:{server.port}"]
    assert not any("authorization" in seen.headers for seen in server.requests)


def test_an_engines_cpu_is_watched(spinning_engine):
    cpu = CpuWatch(engines_among(spinning_engine[1]))
    wait_until(lambda: cpu.uses()[0].cpu_share > 0)
    assert [use.role for use in cpu.uses()] == ["frontend"]


def test_a_machine_with_no_gpu_and_no_engine_says_what_to_give(monkeypatch):
    monkeypatch.setattr(psutil, "process_iter", list)
    with pytest.raises(InputError, match="--url"):
        live.watch([], 0.05, NearGpus([], [], []))
