"""Real engines on the CPU, and the public data. A test fails without its engine, and skips without the data."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from perwatt.engines.command import parse_command
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.fleet import Fleet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = Path(os.environ.get("PERWATT_ENGINES", "~/.cache/perwatt-engines")).expanduser()


def program(name, folder):
    found = shutil.which(name, path=f"{ENGINES / folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is neither under {ENGINES} nor on PATH: see CONTRIBUTING.md"
    return found


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("PERWATT_SHARED") or Path(__file__).absolute().parents[3] / "shared")
    if not folder.is_dir():
        assert not os.environ.get("PERWATT_SHARED"), f"PERWATT_SHARED names {folder}, which is not a folder."
        pytest.skip("The public data is not in ../shared: see CONTRIBUTING.md.")
    return folder


@pytest.fixture(scope="session")
def llama_command():
    """Add a port, a context size and slots as the test needs."""
    return [program("llama-server", "llama"), "-m", str(ENGINES / "llama" / "smollm2.gguf")]


@pytest.fixture(scope="session")
def vllm_command():
    return [program("vllm", "vllm"), "serve", MODEL, "--dtype", "float32", "--max-model-len", "4096", "--enforce-eager"]


@contextmanager
def running(command, logs):
    """The URL of an engine that serves, on a free port."""
    fleet = Fleet(Study(engine=Target(start_timeout_s=600), workload={"main": RequestClass()}), logs)
    try:
        fleet.start_engines([parse_command(command)], None, {})
        yield fleet.front.url
    finally:
        fleet.stop()


@pytest.fixture(scope="session")
def vllm_url(vllm_command, tmp_path_factory):
    """One fcfs vLLM with its default limits, for every test that leaves it idle afterwards."""
    with running(vllm_command, tmp_path_factory.mktemp("vllm")) as url:
        yield url
