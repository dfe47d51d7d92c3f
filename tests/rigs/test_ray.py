"""On a real Ray cluster of two nodes, with stand-in engines and GPUs."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from perwatt.records.errors import InputError
from perwatt.rigs.ray.cluster import connected
from tests.standins.cluster import ADDRESSES, ray_cluster
from tests.standins.engine import starts
from tests.standins.nvml import StandIn
from tests.standins.server import scripted
from tests.waiting import gone, wait_until

pytestmark = pytest.mark.cluster

LOAD = ["--requests", "8", "--concurrency", "8", "--prompt-tokens", "20", "--output-tokens", "12", "--warmup", "0"]


@pytest.fixture
def gpus(nvml, tmp_path):
    """A GPU for each node. The driver's own machine has none."""
    made = [StandIn(nvml._library, tmp_path / address) for address in ADDRESSES]
    return [
        node.add(uuid=f"GPU-{i}abc", draw_w=watts)
        for i, (node, watts) in enumerate(zip(made, (120, 130), strict=False))
    ]


@pytest.fixture
def cluster(standins, gpus, tmp_path):
    """The second node's engines are half as fast."""
    envs = [{"STANDIN_NVML": str(tmp_path / address), "SLOWER": str(i + 1)} for i, address in enumerate(ADDRESSES)]
    envs[0]["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    with ray_cluster(gpus=1, envs=envs) as cluster:
        yield cluster


def tuning(cluster, tmp_path, *more):
    words = [sys.executable, "-m", "perwatt", "tune", "--json", "--out", "out", "--ray", cluster.address, *LOAD, *more]
    command = ["--", "vllm", "serve", "M", "--token-s", "0.03", "--max-num-seqs", "2"]
    return subprocess.Popen([*words, *command], cwd=tmp_path, stdout=subprocess.PIPE, text=True)


def starts_on(standins, address):
    return [start for start in starts(standins) if start["env"]["RAY_NODE"].endswith(address)]


def test_a_study_outlives_a_node_that_is_killed_in_a_trial(cluster, standins, tmp_path):
    knob = "engine.max-num-seqs=3,4,5,6,7,8"
    with tuning(cluster, tmp_path, "--goal", "throughput", "--knob", knob) as process:
        lost = wait_until(lambda: starts_on(standins, ADDRESSES[1])[1:], 200)[0]
        cluster.kill(ADDRESSES[1])
        result = json.loads(process.communicate(timeout=300)[0])
    assert (result["verdict"], result["best"]["settings"]) == ("improved", {"engine.max-num-seqs": 8})
    assert result["best"]["node"] == result["baseline"]["node"] and result["best"]["node"].startswith(ADDRESSES[0])
    assert {trial["settings"].get("engine.max-num-seqs") for trial in result["trials"]} == {None, 3, 4, 5, 6, 7, 8}
    assert "crashed" not in {trial["status"] for trial in result["trials"]}
    value = lost["args"][lost["args"].index("--max-num-seqs") + 1]
    assert any(value in start["args"] for start in starts_on(standins, ADDRESSES[0]))
    assert any("was lost. Ray says: " in note for note in result["notes"])
    assert {start["env"].get("OMP_NUM_THREADS") for start in starts(standins)} == {os.environ.get("OMP_NUM_THREADS")}
    wait_until(lambda: all(gone(start["pid"]) and gone(start["child"]) for start in starts(standins)))


def test_a_killed_driver_leaves_no_engine_and_no_changed_gpu_and_the_study_resumes(cluster, standins, gpus, tmp_path):
    study = ["--goal", "throughput", "--knob", "gpu.power-limit=100,105,110,115"]
    with tuning(cluster, tmp_path, *study) as process:
        wait_until(lambda: len(list(tmp_path.glob("out/runs/*.gz"))) >= 3 and any(c.state[0] != 140 for c in gpus), 200)
        process.kill()
    wait_until(lambda: all(gone(start["pid"]) and gone(start["child"]) for start in starts(standins)))
    wait_until(lambda: [gpu.state for gpu in gpus] == [(140, 0), (140, 0)])
    kept = {path: path.read_bytes() for path in tmp_path.glob("out/journal/*/*.json")}
    with tuning(cluster, tmp_path, *study) as process:
        result = json.loads(process.communicate(timeout=300)[0])
    assert {path: path.read_bytes() for path in kept} == kept
    assert all(start["env"].get("CUDA_VISIBLE_DEVICES") for start in starts(standins))
    # The first node's trials are twice as fast as the second's baseline, and that is no gain.
    assert result["verdict"] == "no-change"
    assert Counter(trial["settings"].get("gpu.power-limit") for trial in result["trials"])[None] == 2
    assert {trial["settings"].get("gpu.power-limit") for trial in result["trials"]} == {None, 100, 105, 110, 115}
    assert all(gpu["host"] in trial["node"] for trial in result["trials"] for gpu in trial["summary"]["gpus"])
    assert [gpu.state for gpu in gpus] == [(140, 0), (140, 0)]


def test_auto_never_starts_a_cluster_whatever_ray_address_says(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(InputError, match="RAY_ADDRESS"), connected("auto"):
        pass


def test_one_engine_across_nodes_has_every_nodes_gpus_metered_and_capped(cluster, gpus, perwatt):
    with scripted(token_s=0.01) as server, subprocess.Popen(["sleep", "200"]) as worker:
        try:
            for gpu in gpus:
                gpu.carry(worker.pid)
            target = ["--json", "--ray", cluster.address, "--url", server.url]
            done = perwatt("bench", *target, "--duration", "3s", "--warmup", "0", "--set", "gpu.power-limit=125")
            seen = perwatt("doctor", *target, "--duration", "1s")
        finally:
            worker.kill()
    assert done.returncode == 0, done.stderr
    energy = json.loads(done.stdout)["energy"]
    assert energy["hosts"] == pytest.approx({ADDRESSES[0]: 3 * 120, ADDRESSES[1]: 3 * 125}, rel=0.02)
    assert energy["joules"] == pytest.approx(3 * 245, rel=0.02)
    assert [gpu.state for gpu in gpus] == [(140, 0), (140, 0)]
    assert {gpu["host"]: round(gpu["power_w"]) for gpu in json.loads(seen.stdout)["gpus"]} == dict(
        zip(ADDRESSES, (120, 130), strict=False)
    )
