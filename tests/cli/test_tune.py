import json
import signal
import subprocess
import sys

from tests.standins.server import scripted
from tests.waiting import wait_until

SIMULATED = ["--simulate", "h100-sxm", "--model", "llama-3.1-8b", "--duration", "10s"]


def test_a_dry_run_shows_the_catalogues_plan_and_its_time_and_writes_nothing(perwatt, tmp_path):
    done = perwatt("tune", *SIMULATED, "--dry-run", "--out", "out")
    assert done.returncode == 0, done.stderr
    assert "gpu.clock" in done.stdout and "2 h" in done.stdout
    assert not (tmp_path / "out").exists()


def test_an_slo_that_nothing_meets_is_status_1_with_one_json_document(perwatt, tmp_path):
    done = perwatt("tune", *SIMULATED, "--knob", "gpu.clock=1500", "--slo", "ttft_p95=1ms", "--json", "--out", "out")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["simulated"]) == (1, "infeasible", True)
    assert result == json.loads((tmp_path / "out/result.json").read_text())
    assert "budget of 2 h" in " ".join(done.stderr.split())


def test_an_interrupt_is_status_130_and_the_same_command_goes_on(perwatt, tmp_path):
    # Latencies that are long beside a busy machine's hiccups keep the trial within its limits.
    with scripted(ttft_s=0.1, token_s=0.02) as server:
        args = ["tune", "--url", server.url, "--concurrency", "1", "--knob", "client.main.concurrency=4"]
        args += ["--requests", "4", "--warmup", "0", "--output-tokens", "3", "--tolerance", "9000%", "--out", "out"]
        with subprocess.Popen([sys.executable, "-m", "perwatt", *args], cwd=tmp_path) as process:
            wait_until((tmp_path / "out/runs/002.json.gz").exists)
            process.send_signal(signal.SIGINT)
        kept = {path: path.read_bytes() for path in tmp_path.glob("out/runs/*")}
        done = perwatt(*args, "--json")
    assert (process.returncode, done.returncode) == (130, 0), done.stderr
    assert json.loads(done.stdout)["best"]["settings"] == {"client.main.concurrency": 4}
    assert all(path.read_bytes() == data for path, data in kept.items())


def test_a_simulated_gain_has_the_simulators_error_though_every_run_is_the_same(perwatt):
    done = perwatt("tune", *SIMULATED, "--concurrency", "32", "--knob", "gpu.clock=1500", "--json", "--out", "out")
    gain = json.loads(done.stdout)["gain"]
    assert 0 < gain["low"] < 0.9 * gain["estimate"] < 1.1 * gain["estimate"] < gain["high"]
