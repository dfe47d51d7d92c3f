"""A simulated study runs all of a file's replicas, and its recipe says how many are left."""

import pytest
import yaml
from msgspec.structs import replace

from perwatt import api
from perwatt.deploy.write.changed_file import changed_file
from perwatt.records.metric import ENERGY
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.study.fleet import with_replicas
from perwatt.tune.catalogue.choose_knobs import choose_knobs

pytestmark = pytest.mark.slow

WORKLOAD = """apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: llm}
spec:
  replicas: 4
  selector: {matchLabels: {app: chat}}
  template:
    spec:
      containers:
        - {name: vllm, image: "vllm/vllm-openai:v0.31.0", args: [--model=Qwen/Qwen3-8B, --tensor-parallel-size=2]}
"""
HPA = """---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: chat, namespace: llm}
spec: {scaleTargetRef: {kind: Deployment, name: chat}, minReplicas: 4, maxReplicas: 9}
"""
KEDA = HPA.replace("HorizontalPodAutoscaler", "ScaledObject").replace("Replicas", "ReplicaCount")
COMPOSE = """services:
  chat:
    image: vllm/vllm-openai:v0.31.0
    command: --model Qwen/Qwen3-8B --tensor-parallel-size 2
    deploy: {replicas: 4}
"""
HELM = """servingEngineSpec:
  modelSpec:
    - name: chat
      repository: vllm/vllm-openai
      tag: v0.31.0
      modelURL: Qwen/Qwen3-8B
      replicaCount: 4
      vllmConfig: {tensorParallelSize: 2}
      keda: {enabled: true, minReplicaCount: 4, maxReplicaCount: 9}
"""


def study_with(folder, text, gpus="h100-sxm", **more):
    (folder / "file.yaml").write_text(text)
    engine = {"from": str(folder / "file.yaml"), "simulate": gpus}
    return with_replicas(study_of({"engine": engine, "workload": {"main": {"rate": 2}}, **more}), None, print)


def changed(study, settings):
    return changed_file(study, SimulatedRig(study).facts, settings).files["file.yaml"]


@pytest.mark.parametrize(
    "text", [WORKLOAD, WORKLOAD + HPA, WORKLOAD + KEDA, WORKLOAD.replace("  replicas: 4\n", "") + HPA, COMPOSE, HELM]
)
def test_the_diff_changes_the_count_wherever_the_file_sets_it_and_nothing_else(tmp_path, text):
    study = study_with(tmp_path, text)
    assert (study.engine.replicas, len(SimulatedRig(study).facts.gpus)) == (4, 8)
    assert changed(study, {"layout.replicas": 3}) == text.replace(": 4", ": 3")
    assert changed(study, {}) == text


@pytest.mark.parametrize("other", [HPA.replace("minReplicas: 4", "minReplicas: 1"), HPA.replace("llm", "test")])
def test_a_lower_minimum_and_another_namespaces_autoscaler_stay(tmp_path, other):
    assert changed(study_with(tmp_path, WORKLOAD + other), {"layout.replicas": 2}).endswith(other)


@pytest.mark.parametrize(("gpus", "replicas"), [("h100-sxm:8", 4), ("h100-sxm:2", 1)])
def test_gpus_that_do_not_hold_all_replicas_run_one(tmp_path, gpus, replicas):
    assert SimulatedRig(study_with(tmp_path, WORKLOAD, gpus)).facts.replicas == replicas


@pytest.mark.parametrize(("now", "proposed"), [(2, []), (3, [2]), (8, [2, 4, 6, 7])])
def test_fewer_replicas_are_proposed_but_never_only_one(tmp_path, now, proposed):
    study = study_with(tmp_path, WORKLOAD.replace("replicas: 4", f"replicas: {now}"))
    plan = choose_knobs(study, SimulatedRig(study).facts, ENERGY, study.load)
    assert sorted(value for each in plan.knobs if each.knob == "layout.replicas" for value in each.values) == proposed


def test_a_study_that_began_with_one_replica_keeps_it_and_a_real_trial_gets_one_replicas_share(tmp_path):
    fleet = study_with(tmp_path, WORKLOAD, peak_rate=8)
    begun = replace(fleet, engine=replace(fleet.engine, replicas=None))
    assert with_replicas(begun, begun, print) == begun
    real = with_replicas(replace(fleet, engine=replace(fleet.engine, simulate=None)), None, print)
    assert (real.workload["main"].rate, real.peak_rate) == (0.5, 2)


def test_a_tune_frees_the_replicas_that_a_light_load_does_not_need(tmp_path):
    workload = {"main": {"rate": 2, "slo": {"ttft_p95": "1s", "tpot_p95": "20ms"}}}
    more = {"knobs": {"layout.replicas": [2]}, "workload": workload, "budget": "30m", "price_per_gpu_hour": 1}
    study = study_with(tmp_path, WORKLOAD + HPA, **more)
    result = api.tune(study, out=tmp_path / "out")
    assert (result.verdict, result.per_day.baseline_cost, result.per_day.best_cost) == ("improved", 8 * 24, 4 * 24)
    workload, scaler = yaml.safe_load_all((tmp_path / "out/recipe/file.yaml").read_text())
    assert workload["spec"]["replicas"] == scaler["spec"]["minReplicas"] == 2
