"""A trial runs what the file would start, and a recipe deploys what was measured or is not written."""

import pytest
import yaml

from perwatt import api
from perwatt.deploy.read import drop_ins
from perwatt.deploy.read.find import definition_at, notes_for_trials
from perwatt.records.errors import InputError
from tests.deploy import files
from tests.deploy.diffs import patch, recipe, recipe_at
from tests.deploy.files import changed, read
from tests.deploy.yaml_shapes import AUTOSCALED

COMPOSE = "services:\n  llm:\n    image: vllm/vllm-openai\n    command: M --max-num-seqs 64\n"
POD = files.DEPLOYMENT.replace("nvidia.com/gpu: 2", "LIMITS")
QUADLET = """\
[Container]
Image=docker.io/vllm/vllm-openai:v0.30.0
AddDevice=nvidia.com/gpu=all
Volume=./models:/models:ro
Environment=VLLM_LOGGING_LEVEL=INFO
PodmanArgs=--ipc=host
Exec=M --max-num-seqs 64
"""


@pytest.mark.slow
def test_an_override_file_is_merged_and_the_diff_goes_to_the_file_that_has_the_command(tmp_path):
    (base := tmp_path / "compose.yaml").write_text(
        COMPOSE + "    environment: [A=1, B=1]\n    volumes: [/a:/m, /b:/n]\n    ports: ['1:8000']\n    ipc: host\n"
    )
    (override := tmp_path / "docker-compose.override.yml").write_text(
        "services:\n  llm:\n    command: BIG --max-num-seqs 4\n    environment: {B: 2}\n    volumes: [/c:/m]\n"
        "    ports: !override ['2:8000']\n    ipc: !reset null\n"
    )
    line = "docker run -p 2:8000 -v /c:/m -v /b:/n -e A=1 -e B=2 vllm/vllm-openai BIG --max-num-seqs 4"
    assert definition_at(str(base)).line == definition_at(str(override)).line == tuple(line.split())
    _, refused = recipe_at(str(base), {"engine.max-num-seqs": 8})
    assert refused.files == {} and override.name in refused.notes[0]
    _, written = recipe_at(str(override), {"engine.max-num-seqs": 8})
    patch(override, written.files["changes.diff"])
    assert definition_at(str(base)).command.flags["max-num-seqs"] == "8"


def test_drop_ins_of_the_instance_and_of_other_folders_count(tmp_path, monkeypatch):
    monkeypatch.setattr(drop_ins, "SYSTEM_FOLDERS", (str(tmp_path / "etc"), str(tmp_path / "lib")))
    texts = {
        "lib/my-llm@.service": "ExecStart=vllm serve ${MODEL} --a ${A} --b ${B}",
        "lib/my-llm@.service.d/1.conf": "Environment=MODEL=hidden A=hidden",
        "etc/my-llm@0.service.d/1.conf": "Environment=MODEL=M",
        "etc/my-llm@1.service.d/2.conf": "Environment=MODEL=other",
        "lib/my-.service.d/0.conf": "Environment=MODEL=early A=1",
        "etc/my-llm@.service.d/3.conf": "Environment=B=2",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"[Service]\n{text}\n")
    command = definition_at(f"{tmp_path}/lib/my-llm@.service:0").command
    assert (command.model, command.flags) == ("M", {"a": "1", "b": "2"})


def test_a_command_in_a_drop_in_is_read_and_its_changes_are_listed(tmp_path):
    (tmp_path / "chat.service.d").mkdir()
    (tmp_path / "chat.service.d/a.conf").write_text(
        "[Service]\nExecStart=\nExecStart=vllm serve BIG --max-num-seqs 4\n"
    )
    assert read(tmp_path, files.UNIT).command.model == "BIG"
    _, made = recipe(tmp_path, files.UNIT, {"engine.max-num-seqs": 8})
    assert made.files == {} and "`--max-num-seqs 8`" in made.steps[0]


@pytest.mark.slow
def test_a_quadlet_is_a_podman_run_and_gets_a_diff(tmp_path):
    (path := tmp_path / "llm.container").write_text(QUADLET)
    assert " ".join(definition_at(str(path)).line) == (
        f"podman run --device nvidia.com/gpu=all -v {tmp_path}/models:/models:ro --ipc=host "
        "-e VLLM_LOGGING_LEVEL=INFO docker.io/vllm/vllm-openai:v0.30.0 M --max-num-seqs 64"
    )
    _, made = recipe_at(str(path), {"engine.max-num-seqs": 8, "pace.tpot": "25ms"})
    text = patch(path, made.files["changes.diff"])
    assert text == made.files[path.name] and text.endswith("[Service]\nTimeoutStopSec=330\n")
    command = definition_at(str(path)).command
    assert (command.flags["max-num-seqs"], command.variable("PERWATT_PACE_MS")) == ("8", "25")
    assert command.docker.values("stop-timeout") == ["330"] and len(command.docker.values("volume")) == 3


def test_an_empty_entry_point_clears_the_images_own(tmp_path):
    line = read(tmp_path, COMPOSE.replace(": M", ": vllm serve M") + "    entrypoint: []\n").line
    assert line[:5] == ("docker", "run", "--entrypoint=", "vllm/vllm-openai", "vllm")


def test_configs_that_the_compose_file_holds_are_mounted_or_asked_for(tmp_path):
    text = COMPOSE.replace("M --max-num-seqs 64", "--config /c.yaml") + (
        "    configs: [c.yaml]\n    secrets: [key]\nsecrets: {key: {environment: KEY}}\n"
        "configs:\n  c.yaml:\n    content: '{model: M, max-num-seqs: 5}'\n"
    )
    found = read(tmp_path, text)
    assert (found.command.model, found.command.flags["max-num-seqs"]) == ("M", "5")
    assert list(found.files.values()) == ["{model: M, max-num-seqs: 5}"]
    assert "/run/secrets/key" in found.needs[0]


def test_a_pods_limits_reach_the_trial(tmp_path):
    docker = read(tmp_path, POD.replace("LIMITS", "{cpu: 2500m, memory: 16Gi}")).command.docker
    assert (docker.values("cpus"), docker.values("memory")) == (["2.5"], ["16384m"])


@pytest.mark.parametrize(
    "text",
    [
        POD.replace("LIMITS", "nvidia.com/mig-3g.40gb: 1"),
        POD.replace("LIMITS", "cpu: 1\n          claims: [{name: gpu}]"),
        files.HELM.replace("requestGPU: 2", "requestGPU: 2\n    requestGPUType: amd.com/gpu"),
    ],
)
def test_a_device_that_docker_does_not_know_by_that_name_is_asked_for(text, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="export PERWATT_DEVICES"):
        notes_for_trials(read(tmp_path, text), simulated=False)
    monkeypatch.setenv("PERWATT_DEVICES", "nvidia.com/gpu=0:1")
    assert read(tmp_path, text).command.docker.values("device") == ["nvidia.com/gpu=0:1"]


def test_the_charts_other_keys_reach_the_trial(tmp_path):
    text = files.HELM.replace(
        "    vllmConfig:", "    raySpec: {enabled: false}\n    modelRevision: v2\n    vllmConfig:"
    )
    found = read(tmp_path, text + "      runner: generate\n  env: [{name: A, value: '1'}]\n")
    assert (found.command.flags["revision"], found.command.flags["runner"]) == ("v2", "generate")
    assert (found.command.variable("A"), found.obstacles, found.command.docker.values("ipc")) == ("1", [], [])
    assert read(tmp_path, text + "      tensorParallelSize: 2\n").command.docker.values("ipc") == ["host"]


def test_replicas_under_keda_are_a_step_and_not_an_edit_that_does_nothing(tmp_path):
    text = files.HELM + "    keda: {enabled: true}\n"
    path, made = recipe(tmp_path, text, {"layout.replicas": 2})
    assert "replicaCount: 1" in made.files[path.name] and "maximum by 2" in made.steps[0]


@pytest.mark.slow
def test_the_recipe_names_an_autoscaler_that_a_pace_would_mislead_and_has_a_way_back(tmp_path):
    text = AUTOSCALED + AUTOSCALED.removeprefix(files.DEPLOYMENT).replace("ours", "theirs").replace("chat", "other")
    path, made = recipe(tmp_path, text, {"pace.tpot": "25ms"})
    assert "HorizontalPodAutoscaler ours" in made.steps[0] and made.steps[0] in made.notes
    assert "theirs" not in str(made.steps) and "patch -R" in made.steps[-1]
    patch(path, made.files["changes.diff"])
    assert patch(path, made.files["changes.diff"], "-R") == text


@pytest.mark.parametrize(("failures", "warned"), [(20, True), (60, False)])
def test_a_probe_that_leaves_a_start_little_time_is_named(failures, warned, tmp_path):
    text = POD.replace("LIMITS", f"cpu: 1\n        startupProbe: {{failureThreshold: {failures}}}")
    found = read(tmp_path, text)
    assert bool(found.cautions(changed(found, {"engine.max-num-seqs": 8})[0], start_s=150)) == warned


def test_the_routers_pod_meets_the_restricted_level_and_a_quota(tmp_path):
    text = changed(read(tmp_path, files.DEPLOYMENT), {"router.policy": "round-robin"})[1].text
    (container,) = list(yaml.safe_load_all(text))[-2]["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"] == {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert all(container["resources"][key].keys() == {"cpu", "memory"} for key in ("requests", "limits"))


@pytest.mark.parametrize("line", ["devices: [nvidia.com/gpu=all]", "privileged: true"])
def test_compose_replicas_each_see_only_their_own_gpu(line, tmp_path):
    (path := tmp_path / "new.yaml").write_text(
        changed(read(tmp_path, f"{COMPOSE}    {line}\n"), {"layout.replicas": 2})[1].text
    )
    for name, gpu in zip(("llm", "llm-2"), files.GPUS, strict=False):
        command = definition_at(f"{path}:{name}").command
        assert command.docker.devices(None) == [gpu.uuid]
        assert command.variable("CUDA_VISIBLE_DEVICES") == (gpu.uuid if "privileged" in line else None)


@pytest.mark.slow
def test_no_router_is_written_before_an_engine_that_serves_tls(tmp_path):
    text = COMPOSE.replace("M --max-num-seqs 64", "Qwen/Qwen3-8B --max-num-seqs 2 --ssl-certfile /c.pem")
    engine = {"from": files.saved(tmp_path, text), "simulate": "h100-sxm:2"}
    load = {"workload": {"main": {"concurrency": 8, "output_tokens": 20}}, "duration": "5s", "tolerance": "100%"}
    study = {"engine": engine, "goal": "throughput", "knobs": {"layout.replicas": [2]}, **load}
    result = api.tune(study, out=tmp_path / "out")
    assert result.best.settings == {"layout.replicas": 2}
    assert {path.name for path in (tmp_path / "out/recipe").iterdir()} == {"README.md", "router.yaml"}
    assert any("TLS" in note for note in result.notes)
