import os
import random
import select
import signal
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from perwatt.gpu import restore
from perwatt.gpu.control import Control
from perwatt.gpu.knobs import check_value
from perwatt.gpu.nvml import devices
from perwatt.gpu.restore import GpuChange, restore_gpus
from perwatt.host import undo
from perwatt.host.signals import ENDING, interrupt_on_signals
from perwatt.knobs.families import CLOCK, POWER_LIMIT
from perwatt.records.errors import Crashed, InputError
from tests.standins.nvml import GB10, NO_PERMISSION

FOUND = (140, 0)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def control():
    return closing(Control(devices()[0], print))


def records():
    return list(undo.state_folder().glob("gpu-*.json"))


def keep_changing(seed):
    """The id of a process that sets the first GPU over and over, once it has made its first change."""
    ready, tell = os.pipe()
    if pid := os.fork():
        os.close(tell)
        assert select.select([ready], [], [], 60)[0]
        os.close(ready)
        return pid
    try:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        interrupt_on_signals()
        chance, deadline = random.Random(seed), time.monotonic() + 60
        with control() as held:
            held.apply(110, 900)
            os.close(tell)
            while time.monotonic() < deadline:
                held.apply(chance.choice([None, 100, 120.5, 150]), chance.choice([None, 600, 1200]))
    finally:
        os._exit(0)


def leave_orphan(gpu, **owner):
    gpu.set(limit_w=120, lock_mhz=900)
    path = undo.record(
        "gpu", GpuChange(uuid=gpu.uuid, found_limit_mw=140_000, our_limits_mw=(120_000,), clock_locked=True)
    )
    entry = msgspec.json.decode(path.read_bytes())
    entry["owner"] |= {"started": -1} | owner
    path.write_bytes(msgspec.json.encode(entry))


def test_knobs_apply_alone_and_together_and_end_at_the_owners_limit(nvml):
    gpu = nvml.add()
    with control() as held:
        for settings, state in [((120, None), (120, 0)), ((None, 900), (140, 900)), ((100.5, 1200), (100.5, 1200))]:
            held.apply(*settings)
            assert (gpu.state, len(records())) == (state, 1)
    assert (gpu.state, records()) == (FOUND, [])


def test_a_power_cap_leaves_the_owners_clock_lock_alone(nvml):
    gpu = nvml.add(lock_mhz=1000)
    with control() as held:
        held.prove(POWER_LIMIT)
        held.apply(120, None)
    assert gpu.state == (140, 1000)


@pytest.mark.parametrize("number", ENDING)
def test_each_signal_restores_the_gpu_whenever_it_comes(nvml, number):
    gpu, chance = nvml.add(), random.Random(number)
    for seed in range(3):
        pid = keep_changing(seed)
        time.sleep(chance.uniform(0, 0.02))
        os.kill(pid, number)
        os.waitpid(pid, 0)
        assert (gpu.state, records()) == (FOUND, [])


def test_restore_undoes_a_kill_at_any_moment(nvml):
    gpu, chance, left = nvml.add(), random.Random(5), set()
    for seed in range(30):
        pid = keep_changing(seed)
        time.sleep(chance.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        left.add(gpu.state)
        assert restore_gpus().failed == []
        assert (gpu.state, records()) == (FOUND, [])
    assert left - {FOUND}


def test_the_record_is_written_before_the_change(nvml):
    gpu = nvml.add(kills_setter=1)
    os.waitpid(keep_changing(0), 0)
    assert gpu.state == (110, 0)
    gpu.set(kills_setter=None)
    assert "back to 140 W" in restore_gpus().done[0]
    assert gpu.state == FOUND


def test_two_perwatts_cannot_control_one_gpu_and_restore_spares_a_live_one(nvml):
    gpu, _ = nvml.add(), nvml.add()
    with control() as held:
        held.apply(120, None)
        with pytest.raises(InputError, match="Another perwatt controls GPU 0"):
            control()
        Control(devices()[1], print).close()
        assert (restore_gpus().done, gpu.state) == ([], (120, 0))


def test_a_killed_runs_limit_is_not_taken_for_the_owners(nvml):
    gpu = nvml.add()
    leave_orphan(gpu)
    with control() as held:
        held.apply(100, None)
    assert (gpu.state, records()) == (FOUND, [])


def test_a_limit_that_was_set_after_the_kill_stays(nvml):
    gpu = nvml.add()
    leave_orphan(gpu)
    gpu.set(limit_w=133)
    assert "left the power limit at 133 W" in restore_gpus().done[0]
    assert gpu.state == (133, 0)


def test_a_record_from_before_a_reboot_is_dropped(nvml):
    gpu = nvml.add()
    leave_orphan(gpu, boot_id="earlier")
    restore_gpus()
    assert (gpu.calls, records()) == ([], [])


def test_another_users_record_sets_no_gpu(nvml, monkeypatch):
    gpu = nvml.add()
    leave_orphan(gpu)
    theirs = [msgspec.structs.replace(orphan, uid=os.geteuid() + 1) for orphan in undo.orphans("gpu", GpuChange)]
    monkeypatch.setattr(restore.undo, "orphans", lambda *_: theirs)
    restore_gpus()
    assert (len(theirs), gpu.calls) == (1, [])


def test_a_restore_without_permission_keeps_the_record(nvml):
    gpu = nvml.add(setter_error=NO_PERMISSION)
    leave_orphan(gpu)
    assert "sudo perwatt restore" in restore_gpus().failed[0]
    gpu.set(setter_error=None)
    assert (restore_gpus().failed, gpu.state) == ([], FOUND)


def test_a_gpu_that_cannot_be_put_back_is_reported_and_stays_on_record(nvml, capsys):
    gpu = nvml.add()
    with control() as held:
        held.apply(120, 900)
        gpu.set(lost=1)
    assert "Can't put GPU 0" in capsys.readouterr().out
    assert len(records()) == 1


def test_going_back_needs_no_disk_space(nvml, monkeypatch):
    gpu = nvml.add()
    with control() as held:
        held.apply(120, 900)
        monkeypatch.setattr(Path, "replace", None)
    assert gpu.state == FOUND


def test_a_limit_that_does_not_read_back_fails_the_trial(nvml):
    nvml.add(ignores_setters=1)
    with control() as held, pytest.raises(Crashed, match="accepted 120 W, but does not read it back"):
        held.apply(120, None)
    assert records() == []


@pytest.mark.parametrize(("model", "knob"), [({}, POWER_LIMIT), ({}, CLOCK), (GB10, CLOCK)])
def test_permission_is_proven_without_a_lasting_change(nvml, model, knob):
    gpu = nvml.add(**model)
    found = gpu.state
    with control() as held:
        held.prove(knob)
        assert (gpu.state, records()) == (found, [])
        gpu.set(setter_error=NO_PERMISSION)
        with pytest.raises(InputError, match=f"{knob}: no permission .* sudo"):
            held.prove(knob)
    assert records() == []


@pytest.mark.parametrize(
    ("model", "knob", "value", "said"),
    [
        ({}, POWER_LIMIT, 99, "takes 100 to 150 W"),
        ({}, POWER_LIMIT, float("nan"), "takes 100 to 150 W"),
        ({}, POWER_LIMIT, "120W", "plain number of W"),
        ({}, POWER_LIMIT, True, "plain number of W"),
        ({}, CLOCK, 1700, "takes 210 to 1695 MHz"),
        ({}, CLOCK, 900.5, "whole number"),
        ({}, "gpu.powerlimit", 120, 'Did you mean "gpu.power-limit"'),
        (GB10, POWER_LIMIT, 100, "does not support this knob. Try gpu.clock"),
        (GB10, CLOCK, 2, "takes 100 to 3003 MHz"),
    ],
)
def test_values_are_checked_against_the_gpus_own_ranges(nvml, model, knob, value, said):
    nvml.add(**model)
    with pytest.raises(InputError, match=said):
        check_value(knob, value, [devices()[0].info])
