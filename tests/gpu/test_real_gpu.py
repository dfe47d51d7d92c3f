"""`make test-gpu`: a real GPU's energy counter against its integrated power. No setting is changed.

The load is copying between two buffers through the CUDA driver, which needs no toolkit and no torch.
"""

import os
import subprocess
import sys
import time

import pytest

from perwatt.analysis.gpu_series import gpu_energy, mean
from perwatt.gpu import choose
from perwatt.gpu.nvml import devices
from perwatt.gpu.sampler import sampling
from perwatt.gpu.tenants import busy_gpus, other_engines

pytestmark = pytest.mark.gpu

WARM_UP_S, WINDOW_S = 3, 20
AGREEMENT = 0.05
VISIBLE = os.environ.get(choose.VISIBLE)  # read now: each test runs without it
COPY_UNTIL_STDIN_CLOSES = """
import select, sys
from ctypes import CDLL, byref, c_int, c_size_t, c_uint64, c_void_p

cuda = CDLL("libcuda.so.1")

def call(name, *args):
    if status := getattr(cuda, name)(*args):
        sys.exit(f"{name} failed with CUDA error {status}")

device, context, source, target, size = c_int(), c_void_p(), c_uint64(), c_uint64(), c_size_t(256 << 20)
call("cuInit", 0)
call("cuDeviceGet", byref(device), 0)
call("cuDevicePrimaryCtxRetain", byref(context), device)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", byref(source), size)
call("cuMemAlloc_v2", byref(target), size)
print("copying", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    for _ in range(50):
        call("cuMemcpyDtoD_v2", target, source, size)
    call("cuCtxSynchronize")
"""


@pytest.fixture
def free_gpu():
    found = devices()
    gpus = [device.info for device in found]
    allowed = gpus if VISIBLE is None else choose.visible(VISIBLE, gpus)
    for device in found:
        if device.info in allowed and not other_engines(device) and not busy_gpus([device]):
            return device
    pytest.skip("Every visible GPU is in use." if allowed else "NVML finds no NVIDIA GPU.")


def test_the_counter_agrees_with_integrated_power_under_load(free_gpu, capsys):
    command = [sys.executable, "-c", COPY_UNTIL_STDIN_CLOSES]
    env = os.environ | {choose.VISIBLE: free_gpu.info.uuid}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
        assert load.stdout.readline() == "copying\n"
        with sampling([free_gpu], time.monotonic()) as meter:
            time.sleep(WARM_UP_S + WINDOW_S)
        assert load.poll() is None
    (history,), window = meter.histories(), (WARM_UP_S, WARM_UP_S + WINDOW_S)
    energy, utilization = gpu_energy(history, window), mean(history, "utilization_pct", window)
    with capsys.disabled():
        print(f"\n{history.info.label}, {WINDOW_S} s at {utilization}% utilisation: {energy}")
    if energy.counter_fault == "is missing":
        pytest.skip("This GPU has no energy counter.")
    assert energy.counter_fault is None
    assert energy.by_counter == pytest.approx(energy.by_power, rel=AGREEMENT)
