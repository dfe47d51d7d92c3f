"""A real Kubernetes API server must accept every manifest that perwatt writes. There is no node, so no pod runs."""

import subprocess

import pytest
import yaml

from perwatt.deploy.write.changed_file import new_file
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy import files
from tests.deploy.diffs import patch, recipe
from tests.real.installed import program

pytestmark = pytest.mark.containers
PACED = {"engine.chat-template": files.AWKWARD, "pace.tpot": "25ms"}
ROUTED = PACED | {"router.policy": "length"}
APPLY = "kubectl apply --validate=strict"


def test_the_api_server_accepts_each_recipe_over_the_file_that_it_changes(tmp_path):
    steps = ["kubectl create namespace models"]
    for name, text, settings in [
        ("deployment", files.DEPLOYMENT, ROUTED | {"layout.replicas": 2}),
        ("stateful", files.STATEFUL_SET, ROUTED | {"layout.replicas": 2}),
        ("pod", files.POD, ROUTED),
        ("helm", files.HELM, PACED),
    ]:
        (folder := tmp_path / name).mkdir()
        (folder / "before").write_text(text)
        path, changed = recipe(folder, text, settings)
        patch(path, changed.files["changes.diff"])
        steps += [f"{APPLY} -f {folder}/before"] if name in ("deployment", "stateful") else []  # A Pod is replaced.
        steps += [f"{APPLY} -f {folder / 'perwatt-pace.yaml' if name == 'helm' else path}"]

    study = Study(engine=Target(command=("vllm", "serve", "M")), workload={})
    (tmp_path / "new").write_text(new_file("kubernetes", study, RigFacts(engine="vllm", gpus=files.GPUS), ROUTED)[0])
    documents = yaml.safe_load_all((tmp_path / "new").read_text())
    router = next(each for each in documents if each["kind"] == "Deployment" and "router" in each["metadata"]["name"])
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": router["spec"]["template"]["spec"]}
    (tmp_path / "router-pod").write_text(yaml.safe_dump(pod))
    steps += [
        f"{APPLY} -f {tmp_path}/new",
        "kubectl create namespace strict",
        "kubectl label namespace strict pod-security.kubernetes.io/enforce=restricted",
        "until kubectl get -n strict serviceaccount default; do sleep 0.2; done",
        f"{APPLY} -n strict -f {tmp_path}/router-pod",
        "! kubectl run -n strict unrestricted --image busybox",
    ]
    done = subprocess.run(
        [program("with-cluster", "cluster"), "sh", "-exc", "\n".join(steps)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count(" configured") >= 2 and "pod/a created" in done.stdout
