"""A real Ollama, reached with --url."""

import json
import os
import subprocess

import pytest

from perwatt.engines.address import free_port
from perwatt.net.http import address_of, ask
from tests.isolated import require_isolation
from tests.real.installed import ENGINES, program
from tests.waiting import wait_until

pytestmark = [pytest.mark.engines, pytest.mark.isolated]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its URL, and its log."""
    require_isolation()
    home, host, binary = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}", program("ollama", "ollama")
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "256"}
    (home / "Modelfile").write_text(f"FROM {ENGINES / 'llama' / 'smollm2.gguf'}\nPARAMETER num_thread 1\n")
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([binary, "serve"], env=env, stderr=log, stdout=log) as server,
    ):
        try:
            wait_until(lambda: ask(address_of(f"http://{host}"), "/api/version"), 120)
            subprocess.run([binary, "create", "small"], cwd=home, env=env, check=True, capture_output=True)
            yield f"http://{host}", home / "log"
        finally:
            server.terminate()


def findings_of(done):
    assert done.returncode == 0, done.stderr
    return {finding["code"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_cut_prompts_are_noticed_and_the_advice_is_in_ollamas_settings(ollama, perwatt):
    url, log = ollama
    load = ["--url", url, "--json", "--gpus", "none", "--concurrency", "1", "--requests", "2", "--warmup", "0"]
    assert "prompts-cut" not in findings_of(perwatt("bench", *load, "--prompt-tokens", "200", "--output-tokens", "4"))
    cut = findings_of(perwatt("bench", *load, "--prompt-tokens", "600", "--output-tokens", "4"))["prompts-cut"]
    assert "2 of 2 prompts" in cut["evidence"] and "OLLAMA_CONTEXT_LENGTH" in cut["advice"]

    live = findings_of(perwatt("doctor", "--url", url, "--duration", "0.2s", "--json"))
    assert (
        "256 tokens" in live["ollama-settings"]["evidence"] and "OLLAMA_NUM_PARALLEL" in live["cpu-offload"]["advice"]
    )
    assert "stats-disabled" not in live
    assert {"prompts-cut", "ollama-settings"} <= findings_of(perwatt("doctor", str(log), "--json")).keys()
