import pytest
import yaml

from perwatt.deploy.read.find import definition_at
from perwatt.deploy.write.changed_file import new_file
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy import files
from tests.deploy.diffs import patch, recipe

WINNER = {"engine.max-num-seqs": 8, "pace.tpot": "25ms"}


@pytest.mark.parametrize("saved_as", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("text", [files.COMPOSE_LIST, files.COMPOSE_LINE, files.POD, files.HELM, files.UNIT])
def test_patch_makes_the_recipes_file_and_no_change_is_the_same_bytes(text, saved_as, tmp_path):
    path, same = recipe(tmp_path, saved_as(text), {})
    assert same.files == {path.name: saved_as(text), "changes.diff": ""}
    path, changed = recipe(tmp_path, saved_as(text), WINNER)
    assert patch(path, changed.files["changes.diff"]) == changed.files[path.name] != saved_as(text)
    assert (tmp_path / "perwatt_pace.py").exists() == (text not in (files.POD, files.HELM))


@pytest.mark.parametrize(
    "text",
    [
        files.COMPOSE_LIST.replace("${HF_TOKEN}", "pw-4242-x"),
        files.COMPOSE_LIST.replace("${HF_TOKEN}", "${HF_TOKEN:-pw-4242-x}"),
        files.COMPOSE_LIST + "    environment: {POSTGRES_PASSWORD: pw-4242-x}\n",
        files.COMPOSE_LIST.replace("Raised for the launch.", "HF_TOKEN=pw-4242-x"),
        files.COMPOSE_LIST.replace("- M\n", "- M\n      - --api-key\n      - pw-4242-x\n"),
        files.COMPOSE_FOLDED.replace("INFO", "INFO\n            CACHE: redis://app:pw-4242-x@cache"),
        "apiVersion: v1\nkind: Secret\nmetadata: {name: hub}\ndata:\n  a: pw-4242-x\n---\n" + files.DEPLOYMENT,
        files.DEPLOYMENT.replace(
            "          value: M\n", "          value: M\n        - {name: WANDB_KEY, value: pw-4242-x}\n"
        ),
        files.HELM.replace("{secretName: hub, secretKey: token}", "pw-4242-x"),
        files.UNIT.replace("MODEL=M", "MODEL=M HF_TOKEN=pw-4242-x"),
    ],
)
def test_a_file_with_a_secret_gives_only_a_diff_that_applies_without_showing_it(text, tmp_path):
    path, changed = recipe(tmp_path, text, WINNER)
    assert path.name not in changed.files
    assert "pw-4242-x" not in str(changed)
    assert len(changed.notes) == 1
    patched = patch(path, changed.files["changes.diff"])
    assert "pw-4242-x" in patched
    assert files.read(tmp_path, patched).command.flags["max-num-seqs"] == "8"


def test_a_secret_on_a_changed_line_is_hidden_and_the_note_says_to_edit_by_hand(tmp_path):
    _, changed = recipe(tmp_path, files.COMPOSE_LINE + " --api-key pw-4242-x", WINNER)
    assert "--max-num-seqs=8 --api-key <redacted>" in changed.files["changes.diff"]
    assert "pw-4242-x" not in str(changed)
    assert "by hand" in changed.notes[0]


def test_a_secret_from_the_environment_stays_a_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "pw-4242-x")
    path, changed = recipe(tmp_path, files.COMPOSE_LIST, {"layout.replicas": 2})
    assert "HF_TOKEN=${HF_TOKEN}" in changed.files[path.name]
    assert "pw-4242-x" not in str(changed)


def test_clocks_become_a_unit_and_a_format_that_cannot_set_them_says_so(tmp_path):
    _, changed = recipe(tmp_path, files.DEPLOYMENT, {"gpu.clock": 900})
    assert "ExecStart=/usr/bin/env nvidia-smi -i GPU-1 -lgc 900,900\n" in changed.files["perwatt-gpu.service"]
    assert "can't set a clock" in changed.steps[0]


def test_a_change_that_the_file_cannot_hold_is_a_note_and_no_file(tmp_path):
    _, changed = recipe(tmp_path, files.POD, {"layout.replicas": 2})
    assert changed.files == {}
    assert "a Pod has no replicas" in changed.notes[0]


@pytest.mark.parametrize("program", [("vllm", "serve"), ("docker", "run", "-d", "-v", "/m:/m", "vllm/vllm-openai")])
@pytest.mark.parametrize("form", ["compose", "kubernetes", "systemd"])
def test_a_new_file_has_the_recipes_command_with_its_text_as_text_and_no_secret(form, program, tmp_path, monkeypatch):
    command = (*program, "M", "--chat-template", files.AWKWARD, "--api-key", "<redacted>")
    study = Study(engine=Target(command=command), workload={})
    text, steps = new_file(form, study, RigFacts(engine="vllm", version="0.30.0+cpu"), WINNER)
    assert "OPENAI_API_KEY" in " ".join(steps)
    monkeypatch.setenv("OPENAI_API_KEY", "pw-4242-x")
    (tmp_path / "env").write_text("OPENAI_API_KEY=pw-4242-x\n")
    (path := tmp_path / "new").write_text(text.replace("/etc/perwatt/vllm.env", str(tmp_path / "env")))
    found = definition_at(str(path)).command
    assert (found.flags["chat-template"], found.flags["max-num-seqs"]) == (files.AWKWARD, "8")
    assert (found.api_key, found.variable("PERWATT_PACE_MS")) == ("pw-4242-x", "25")


def test_a_new_compose_file_pins_the_measured_version_and_keeps_a_loopback_address():
    study = Study(engine=Target(command=("vllm", "serve", "M", "--host", "127.0.0.1", "--port", "81")), workload={})
    service = yaml.safe_load(new_file("compose", study, RigFacts(engine="vllm", version="0.30.0+cpu"), {})[0])
    assert service["services"]["vllm"]["image"] == "vllm/vllm-openai:v0.30.0"
    assert service["services"]["vllm"]["ports"] == ["127.0.0.1:81:81"]


def test_with_no_change_no_note_sends_the_user_to_an_empty_diff(tmp_path):
    _, same = recipe(tmp_path, files.COMPOSE_LIST.replace("${HF_TOKEN}", "pw-4242-x"), {})
    assert same.files == {"changes.diff": ""} and not same.notes


def test_a_new_deployment_can_be_updated_without_a_spare_gpu():
    study = Study(engine=Target(command=("vllm", "serve", "M")), workload={})
    deployment = next(yaml.safe_load_all(new_file("kubernetes", study, RigFacts(engine="vllm"), {})[0]))
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
