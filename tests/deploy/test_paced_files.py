"""What a pace adds to a deployment file: the plugin's files, and time to drain."""

from collections import Counter

import pytest
import yaml

from perwatt.deploy.write.changed_file import changed_file
from perwatt.pace.file import plugin_files
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy import files
from tests.deploy.diffs import patch, recipe
from tests.deploy.files import changed, read

PACED = {"pace.tpot": "25ms"}
OLD_FLAGS = "--scheduler-cls perwatt_pace.scheduler --middleware perwatt_pace.Announce"
OLD_COMPOSE = f"""\
services:
  llm:
    image: vllm/vllm-openai:v0.30.0
    command: M {OLD_FLAGS}
    environment:
      PYTHONPATH: /opt/perwatt
      PERWATT_PACE_MS: "40"
    volumes:
      - ./perwatt_pace.py:/opt/perwatt/perwatt_pace.py:ro
"""
OLD_POD = f"""\
apiVersion: v1
kind: Pod
metadata: {{name: chat}}
spec:
  containers:
  - name: llm
    image: vllm/vllm-openai:v0.30.0
    args: [M, {", ".join(OLD_FLAGS.split())}]
    env:
    - {{name: PYTHONPATH, value: /opt/perwatt}}
    - {{name: PERWATT_PACE_MS, value: "40"}}
    volumeMounts:
    - {{name: perwatt-pace, mountPath: /opt/perwatt, readOnly: true}}
  volumes:
  - {{name: perwatt-pace, configMap: {{name: perwatt-pace}}}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{name: perwatt-pace}}
data:
  perwatt_pace.py: |
    scheduler = None
"""


def test_a_compose_service_mounts_the_module_and_its_entry_points(tmp_path):
    service = yaml.safe_load(changed(read(tmp_path, files.COMPOSE_FOLDED), PACED)[1].text)["services"]["llm"]
    assert service["volumes"][1:] == [
        "./perwatt_pace.py:/opt/perwatt/perwatt_pace.py:ro",
        "./perwatt_pace-1.dist-info:/opt/perwatt/perwatt_pace-1.dist-info:ro",
    ]
    assert service["stop_grace_period"] == "330s"


@pytest.mark.parametrize("text", [files.DEPLOYMENT, OLD_POD])
def test_a_pod_gets_each_file_at_its_path(tmp_path, text):
    paced = read(tmp_path, changed(read(tmp_path, text), PACED)[1].text)
    assert paced.files == {f"volumes/perwatt-pace/{path}": body for path, body in plugin_files().items()}
    assert paced.command.flags.keys().isdisjoint({"scheduler-cls", "middleware"})
    assert "terminationGracePeriodSeconds: 330" in paced.text


def test_two_workloads_do_not_share_a_config_map(tmp_path):
    texts = (OLD_POD, OLD_POD.replace("name: chat", "name: code"))
    maps = [list(yaml.safe_load_all(changed(read(tmp_path, text), PACED)[1].text))[-1] for text in texts]
    assert len({"perwatt-pace", *(each["metadata"]["name"] for each in maps)}) == 3


def test_helm_values_name_the_config_map_that_comes_with_them(tmp_path):
    written = changed(read(tmp_path, files.HELM), PACED)[1]
    config_map = yaml.safe_load(written.files["perwatt-pace.yaml"])
    source = yaml.safe_load(written.text)["servingEngineSpec"]["modelSpec"][0]["extraVolumes"][0]["configMap"]
    assert source["name"] == config_map["metadata"]["name"]
    assert {item["path"]: config_map["data"][item["key"]] for item in source["items"]} == plugin_files()


@pytest.mark.parametrize(("own", "after"), [("", "330"), ("TimeoutStopSec=20\n", "330"), ("TimeoutStopSec=1h\n", "1h")])
def test_a_unit_lets_the_engine_drain_before_its_workers_get_a_signal(tmp_path, own, after):
    text = changed(read(tmp_path, files.UNIT.replace("[Service]\n", f"[Service]\n{own}")), PACED)[1].text
    settings = [line for line in text.splitlines() if line.startswith(("TimeoutStopSec", "KillMode"))]
    assert sorted(settings) == ["KillMode=mixed", f"TimeoutStopSec={after}"]


@pytest.mark.parametrize(
    ("own", "reply_s", "drain"), [("", 20, "300"), ("", 610, "660"), (" --shutdown-timeout 900", 610, "900")]
)
def test_the_drain_outlasts_the_longest_reply_and_the_grace_period_outlasts_the_drain(tmp_path, own, reply_s, drain):
    found = read(tmp_path, files.COMPOSE_LINE + own)
    study = Study(engine=Target(file=f"{found.path}:llm", command=found.line), workload={})
    text = changed_file(study, RigFacts(engine="vllm"), PACED, reply_s).files[found.path.name]
    assert read(tmp_path, text).command.flags["shutdown-timeout"] == drain
    assert yaml.safe_load(text)["services"]["llm"]["stop_grace_period"] == f"{int(drain) + 30}s"


@pytest.mark.slow
def test_a_recipe_renews_an_older_file_and_drops_its_flags(tmp_path):
    (tmp_path / "perwatt_pace.py").write_text("scheduler = None\n")
    path, new = recipe(tmp_path, OLD_COMPOSE, PACED)
    service = yaml.safe_load(patch(path, new.files["changes.diff"]))["services"]["llm"]
    assert (service["command"], len(service["volumes"])) == ("M --shutdown-timeout 300", 2)
    assert service["environment"] == {"PYTHONPATH": "/opt/perwatt", "PERWATT_PACE_MS": "25"}
    assert {name: (tmp_path / name).read_text() for name in plugin_files()} == plugin_files()


@pytest.mark.slow
@pytest.mark.parametrize("text", [files.COMPOSE_LIST, files.DEPLOYMENT, files.HELM, *files.UNITS])
def test_a_second_recipe_changes_only_the_pace(tmp_path, text):
    path, first = recipe(tmp_path, text, PACED)
    paced = patch(path, first.files["changes.diff"])
    path, second = recipe(tmp_path, paced, {"pace.tpot": "80ms"})
    again = patch(path, second.files["changes.diff"])
    before, after = Counter(paced.split()), Counter(again.split())
    assert [word.replace("25", "80") for word in (before - after).elements()] == [*(after - before).elements()] != []
