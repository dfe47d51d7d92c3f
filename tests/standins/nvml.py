"""A pytest plugin that keeps every test from real GPUs, and the `nvml` fixture, which makes stand-in ones.

The real `pynvml` binding loads the library built from nvml.c, in the test's process and in any that it starts.
Until a test adds a GPU, the library answers that there is no driver.
"""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest

LIBRARY = "libnvidia-ml.so.1"
NO_PERMISSION = pynvml.NVML_ERROR_NO_PERMISSION

# Each key is a file of the GPU's folder, and None removes it. Faults, which are absent unless set:
# lost, delay_s (of each call), setter_error, init_error (NVML's codes), ignores_setters, kills_setter (SIGKILL just
# after a change), counter_stuck_j, counter_loss_j.
A10 = {
    "name": "NVIDIA A10",
    "draw_w": 100,  # at the top clock, with no limit
    "limit_w": 140,  # an owner's own, below the factory's
    "min_limit_w": 100,
    "max_limit_w": 150,
    "min_clock_mhz": 210,
    "max_clock_mhz": 1695,
    "lock_mhz": 0,
    "memory_gib": 24,
    "utilization_pct": 0,
    "temperature_c": 50,
    "events": 0,
    "counter_tick_s": 0.01,  # None: no energy counter
    "instant_power": 1,
    "mean_power": 1,
}
GB10 = {"name": "NVIDIA GB10", "draw_w": 47, "max_clock_mhz": 3003} | dict.fromkeys(
    ["limit_w", "min_limit_w", "max_limit_w", "min_clock_mhz", "memory_gib"]
)


class StandInGpu:
    def __init__(self, library, root, index):
        self._library, self.index, self.folder = library, index, root / str(index)
        self.uuid = f"GPU-{index + 10:x}{index:07x}-0000-4000-8000-000000000000"
        self.folder.mkdir(parents=True)

    def set(self, **values):
        for name, value in values.items():
            if value is None:
                (self.folder / name).unlink(missing_ok=True)
            else:
                (self.folder / "partial").write_text(str(value))
                (self.folder / "partial").replace(self.folder / name)
        if values.keys() & {"draw_w", "limit_w", "lock_mhz"}:
            self._library.standin_rebase(bytes(self.folder.parent), self.index)

    def carry(self, pid, mib=20_000):
        """List a process on the GPU for as long as it lives. A shell does it by `echo $$ MIB >> FOLDER/processes`."""
        with (self.folder / "processes").open("a") as file:
            print(pid, mib, file=file)

    @property
    def state(self):
        """The power limit in W, and the clock lock in MHz or 0."""
        files = self.folder / "limit_w", self.folder / "lock_mhz"
        return tuple(float(file.read_text()) if file.exists() else None for file in files)

    @property
    def calls(self):
        """Each setter call that was let through, such as `limit_w 120` or `lock_mhz 0`."""
        log = self.folder / "calls"
        return log.read_text().splitlines() if log.exists() else []


class StandIn:
    def __init__(self, library, root):
        self._library, self._root, self.gpus = library, root, []

    def add(self, **values):
        gpu = StandInGpu(self._library, self._root, len(self.gpus))
        gpu.set(**A10 | {"uuid": gpu.uuid} | values)
        self.gpus.append(gpu)
        return gpu

    def set_time(self, now_s):
        """From now on the counters follow this time, and not the machine's."""
        self._root.mkdir(exist_ok=True)
        (self._root / "now_s").write_text(str(now_s))


def build(folder):
    """With no compiler it is an empty file, at which the loader gives up without looking for the real one."""
    path = folder / LIBRARY
    if compiler := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        subprocess.run([compiler, "-shared", "-fPIC", "-o", path, Path(__file__).with_suffix(".c")], check=True)
    else:
        path.touch()
    return path


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(autouse=True)
def no_real_gpus(request, nvml_library, monkeypatch):
    """A test marked `gpu` gets the real library, less every function that is not a getter."""
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("STANDIN_NVML", raising=False)
    paths = [str(nvml_library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(paths))
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(pynvml, "CDLL", ReadOnly)
    else:
        monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(nvml_library))


class ReadOnly:
    def __init__(self, name):
        self._library = ctypes.CDLL(name)

    def __getattr__(self, name):
        if not re.match(r"nvml(Init|Shutdown|ErrorString|DeviceGet|SystemGet)", name):
            pytest.fail(f"A test called {name} on a real GPU.")
        return getattr(self._library, name)


@pytest.fixture
def nvml(no_real_gpus, nvml_library, tmp_path, monkeypatch):
    if not nvml_library.stat().st_size or not Path("/proc/self").exists():
        pytest.skip("The stand-in NVML library needs Linux and a C compiler.")
    monkeypatch.setenv("STANDIN_NVML", str(tmp_path / "cards"))
    return StandIn(ctypes.CDLL(nvml_library), tmp_path / "cards")
