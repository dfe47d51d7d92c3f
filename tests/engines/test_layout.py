import pytest

from perwatt.deploy.deployment import deployment_of
from perwatt.engines.command import parse_command
from perwatt.engines.layout import replica_commands
from perwatt.records.errors import Crashed
from perwatt.records.gpu import Gpu
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target

GPUS = [Gpu(uuid=f"GPU-{i}", name="A10", host="here", index=i) for i in (2, 3)]


def laid_out(text, parallel, replicas):
    settings = {"layout.tensor-parallel": parallel, "layout.replicas": replicas}
    return replica_commands(parse_command(text.split()), settings, GPUS)


@pytest.mark.parametrize(
    ("parallel", "replicas", "expected"),
    [
        (1, 2, [("2", "0.8"), ("3", "0.8")]),
        (1, 3, [("2", "0.4"), ("3", "0.8"), ("2", "0.4")]),
        (2, 2, [("2,3", "0.4"), ("2,3", "0.4")]),
    ],
)
def test_replicas_take_gpus_in_turn_and_divide_a_shared_one(parallel, replicas, expected):
    commands = laid_out("vllm serve M -tp 2 --gpu-memory-utilization 0.8", parallel, replicas)
    assert [(c.env["CUDA_VISIBLE_DEVICES"], c.flags["gpu-memory-utilization"]) for c in commands] == expected
    assert {command.flags["tensor-parallel-size"] for command in commands} == {str(parallel)}


def test_a_container_is_given_its_gpus_by_uuid():
    commands = laid_out("docker run --gpus all vllm/x M", 1, 2)
    assert [command.docker.values("gpus") for command in commands] == [['"device=GPU-2"'], ['"device=GPU-3"']]


def test_a_replica_wider_than_the_machine_is_not_started():
    with pytest.raises(Crashed, match="needs 4 GPUs"):
        laid_out("vllm serve M", 4, 2)


@pytest.mark.parametrize(("simulated", "devices"), [(True, [["0"], ["1"]]), (False, [["GPU-a"], ["GPU-b"]])])
def test_containers_get_simulated_gpus_by_index_and_real_ones_by_uuid(simulated, devices):
    gpus = [Gpu(uuid=f"GPU-{letter}", name="H100", host="here", index=i) for i, letter in enumerate("ab")]
    target = Target(command=("docker", "run", "--gpus", "all", "vllm/vllm-openai", "M"))
    deployment = deployment_of(target, RigFacts(engine="vllm", gpus=gpus, simulated=simulated), {"layout.replicas": 2})
    assert [replica.docker.devices(None) for replica in deployment.replicas] == devices


@pytest.mark.parametrize(
    ("options", "devices", "visible"),
    [
        ("--device nvidia.com/gpu=all --device /dev/x", ["/dev/x", "nvidia.com/gpu=GPU-3"], None),
        ("--privileged", [], "3"),
    ],
)
def test_a_container_that_saw_every_gpu_sees_only_its_own(options, devices, visible):
    second = laid_out(f"podman run {options} -e CUDA_VISIBLE_DEVICES=2,3 vllm/vllm-openai M", 1, 2)[1]
    assert (second.docker.values("device"), second.docker.devices(None)) == (devices, ["GPU-3"])
    assert second.variable("CUDA_VISIBLE_DEVICES") == visible


def test_vllms_other_flags_for_gpus_and_their_memory_are_followed():
    first = laid_out("vllm serve M --device-ids 2 --device-memory-utilization 0.4", 1, 4)[0]
    assert first.flags == {"tensor-parallel-size": "1", "gpu-memory-utilization": "0.2"}
    assert laid_out("vllm serve M -pcp 2", 1, 2)[0].env["CUDA_VISIBLE_DEVICES"] == "2,3"
