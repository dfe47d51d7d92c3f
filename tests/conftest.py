import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings

from perwatt.report.console import output
from tests.standins import engine

pytest_plugins = ["tests.standins.nvml", "tests.tiers"]

# Under nohup the processes that tests start would inherit an ignored SIGHUP, which perwatt respects. A handler is not
# inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=5)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_machine_state(tmp_path, monkeypatch, request):
    """No test sees the machine's undo records or the user's key, and only real engines may reach the model hub."""
    if not request.node.get_closest_marker("engines"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PERWATT_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(output, "verbose", False)
    for name in ("OPENAI_API_KEY", "SUDO_UID", "SUDO_GID", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def verbose(monkeypatch):
    monkeypatch.setattr(output, "verbose", True)


@pytest.fixture
def perwatt(tmp_path):
    """Run the command as a user would, in an empty folder."""

    def run(*args, env=None, timeout=100):
        command = [sys.executable, "-m", "perwatt", *map(str, args)]
        env = os.environ | (env or {})
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=timeout)

    return run


@pytest.fixture
def standins(tmp_path, monkeypatch):
    """A folder on PATH with stand-ins for the engines and for Docker. Nothing that they start outlives the test."""
    folder = engine.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    yield folder
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("STANDINS") == str(folder):
                process.kill()
