"""`perwatt bench` and `perwatt restore`, run as a user runs them."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest

from perwatt.client.metrics import scrape
from perwatt.engines.address import free_port
from tests.standins.engine import starts
from tests.standins.server import Fault, scripted
from tests.waiting import gone, wait_until

QUICK = ["--requests", "6", "--warmup", "0", "--prompt-tokens", "20", "--output-tokens", "4"]
STUDY = """
warmup: 0
workload:
  chat: {rate: 50, requests: 5, prompt_tokens: 20, output_tokens: 3}
  docs: {concurrency: 2, requests: 4, prompt_tokens: 100, output_tokens: 5}
  code: {trace: requests.csv}
"""


def test_several_classes_are_measured_at_once_and_printed_as_one_json_document(perwatt, tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    (tmp_path / "requests.csv").write_text("timestamp,input_tokens,output_tokens\n0,30,2\n0.05,40,7\n")
    with scripted(token_s=0.002) as server:
        done = perwatt("bench", "study.yaml", "--url", server.url, "--json")
    result = json.loads(done.stdout)
    counts = {n: (c["requests"]["ok"], c["prompt_tokens"], c["output_tokens"]) for n, c in result["classes"].items()}
    assert counts == {"chat": (5, 100, 15), "docs": (4, 400, 20), "code": (2, 70, 9)}
    assert (done.returncode, result["format"], result["simulated"], result["energy"]) == (0, 1, False, None)
    assert (result["goal"], result["token_source"]) == ("throughput", "usage")
    (folder,) = (tmp_path / "perwatt-results").iterdir()
    assert json.loads((folder / "result.json").read_text()) == result
    assert {"report.html", "requests.csv", "runs"} <= {path.name for path in folder.iterdir()}


def test_with_no_success_the_status_is_1_and_the_result_is_never_overwritten(perwatt, tmp_path):
    with scripted(script=lambda seen: Fault(status=500) if b"stream" in seen.raw else None) as server:
        failed = perwatt("bench", "--url", server.url, "--out", "out", *QUICK)
        kept = (tmp_path / "out" / "result.json").read_bytes()
        again = perwatt("bench", "--url", server.url, "--out", "out", *QUICK)
    assert (failed.returncode, again.returncode) == (1, 2)
    assert (tmp_path / "out" / "result.json").read_bytes() == kept


def test_an_energy_goal_with_no_sensor_is_refused_and_leaves_nothing(perwatt, standins, tmp_path):
    done = perwatt("bench", "--goal", "energy", "--json", "--", "vllm", "serve", "M")
    assert (done.returncode, done.stdout, starts(standins)) == (2, "", [])
    assert "no GPU's energy can be measured" in done.stderr
    assert not (tmp_path / "perwatt-results").exists()


def test_no_secret_is_written_or_shown(perwatt, standins, tmp_path):
    command = ["HF_TOKEN=hub-secret", "vllm", "serve", "M", "--api-key", "key-secret"]
    done = perwatt("bench", *QUICK, "--", *command)
    assert done.returncode == 0, done.stderr
    files = [path for path in tmp_path.glob("[ps]*/**/*") if path.is_file()]
    texts = [gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files]
    assert len(texts) > 4
    assert not [text for text in [*texts, (done.stdout + done.stderr).encode()] if b"-secret" in text]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_under_sudo_the_results_belong_to_the_invoking_user(perwatt, tmp_path):
    with scripted() as server:
        perwatt("bench", "--url", server.url, *QUICK, env={"SUDO_UID": "65534", "SUDO_GID": "65534"})
    results = tmp_path / "perwatt-results"
    assert len(list(results.rglob("result.json"))) == 1
    assert {path.stat().st_uid for path in [results, *results.rglob("*")]} == {65534}


def under_load(tmp_path, command):
    port = free_port()
    words = [sys.executable, "-m", "perwatt", "bench", "--duration", "100s", "--", *command.format(port).split()]
    process = subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(sample.running == 8 for sample in scrape(f"http://127.0.0.1:{port}").values()))
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_no_process_outlives_a_signal(standins, tmp_path, number):
    with under_load(tmp_path, "vllm serve M --port {}") as process:
        process.send_signal(number)
        assert (process.wait(60), "Traceback" in process.stderr.read()) == (130, False)
    (start,) = starts(standins)
    assert gone(start["pid"]) and gone(start["child"])
    assert list((tmp_path / "state").glob("*.json")) == []


@pytest.mark.parametrize("command", ["vllm serve M --port {}", "docker run -d -p {}:8000 vllm/x M"])
def test_restore_ends_what_a_killed_run_left(perwatt, standins, tmp_path, command):
    with under_load(tmp_path, command) as process:
        process.kill()
    (start,) = starts(standins)
    assert not gone(start["pid"])
    done = perwatt("restore")
    assert (done.returncode, "leftover" in done.stdout) == (0, True)
    wait_until(lambda: gone(start["pid"]) and gone(start["child"]))
    assert list((tmp_path / "state").glob("*.json")) == []


def test_a_command_without_its_dashes_gets_the_fix(perwatt):
    done = perwatt("tune", "--kind", "vllm", "--dry-run", "vllm", "serve", "M", "--max-num-seqs", "4")
    assert (done.returncode, done.stderr) == (
        2,
        "Put -- before the engine's command: perwatt tune [FLAGS] -- vllm ...\n",
    )


def test_where_no_rate_meets_the_slo_the_result_says_so(perwatt):
    done = perwatt(
        "bench", "--json", "--simulate", "a10", "--model", "qwen3-8b", "--rate", "auto", "--slo", "ttft_p95=1ms"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["highest_rate_per_s"]) == (1, None)
    assert any(note.startswith("No rate that was tried met the SLOs") for note in result["notes"])
