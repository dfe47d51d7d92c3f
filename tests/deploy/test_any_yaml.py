"""An engine is found wherever a YAML file has it."""

import textwrap

import pytest
import yaml

from perwatt.deploy.read.find import definition_at, notes_for_trials
from perwatt.records.errors import InputError
from tests.deploy import files
from tests.deploy.diffs import patch, recipe_at

WINNER = {"engine.max-num-seqs": 8, "pace.tpot": "25ms"}
CONTAINER = "{name: llm, image: 'vllm/vllm-openai:v0.30.0', args: [org/M, --max-num-seqs=64]}"


def of_kind(kind, spec):
    return f"apiVersion: example.org/v1\nkind: {kind}\nmetadata: {{name: chat}}\nspec:\n{textwrap.indent(spec, '  ')}\n"


PATCH = of_kind(
    "Deployment", "template:\n  spec:\n    containers:\n    - {name: vllm, args: [org/M, --max-num-seqs=64]}"
)
WITH_DIFF = [
    of_kind("LeaderWorkerSet", f"group:\n  workerTemplate:\n    spec:\n      containers:\n      - {CONTAINER}"),
    of_kind("InferenceService", f"predictor:\n  containers:\n  - {CONTAINER}"),
    of_kind("HelmRelease", "values:\n" + textwrap.indent(files.HELM.replace(": M", ": org/M"), "  ")),
    PATCH,
]
RAY = """\
applications:
- import_path: ray.serve.llm:build_openai_app
  args:
    llm_configs:
    - model_loading_config: {model_id: chat, model_source: org/M}
      engine_kwargs: {max_num_seqs: 64, enforce_eager: False}
"""
WITHOUT_DIFF = [
    RAY,
    of_kind("RayService", "serveConfigV2: |\n" + textwrap.indent(RAY, "  ")),
    of_kind("Application", "helm:\n  values: |\n" + textwrap.indent(files.HELM.replace(": M", ": org/M"), "    ")),
    of_kind("Model", "url: hf://org/M\nengine: VLLM\nargs: [--max-num-seqs=64]"),
    of_kind(
        "InferenceService",
        "predictor:\n  model:\n    modelFormat: {name: huggingface}\n"
        "    args: [--model_name=chat, --model_id=org/M, --max-num-seqs=64]",
    ),
    of_kind(
        "ServingRuntime",
        "containers:\n- {image: a/vllm, command: [vllm, serve], args: [--model=/mnt/models, --max-num-seqs=64]}",
    )
    + "---\n"
    + of_kind(
        "InferenceService", "predictor:\n  model: {runtime: chat, modelFormat: {name: vLLM}, storageUri: 'hf://org/M'}"
    ),
    "image: {repository: vllm/vllm-openai, tag: v0.30.0}\nmodel: {name: org/M}\nvllm: {maxNumSeqs: 64}\n",
    "image: {repository: vllm/vllm-openai, tag: v0.30.0}\ncommand: [vllm, serve, org/M, --max-num-seqs, '64']\n",
    "modelArtifacts: {uri: 'hf://org/M'}\ndecode:\n  containers:\n"
    "  - {name: vllm, image: a/b, modelCommand: vllmServe, args: [--max-num-seqs=64]}\n",
    of_kind("LeaderWorkerSet", f"leaderTemplate: {{spec: {{containers: [{CONTAINER}]}}}}\n")
    + f"  workerTemplate: {{spec: {{containers: [{CONTAINER.replace('64', '64, --headless')}]}}}}\n",
]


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
