import json
import os
import signal
import time

import pytest

from perwatt.govern import guard
from perwatt.govern.clocks import GpuClocks
from perwatt.govern.control_file import ControlFile
from perwatt.pace.options import read_control
from perwatt.records.errors import InputError
from tests.govern.plant import LOWEST_MHZ, served
from tests.govern.running import SLO, governing
from tests.waiting import wait_until

SIMULATED = ("govern", "--simulate", "h100-sxm", "--model", "qwen3-8b", "--rate", "1")
ALWAYS = (*SLO, "--holdout", "0", "--block", "3s", "--period", "0.1s")


@pytest.mark.slow
def test_a_simulated_run_proves_its_saving_and_report_shows_it(perwatt, tmp_path):
    done = perwatt(*SIMULATED, *SLO, "--duration", "24m", "--block", "2m", "--price-per-kwh", "0.2", "--out", "out")
    assert (done.returncode, done.stdout[:9]) == (0, "improved:")
    assert "simulated" in done.stdout
    result = json.loads(perwatt("report", "out", "--json", "--html", "page.html").stdout)
    assert (result["kind"], result["simulated"], result["governed"]["blocks"]) == ("govern", True, 6)
    plain = 1 - result["governed"]["mean_power_w"] / result["holdout"]["mean_power_w"]
    assert 0.2 < result["gain"]["low"] < plain < result["gain"]["high"]
    assert result["holdout"]["tpot_p95_s"] < 0.01 < 0.045 < result["governed"]["tpot_p95_s"] < 0.05
    page = (tmp_path / "page.html").read_text()
    assert all(words in page for words in ("Money saved", "kWh", "TPOT p95", "simulated"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "--url"),
        (("--url", "127.0.0.1:1"), "--control"),
        (("--url", "127.0.0.1:1", "--control", "c", "--rate", "4"), "--rate is for a simulation"),
        (("--url", "127.0.0.1:1", "--control", "c", "--holdout", "0"), "--slo"),
        ((*SIMULATED[1:], "--holdout", "60%"), "at most 50%"),
    ],
)
def test_bad_flags_are_refused_and_leave_nothing(perwatt, tmp_path, flags, said):
    done = perwatt("govern", *flags)
    assert done.returncode == 2
    assert said in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_pace_expires_within_a_minute_and_ends_with_its_governor(tmp_path):
    control = ControlFile(path := tmp_path / "pace.json")
    control.write(0.0475)
    path.unlink()
    control.write(0.025)
    assert read_control(str(path)).period_s == 0.025
    assert time.time() < read_control(str(path)).expires < time.time() + 60
    with pytest.raises(InputError, match="Another perwatt govern"):
        ControlFile(path)
    control.close()
    assert read_control(str(path)).expires == 0


@pytest.mark.parametrize("text", ["notes", '{"model": "m"}', "[1]"])
def test_a_file_that_is_no_control_file_is_not_overwritten(tmp_path, text):
    (path := tmp_path / "mine").write_text(text)
    with pytest.raises(InputError, match="not overwritten"):
        ControlFile(path)
    assert path.read_text() == text


@pytest.mark.slow
def test_each_replica_is_governed_alone_and_left_as_it_was_found(tmp_path, nvml, perwatt):
    gpus, files = [nvml.add(), nvml.add()], [tmp_path / "a.json", tmp_path / "b.json"]
    with served(files[0], gpus[0]) as a, served(files[1], gpus[1]) as b:
        flags = ["--url", a.url, "--control", files[0], "--gpus", "0", "--url", b.url, "--control", files[1]]
        with governing(tmp_path, *flags, "--gpus", "1", "--gpu-control", *ALWAYS) as governor:
            wait_until(lambda: all(each.pace_s == 0.0475 and each.gpu.state[1] for each in (a, b)))
            assert governor.until(lambda figures: figures.get("gpu_up") == 2)["govern_active"] == 1
            second = perwatt("govern", "--url", a.url.replace("127.0.0.1", "localhost"), "--control", "c", *ALWAYS)
            assert (second.returncode, "Another perwatt govern" in second.stderr) == (2, True)
            b.down = True
            wait_until(lambda: (b.pace_s, gpus[1].state[1]) == (0, 0) and a.pace_s and gpus[0].state[1])
            governor.process.terminate()
            assert governor.process.wait() == 0
        assert (a.pace_s, [gpu.state for gpu in gpus]) == (0, [(140, 0)] * 2)
        assert not any("completions" in path for path in a.paths)
    result = json.loads((tmp_path / "stdout").read_text())
    assert (result["simulated"], result["gain"], result["holdout"]["blocks"]) == (False, None, 0)
    assert result["kwh"] > 0
    assert not list(tmp_path.glob("state/*.json"))


@pytest.mark.slow
def test_an_idle_clock_ends_when_the_gpu_has_work_and_after_a_sigkill(tmp_path, nvml):
    gpu = nvml.add()
    with served(tmp_path / "pace.json", gpu, rate=0) as server:
        flags = ("--url", server.url, "--control", server.control, "--gpu-control", *SLO, "--holdout", "0")
        with governing(tmp_path, *flags) as governor:
            wait_until(lambda: server.pace_s == 0.0475)  # An SLO for TPOT needs no traffic to learn from.
            wait_until(lambda: gpu.state[1] == LOWEST_MHZ)
            gpu.set(utilization_pct=40)
            wait_until(lambda: gpu.state[1] == 0)
            gpu.set(utilization_pct=0)
            wait_until(lambda: gpu.state[1] == LOWEST_MHZ)
            os.killpg(governor.process.pid, signal.SIGKILL)
            wait_until(lambda: gpu.state == (140, 0) and not list(tmp_path.glob("state/*.json")))


@pytest.mark.slow
def test_a_governor_that_hangs_loses_its_clocks_and_sets_them_anew_when_it_goes_on(tmp_path, nvml, monkeypatch):
    monkeypatch.setattr(guard, "SILENCE_S", 1.0)
    gpu = nvml.add()
    with served(tmp_path / "pace.json") as server:
        clocks = GpuClocks([server.url, server.url], [["0"], ["0"]], print)
    try:
        wait_until(lambda: clocks.put([900, 1200]) or "lock_mhz 1200" in gpu.calls)  # A shared GPU gets the higher.
        wait_until(lambda: gpu.state[1] == 0)
        wait_until(lambda: clocks.put([900, 1200]) or gpu.state[1] == 1200)
    finally:
        clocks.close()
    assert gpu.state == (140, 0)


def test_gpus_that_are_only_guessed_are_never_set(tmp_path, nvml):
    gpus = [nvml.add(), nvml.add()]
    with served(tmp_path / "pace.json") as server, pytest.raises(InputError, match="--gpus"):
        GpuClocks([server.url], [[]], print)
    assert [gpu.calls for gpu in gpus] == [[], []]
