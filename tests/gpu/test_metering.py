"""The real binding against GPUs of known power."""

import os
import subprocess
import sys
import threading
import time

import pytest
from pytest import approx

from perwatt.analysis.energy import pool_energy
from perwatt.analysis.gpu_series import gpu_energy
from perwatt.analysis.gpu_state import GpuState
from perwatt.gpu.nvml import devices, driver_fault
from perwatt.gpu.sampler import sampling
from tests.analysis.histories import run_of
from tests.doctor.runs import gpu_findings
from tests.standins.clock import Clock, metered
from tests.standins.nvml import GB10


def wait_for_samples(meter, count):
    while min(len(history.samples) for history in meter.histories()) < count:
        time.sleep(0.01)


@pytest.mark.slow
def test_without_the_stand_in_no_process_sees_a_gpu():
    look = "from perwatt.gpu.nvml import *; print(devices(), driver_fault())"
    assert (devices(), driver_fault()) == ([], None)
    assert subprocess.run([sys.executable, "-c", look], capture_output=True, text=True).stdout == "[] None\n"


def test_joules_are_within_two_percent_by_counter_by_power_and_after_a_fault(nvml, monkeypatch):
    """Each GPU draws 100 W for two seconds, and then 130 W for two more."""
    clock = Clock(monkeypatch, "perwatt.gpu.sampler", "perwatt.gpu.nvml")
    nvml.set_time(0)
    gpus = [nvml.add(), nvml.add(counter_tick_s=None), nvml.add(), nvml.add(), nvml.add(**GB10 | {"draw_w": 100})]

    def on_tick(meter):
        nvml.set_time(clock.now_s)
        if clock.now_s == approx(2):
            gpus[2].set(counter_stuck_j=devices()[2].sample(0).energy_j)
            gpus[3].set(counter_loss_j=1e6)
            for gpu in gpus:
                gpu.set(draw_w=130)

    meter = metered(devices(), clock, 4, on_tick)
    assert meter.joules(1.0) == approx(5 * 130)
    found = [gpu_energy(history, (0, 4)) for history in meter.histories()]
    assert [energy.counter_fault for energy in found] == [None, "is missing", "froze", "reset", None]
    assert [energy.joules for energy in found] == approx([2 * 100 + 2 * 130] * 5, rel=0.02)


def test_instant_power_is_read_where_the_usual_call_gives_a_mean(nvml):
    for gpu in nvml.add(), nvml.add(instant_power=None):
        gpu.set(draw_w=10)
        gpu.set(draw_w=130)
    instant, averaged = (device.sample(0).power_w for device in devices())
    assert instant == 130
    assert 10 <= averaged <= 130


def test_a_gpu_with_neither_sensor_gives_no_joules_rather_than_zero(nvml):
    nvml.add(counter_tick_s=None, instant_power=None, mean_power=None)
    with sampling(devices(), time.monotonic()) as meter:
        wait_for_samples(meter, 3)
    run = run_of(*meter.histories(), window=(0, meter.now_s()))
    assert pool_energy([run], 10, 10, 1) is meter.joules(1.0) is None
    assert [finding.code for finding in gpu_findings(run)] == ["sensor-missing"]


def test_a_gpu_is_read_in_our_units(nvml):
    nvml.add(draw_w=200, utilization_pct=96, events=0x80)
    (device,) = devices()
    gpu, sample = device.info, device.sample(0)
    assert (gpu.power_limit_w, gpu.min_power_limit_w, gpu.default_power_limit_w) == (140, 100, 150)
    assert (gpu.min_sm_clock_mhz, gpu.max_sm_clock_mhz, gpu.memory_bytes) == (210, 1695, 24 << 30)
    assert (sample.power_w, sample.utilization_pct, sample.temperature_c) == (140, 96, 50)
    assert sample.events == ("sw_power_cap", "power_brake")
    assert sample.event_totals_s == {"sw_power_cap": approx(2157, abs=60)}


def test_what_a_gb10_lacks_is_none_and_its_huge_counter_means_nothing(nvml):
    nvml.add(**GB10, utilization_pct=96)
    with sampling(devices(), time.monotonic()) as meter:
        pass
    (history,) = meter.histories()
    gpu, sample = history.info, history.samples[-1]
    assert gpu.memory_bytes is gpu.power_limit_w is gpu.min_sm_clock_mhz is None
    assert sample.memory_used_bytes is sample.memory_utilization_pct is None
    assert (sample.power_w, sample.utilization_pct, sample.sm_clock_mhz) == (47, 96, 3003)
    assert GpuState(history, "").share("sw_power_cap") == 0


def test_a_lost_gpu_hides_no_other_and_reads_as_nothing(nvml):
    first, _ = nvml.add(), nvml.add()
    before = devices()[0]
    first.set(lost=1)
    assert [device.info.index for device in devices()] == [1]
    assert before.sample(0).power_w is before.sample(0).energy_j is None


def test_a_gpu_that_hangs_holds_up_neither_the_load_nor_another_gpu(nvml):
    slow, _ = nvml.add(), nvml.add()
    sources, pipe = devices(), slow.folder / "delay_s"
    with sampling(sources, time.monotonic()) as meter:
        os.mkfifo(pipe)  # every call to this GPU now blocks inside the library
        counts = [len(history.samples) for history in meter.histories()]
        while len(meter.histories()[1].samples) < counts[1] + 5:
            time.sleep(0.01)
        assert len(meter.histories()[0].samples) <= counts[0] + 1
        writer = os.open(pipe, os.O_RDWR)
        pipe.unlink()
        os.close(writer)
    assert "gpu-sampler" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("code", "said"), [(18, "RM has detected an NVML/RM version mismatch"), (9, None)])
def test_a_broken_driver_is_told_from_an_absent_one(nvml, code, said):
    nvml.add(init_error=code)
    assert (devices(), driver_fault()) == ([], said)
