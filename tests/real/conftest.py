"""Real engines on the CPU, and the public data. A test fails without its engine, and skips without the data."""

import os
from pathlib import Path

import pytest

from tests.isolated import require_isolation
from tests.real.installed import ENGINES, MODEL, program, running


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


@pytest.fixture(scope="session")
def vllm_url(vllm_command, tmp_path_factory):
    """One fcfs vLLM with its default limits, for every test that leaves it idle afterwards."""
    with running(vllm_command, tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def sglang_command():
    """SGLang listens on every interface, so its tests are marked `isolated`."""
    require_isolation()
    cpu = "--device cpu --attention-backend torch_native --dtype float32 --grammar-backend none --sleep-on-idle"
    return [program("sglang", "sglang"), "serve", MODEL, *cpu.split(), "--max-total-tokens", "8192", "--enable-metrics"]
