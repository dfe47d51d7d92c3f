import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_machine_state(tmp_path, monkeypatch):
    """No test sees the machine's undo records, or the user's key."""
    monkeypatch.setenv("PERWATT_STATE_DIR", str(tmp_path / "state"))
    for name in ("OPENAI_API_KEY", "SUDO_UID", "SUDO_GID", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def perwatt(tmp_path):
    """Run the command as a user would, in an empty folder."""

    def run(*args, env=None, timeout=100):
        command = [sys.executable, "-m", "perwatt", *map(str, args)]
        env = os.environ | (env or {})
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=timeout)

    return run
