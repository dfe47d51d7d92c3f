import os
import subprocess

import pytest
from msgspec.structs import replace

from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.gpu_script import gpu_sh
from perwatt.records.gpu import Gpu
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target

A = Gpu(uuid="GPU-a", name="A10", host="here", power_limit_w=140, default_power_limit_w=150, max_power_limit_w=150)
FACTS = RigFacts(engine="vllm", gpus=[A, replace(A, uuid="GPU-b; id"), Gpu(uuid="GPU-far", name="L4", host="far")])
BOTH = {"gpu.power-limit": 120, "gpu.clock": 1200}


def script_for(settings, facts):
    return gpu_sh(deployment_of(Target(), facts, settings))


@pytest.fixture
def run(tmp_path):
    """The script's status and the calls that it made, with nothing on PATH but an nvidia-smi that echoes."""

    def run(script, *args, status=0, listed=""):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "smi $*"; echo {listed}; exit {status}\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "gpu.sh").write_text(script)
        command = ["/bin/sh", tmp_path / "gpu.sh", *args]
        done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
        return done.returncode, [line[4:] for line in done.stdout.splitlines() if line.startswith("smi ")]

    return run


def test_it_applies_by_uuid_and_undoes_to_the_limit_that_was_found(run):
    script = script_for(BOTH, FACTS)
    gpus = ["GPU-a", "GPU-b; id"]
    assert run(script) == (0, [f"-i {gpu} {how}" for gpu in gpus for how in ("-pl 120", "-lgc 1200,1200")])
    assert run(script, "undo") == (0, [f"-i {gpu} {how}" for gpu in gpus for how in ("-pl 140", "-rgc")])
    assert run(script, "--help") == (2, [])
    assert "until reboot" in script


def test_a_failure_stops_applying_but_not_undoing(run):
    script = script_for({"gpu.power-limit": 120}, FACTS)
    assert run(script, status=4) == (1, ["-i GPU-a -pl 120"])
    assert run(script, "undo", status=4) == (1, ["-i GPU-a -pl 140", "-i GPU-b; id -pl 140"])


def test_a_simulated_recipe_says_so_and_goes_by_index(run):
    script = script_for({"gpu.clock": 900}, replace(FACTS, simulated=True))
    assert run(script) == (0, ["-i 0 -lgc 900,900", "-i 1 -lgc 900,900"])
    assert "SIMULATED" in script


def test_there_is_no_script_without_a_gpu_setting():
    assert script_for({"engine.max-num-seqs": 8, "gpu.clock": "default"}, FACTS) is None


def test_one_script_sets_each_hosts_own_gpus_of_an_engine_across_hosts(run):
    script = script_for({"gpu.power-limit": 120}, replace(FACTS, gpus=[A, replace(A, uuid="GPU-c", host="there")]))
    assert run(script, listed="GPU-a") == (0, ["-i GPU-a -pl 120"])
    assert run(script, listed="GPU-c") == (0, ["-i GPU-c -pl 120"])
    assert run(script, "undo", listed="GPU-c") == (0, ["-i GPU-c -pl 140"])
    assert run(script, listed="GPU-z") == (1, [])
