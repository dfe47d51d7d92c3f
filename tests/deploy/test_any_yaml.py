"""An engine is found wherever a YAML file has it."""

import pytest
import yaml

from perwatt.deploy.read.find import definition_at, definitions_in, notes_for_trials
from perwatt.records.errors import InputError
from tests.deploy.diffs import patch, recipe_at
from tests.deploy.yaml_shapes import PATCH, RAY, WITH_DIFF, WITHOUT_DIFF

WINNER = {"engine.max-num-seqs": 8, "pace.tpot": "25ms"}


def saved(folder, text):
    (path := folder / "chat.yaml").write_text(text)
    return str(path)


@pytest.mark.parametrize("text", WITH_DIFF + WITHOUT_DIFF)
def test_every_shape_gives_the_same_model_and_flags(text, tmp_path):
    found = definition_at(saved(tmp_path, text))
    assert (found.command.model, found.command.flags["max-num-seqs"]) == ("org/M", "64")
    notes_for_trials(found, simulated=True)


@pytest.mark.parametrize("text", WITH_DIFF)
@pytest.mark.slow
def test_a_pod_of_any_kind_gets_a_diff(text, tmp_path):
    path, changed = recipe_at(saved(tmp_path, text), WINNER)
    patch(path, changed.files["changes.diff"])
    command = definition_at(str(path)).command
    assert (command.flags["max-num-seqs"], command.variable("PERWATT_PACE_MS")) == ("8", "25")


@pytest.mark.parametrize("text", WITHOUT_DIFF)
def test_where_no_diff_can_be_written_the_recipe_lists_the_changes(text, tmp_path):
    _, changed = recipe_at(saved(tmp_path, text), WINNER)
    assert changed.files == {}
    assert all(part in str(changed.steps) for part in ("--max-num-seqs 8", "PERWATT_PACE_MS=25", "perwatt_pace.py"))


def test_a_patch_stays_one_document_and_has_no_real_trial(tmp_path):
    path, changed = recipe_at(saved(tmp_path, PATCH), WINNER)
    assert len(list(yaml.safe_load_all(changed.files[path.name]))) == 1
    assert yaml.safe_load(changed.files["perwatt-pace.yaml"])["kind"] == "ConfigMap"
    with pytest.raises(InputError, match="names no image"):
        notes_for_trials(definition_at(str(path)), simulated=False)


def test_a_secret_among_an_operators_settings_is_in_no_step(tmp_path):
    text = RAY.replace("64,", "64, hf_token: zebra quilt, thing: zebra,")
    assert "zebra" not in str(recipe_at(saved(tmp_path, text), WINNER)[1])
    assert {"zebra quilt", "zebra"} <= {secret.value for secret in definition_at(saved(tmp_path, text)).secrets}


DEPLOYMENT = """{kind: Deployment, metadata: {name: chat}, spec: {template: {spec: {containers: [
  {name: llm, image: 'vllm/vllm-openai:v0.30.0', args: [--model=org/Chat]}]}}}}"""
KSERVE = """{kind: InferenceService, metadata: {name: coder}, spec: {predictor: {model: {
  modelFormat: {name: huggingface}, storageUri: 'hf://org/Coder'%s}}}}"""
RUNTIME = """{kind: ServingRuntime, metadata: {name: vllm}, spec: {containers: [
  {name: kserve-container, image: 'vllm/vllm-openai:v0.30.0', args: [--model=/mnt/models]}]}}"""


@pytest.mark.parametrize("more", ["", ", args: [--max-model-len=4096]", ", runtime: vllm"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_mixes_formats_shows_every_engine_once(more, order, tmp_path):
    text = "\n---\n".join([DEPLOYMENT, RUNTIME, KSERVE % more][::order])
    path = saved(tmp_path, text)
    assert {found.name for found in definitions_in(text, tmp_path / "chat.yaml")} == {"chat/llm", "coder"}
    assert definition_at(f"{path}:chat").command.model == "org/Chat"
    with pytest.raises(InputError, match="could each be the engine"):
        definition_at(path)


def test_a_whole_name_wins_over_a_workload_of_that_name(tmp_path):
    path = saved(tmp_path, f"{DEPLOYMENT}\n---\n{(KSERVE % '').replace('coder', 'chat')}")
    assert [definition_at(f"{path}:{name}").command.model for name in ("chat", "chat/llm")] == ["org/Coder", "org/Chat"]
