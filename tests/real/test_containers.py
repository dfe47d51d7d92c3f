"""Trials and recipes in real containers, under podman. `make test-containers` gives them a network of their own.

An image here holds only links: `.ci/install-podman` mounts this machine's programs into every container.
"""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from perwatt import api
from perwatt.client.metrics import scrape
from perwatt.client.once import try_request
from perwatt.client.server import probe
from perwatt.deploy.read.container import ROUTER_IMAGE
from perwatt.deploy.read.find import definition_at
from perwatt.deploy.write.changed_file import changed_file
from perwatt.engines.metrics import parse_metrics
from perwatt.records.errors import PerwattError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy.diffs import patch
from tests.isolated import require_isolation
from tests.real.installed import ENGINES
from tests.real.streams import measure, one_request
from tests.waiting import wait_until

pytestmark = pytest.mark.containers
URL = "http://127.0.0.1:8001"


def run(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_file(folder, image, entry, arguments, **environment):
    require_isolation()
    run("make-image", image, *entry)
    command = [*arguments, "--host", "0.0.0.0", "--port", "8000"]
    service = {"image": image, "command": command, "ports": ["127.0.0.1:8001:8000"], "environment": environment}
    service["shm_size"] = "1gb"
    (path := folder / "compose.yaml").write_text(json.dumps({"services": {"llm": service}}, indent=2) + "\n")
    return path


@pytest.fixture
def llama_file(llama_command, tmp_path):
    arguments = [*llama_command[1:], "-c", "512", "-t", "1", "--metrics"]
    return compose_file(tmp_path, "ghcr.io/ggml-org/llama.cpp:server", llama_command[:1], arguments)


@contextmanager
def deployed(path, settings):
    """The file with a recipe's diff applied, up until it has served a request."""
    found = definition_at(str(path))
    study = Study(engine=Target(file=str(path), command=found.line), workload={})
    patch(path, changed_file(study, RigFacts(engine=found.command.spec.kind), settings).files["changes.diff"])

    def serves():
        assert not run("podman", "ps", "-aq", "--filter", "status=exited"), run(*compose, "logs")
        with suppress(PerwattError):
            return try_request(probe(URL)) is None

    compose = ["podman-compose", "--in-pod=false", "-p", "recipe", "-f", path]
    try:
        run(*compose, "up", "-d")
        wait_until(serves, 600)
        yield
    finally:
        run(*compose, "down", "-t", "0")


def test_a_trial_runs_in_a_container_and_leaves_none_behind(llama_file, tmp_path):
    chat = {"concurrency": 1, "prompt_tokens": 20, "output_tokens": 4}
    study = {"engine": {"from": str(llama_file)}, "workload": {"chat": chat}, "requests": 3, "warmup": 0}
    result = api.bench(study | {"gpus": "none"}, out=tmp_path / "out")
    assert (result.requests.ok, result.output_tokens) == (3, 12)
    assert run("podman", "ps", "-aq") == ""


def test_two_replicas_serve_behind_the_router_that_the_dockerfile_builds(llama_file):
    python = Path(sys.base_prefix, "bin")
    settings = [f"PATH={python}:/usr/bin", "PIP_NO_INDEX=1", f"PIP_FIND_LINKS={ENGINES / 'podman/wheels'}"]
    run("make-image", "python:3.12-slim", "python", *(f"--env={each}" for each in settings))
    run("podman", "build", "--isolation", "chroot", "-t", ROUTER_IMAGE, Path(__file__).parents[2])
    with deployed(llama_file, {"layout.replicas": 2, "router.policy": "round-robin"}):

        def each_has_served():
            assert try_request(probe(URL)) is None
            fetch = ["curl", "-s", "http://127.0.0.1:8000/metrics"]
            scrapes = [run("podman", "exec", f"recipe_{name}_1", *fetch) for name in ("llm", "llm-2")]
            return all(any(sample.output_tokens for sample in parse_metrics(text, 0).values()) for text in scrapes)

        wait_until(each_has_served, 120)


def test_real_vllm_runs_paced_from_the_recipes_compose_file(vllm_command, tmp_path):
    cache = {"VLLM_CACHE_ROOT": "/tmp/vllm", "HF_HOME": str(Path.home() / ".cache/huggingface")}
    path = compose_file(tmp_path, "vllm/vllm-openai:v0.30.0", vllm_command[:2], vllm_command[2:], **cache)
    with deployed(path, {"pace.tpot": "600ms"}):
        server = probe(URL)
        wait_until(lambda: measure(server, main=one_request(3)) and scrape(URL)["0"].pace_paused_s, 120)
        tpot_s = measure(server, main=one_request(12))["main"].tpot_s.p50
        print(f"TPOT {tpot_s:.3f} s at a pace of 0.6 s")
        assert tpot_s == pytest.approx(0.6, rel=0.1)
