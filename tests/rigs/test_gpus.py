import os
import socket
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from perwatt.gpu import server, tenants
from perwatt.gpu.nvml import devices as nvml_devices
from perwatt.records.errors import Crashed, InputError
from perwatt.records.study import Study, Target
from perwatt.rigs import gpu_waits as gpu_waits
from perwatt.rigs.gpus import Gpus
from tests.standins.clock import Clock, metered
from tests.standins.dcgm import exporter, scrape
from tests.standins.nvml import GB10, NO_PERMISSION
from tests.waiting import wait_until

ME, UNSEEN, OTHER = os.getpid(), 5_000_000, 5_000_001  # the last two are in another PID namespace
CAP = {"gpu.power-limit": [120]}
FAR = "http://gpu-host:8000"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(tenants, "LOOK_EVERY_S", 0)
    for name, seconds in {"IDLE_S": 0.12, "LEVEL_S": 0.2}.items():
        monkeypatch.setattr(gpu_waits, name, seconds)
    resolve = server._addresses  # the far host is never looked up, let alone reached
    monkeypatch.setattr(server, "_addresses", lambda host: {"192.0.2.1"} if host == "gpu-host" else resolve(host))


@pytest.fixture
def four(nvml):
    return [nvml.add() for _ in range(4)]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://localhost:{listener.getsockname()[1]}/v1"


def gpus_of(url=None, visible=None, devices=None, folder=None, env=None, **study):
    target = Target(url=url) if url else Target(command=("vllm", "serve", "m"))
    env = (env or {}) | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    return Gpus(Study(engine=target, workload={}, **study), folder, env=env, devices=devices, say=print)


def indexes(gpus):
    return [gpu.index for gpu in gpus.gpus]


def started(gpus, *on, pid=ME):
    gpus.claim(tuning=True)
    for gpu in on:
        gpu.carry(pid)
    gpus.engine_started([ME])
    return gpus


def test_a_machine_without_gpus_has_nothing_to_say_until_one_is_asked_for():
    gpus = started(gpus_of())
    assert (gpus.gpus, gpus.measures_energy, gpus.permitted, gpus.notes) == ([], False, (), [])
    with pytest.raises(InputError, match="no NVIDIA GPU"):
        gpus.check("gpu.clock", [900])
    with pytest.raises(InputError, match="NVML finds no NVIDIA GPU"):
        gpus_of(gpus=("0",))


@pytest.mark.parametrize(
    ("given", "charged"),
    [
        ({"visible": "2"}, [2]),
        ({"visible": "3, 1"}, [3, 1]),
        ({"visible": "GPU-c0,0"}, [2, 0]),
        ({"visible": "1,9,2"}, [1]),
        ({"visible": ""}, []),
        ({"visible": "-1"}, []),
        ({"devices": ()}, []),
        ({"devices": ("1", "GPU-d0")}, [1, 3]),
        ({"devices": ("2", "3"), "visible": "1"}, [3]),
        ({"gpus": ("none",)}, []),
        ({"gpus": ("3", "gpu-B0000001", "3"), "visible": "0"}, [3, 1]),
    ],
)
def test_other_peoples_gpus_are_not_charged(four, given, charged):
    gpus = started(gpus_of(**given))
    assert (indexes(gpus), gpus.measures_energy) == (charged, bool(charged))
    assert not any("all of this machine's" in note for note in gpus.notes)


def test_with_nothing_to_go_by_all_are_charged_with_a_note(four):
    gpus = started(gpus_of())
    assert indexes(gpus) == [0, 1, 2, 3]
    assert "all of this machine's (4)" in gpus.notes[0]


def test_the_engines_workers_outrank_the_variable(four):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        assert indexes(started(gpus_of(visible="1,2,3"), four[2], pid=worker.pid)) == [2]


def test_inside_a_container_the_engine_is_the_process_that_is_new(four):
    four[0].carry(OTHER, mib=30)
    assert indexes(started(gpus_of(), four[3], pid=UNSEEN)) == [3]


def test_a_mig_slice_is_not_charged_its_whole_gpu(four):
    gpus = started(gpus_of(visible="MIG-1234"), four[0])
    assert (gpus.gpus, "MIG slice" in gpus.notes[0]) == ([], True)


def test_an_engine_that_moves_in_during_the_study_is_noted(four):
    gpus = started(gpus_of(), four[0])
    four[0].carry(OTHER)
    assert any(f"also carries a process (pid {OTHER}" in note for note in started(gpus).notes)


def test_an_index_is_not_trusted_on_mixed_gpus(nvml):
    nvml.add(), nvml.add(memory_gib=80)
    assert indexes(gpus_of(visible="0")) == [0, 1]
    assert indexes(gpus_of(visible="0", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})) == [0]


@pytest.mark.parametrize("name", ["4", "GPU-", "GPU-f", "²"])
def test_a_wrong_gpu_is_refused_with_the_choices(four, name):
    with pytest.raises(InputError, match=f"does not name a GPU. Choose from: 0 .NVIDIA A10, {four[0].uuid}"):
        gpus_of(gpus=(name,))


def test_every_trial_is_charged_the_first_ones_gpus_also_after_a_resume(four, tmp_path):
    gpus = started(gpus_of(folder=tmp_path), four[0], four[1])
    for gpu in four[:2]:
        gpu.set(processes=None)
    assert indexes(started(gpus_of(folder=tmp_path), four[0])) == indexes(started(gpus)) == [0, 1]
    with pytest.raises(Crashed, match=r"GPU 2 .* not among the GPUs that are charged"):
        started(gpus, four[2])


def test_layouts_are_charged_every_gpu_that_they_may_use(four):
    tuned, measured = (gpus_of(visible="0,1", knobs={"layout.replicas": [2]}) for _ in range(2))
    measured.claim(tuning=False)
    assert (indexes(started(tuned, four[0])), indexes(started(measured))) == ([0, 1], [0])


def test_a_running_server_is_charged_the_gpus_of_the_process_on_its_port(four, url):
    four[1].carry(ME), four[2].carry(OTHER)
    gpus = gpus_of(url)
    gpus.claim(tuning=True)
    assert indexes(gpus) == [1]


def test_a_remote_server_is_never_charged_this_machines_gpus(four, url, monkeypatch):
    assert (gpus_of(FAR, visible="0").gpus, gpus_of(FAR).measures_energy) == ([], False)
    with pytest.raises(InputError, match="another machine"):
        gpus_of(FAR, gpus=("0",))
    monkeypatch.setattr(psutil.Process, "name", lambda _: "ssh")
    assert gpus_of(url).gpus == []


def test_exporters_add_other_hosts_gpus_and_count_none_twice(four):
    text = scrape(POWER_USAGE=50) + scrape("GPU-far2", 1, POWER_USAGE=50) + scrape(four[3].uuid, 3, POWER_USAGE=50)
    with exporter(lambda: text) as far:
        both = gpus_of(visible="0", dcgm=(far.url, far.url), gpu_control=True)
        assert [gpu.uuid for gpu in both.gpus] == [four[0].uuid, "GPU-far", "GPU-far2"]
        assert both.measures_energy
        assert "this machine's GPUs only" in both.notes[0]
        assert [gpu.uuid for gpu in gpus_of(FAR, dcgm=(far.url,), gpus=("1",)).gpus] == ["GPU-far2"]


@pytest.mark.parametrize("given", [{}, {"allow_live": True}, {"visible": "0,1", "gpus": ("0",)}, {"devices": ("all",)}])
def test_a_command_is_refused_where_it_may_land_beside_another_engine(four, given):
    four[1].carry(OTHER)
    with pytest.raises(InputError, match=rf"GPU 1 .* another engine: a process \(pid {OTHER}, 19.5 GiB\)"):
        gpus_of(**given).claim(tuning=False)


def test_gpus_keeps_the_engine_off_the_gpus_that_it_leaves_out(four):
    four[0].carry(OTHER), four[0].set(utilization_pct=99)
    gpus = started(gpus_of(gpus=(four[2].uuid,)))
    assert gpus.engine_env == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "2"}


def test_a_busy_gpu_refuses_tuning_and_knobs_but_not_a_measurement(nvml, url):
    gpu = nvml.add(utilization_pct=80)
    with pytest.raises(InputError, match=r"80% busy.*--allow-live"):
        gpus_of(url).claim(tuning=True)
    gpus = gpus_of(url)
    gpus.claim(tuning=False)
    assert any("may include work that is not ours" in note for note in gpus.notes)
    with pytest.raises(InputError, match="--allow-live"):
        gpus.apply({"gpu.power-limit": 120})
    assert gpu.calls == []
    with closing(gpus_of(url, allow_live=True)) as gpus:
        gpus.apply({"gpu.power-limit": 120})
        assert gpu.state == (120, 0)


def test_a_knob_never_reaches_a_gpu_that_may_be_another_servers(four, url):
    four[1].carry(OTHER)
    with pytest.raises(InputError, match="Name them with --gpus"):
        gpus_of(url, knobs=CAP).claim(tuning=True)
    four[1].carry(ME)
    with pytest.raises(InputError, match=r"also carries a process.*--allow-live"):
        gpus_of(url, knobs=CAP).claim(tuning=False)
    assert [gpu.calls for gpu in four] == [[]] * 4


def test_gpu_knobs_are_permitted_only_when_asked_for(nvml):
    nvml.add(), nvml.add(**GB10)
    quiet = gpus_of(gpus=("0",))
    assert (quiet.permitted, "--gpu-control" in quiet.notes[0]) == ((), True)
    assert gpus_of(gpus=("0",), knobs=CAP).permitted == ("gpu.power-limit", "gpu.clock")
    assert gpus_of(gpus=("1",), gpu_control=True).permitted == ("gpu.clock",)


@pytest.mark.parametrize("asked", [{"knobs": CAP}, {"gpu_control": True}])
def test_missing_permission_is_said_before_anything_starts(nvml, asked):
    nvml.add(setter_error=NO_PERMISSION)
    with closing(gpus_of(**asked)) as gpus, pytest.raises(InputError, match="no permission"):
        gpus.claim(tuning=True)


def test_only_the_engines_gpu_is_set_and_the_user_hears_of_a_lock_first(four, capsys):
    with closing(gpus_of(knobs=CAP | {"gpu.clock": [900]})) as gpus:
        started(gpus, four[1])
        assert "replaces any clock lock" in capsys.readouterr().out
        gpus.apply({"gpu.power-limit": 120, "gpu.clock": 900, "engine.max-num-seqs": 4})
        assert [gpu.state for gpu in four] == [(140, 0), (120, 900), (140, 0), (140, 0)]
        with gpus.sampling(time.monotonic()) as meter:
            in_force = meter.histories()[0].info
        assert (in_force.power_limit_w, in_force.locked_clock_mhz, gpus.gpus[0].power_limit_w) == (120, 900, 140)
        with closing(gpus_of(visible="2", knobs=CAP)) as neighbour:
            neighbour.claim(tuning=True)
        gpus.apply({"gpu.clock": 900})
        assert four[1].state == (140, 900)
    assert four[1].state == (140, 0)


def test_idle_power_comes_only_from_an_idle_gpu(nvml, monkeypatch):
    nvml.add(draw_w=52), nvml.add(utilization_pct=None)
    nvml.add(utilization_pct=95)
    monkeypatch.setattr(gpu_waits, "IDLE_PATIENCE_S", 0.6)
    monkeypatch.setattr(gpu_waits, "IDLE_S", 0.4)
    gpus = gpus_of()
    gpus.prepare(pytest.fail)
    with gpus.sampling(time.monotonic()) as meter:
        assert [history.idle_power_w for history in meter.histories()] == [52, None, None]


def test_a_temperature_has_levelled_off_once_it_has_stood_still_for_a_while(nvml, monkeypatch):
    monkeypatch.setattr(gpu_waits, "LEVEL_S", 3)
    gpu, clock, level_at_s = nvml.add(), Clock(monkeypatch, "perwatt.gpu.sampler", "perwatt.gpu.nvml"), []

    def on_tick(meter):
        gpu.set(temperature_c=round(50 + 6 * min(clock.now_s, 5)))
        if gpu_waits.levelled_off(meter):
            level_at_s.append(clock.now_s)

    metered(nvml_devices(), clock, 9, on_tick)
    assert 5 < level_at_s[0] <= 5 + 3


def test_warm_up_lasts_until_the_temperature_levels_off(nvml, monkeypatch):
    nvml.add()
    waited = []
    monkeypatch.setattr(gpu_waits, "LEVEL_S", 600)

    def warm_up(seconds, done):
        assert (seconds, done()) == (600, False)
        monkeypatch.setattr(gpu_waits, "LEVEL_S", 0.1)
        waited.append(wait_until(done))

    gpus_of(settle_s=600).prepare(warm_up)
    assert waited
