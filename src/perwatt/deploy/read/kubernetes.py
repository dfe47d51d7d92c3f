"""A container of a Kubernetes manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import inner_port, router_file, shares_gpus
from perwatt.deploy.read import pod
from perwatt.deploy.read.container import BUILD_ROUTER, ROUTER_FILE, ROUTER_IMAGE, router_arguments
from perwatt.deploy.read.definition import CannotChange, Written, lasts_at_least, looks_like_engine
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.records.errors import InputError

_WORKLOADS = ("Deployment", "StatefulSet", "ReplicaSet", "DaemonSet", "Job", "Pod")
_ROUTER_STOP_S = 300  # as long as the router drains


class KubernetesContainer(pod.PodDefinition):
    noun = "container"
    command_keys = (("command",), ("args",))

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        file = yaml_file(text)
        kinds = [one["kind"] for one in file.data if isinstance(one, dict) and {"apiVersion", "kind"} <= one.keys()]
        if not kinds:
            return None
        found = {name: file.get(place) for name, _, place in _containers(file)}
        if not found:
            raise InputError(f"it has no Deployment, StatefulSet or Pod, only {', '.join(dict.fromkeys(kinds))}")
        return {
            name: looks_like_engine(str(one.get("image")), f"{one.get('command')} {one.get('args')}")
            for name, one in found.items()
        }

    def read(self) -> None:
        file = self.file
        self._workload, self.place = next((top, at) for name, top, at in _containers(file) if name == self.name)
        self._metadata = file.get((*self._workload, "metadata"))
        entry, args = (file.words(at) if file.get(at) else [] for at in ((*self.place, k) for k in ("command", "args")))
        self.start_pod(file.get(self.place[:-2]), file.get(self.place), entry, args)
        self.replicas = int(file.get((*self._workload, "spec", "replicas")) or 1) or 1

    def with_pace_files(self) -> Written:
        files = pod.pace_map(self._metadata["name"], self._metadata.get("namespace"))
        name = files["metadata"]["name"]
        file = pod.with_pace_mount(self.file, (*self.place, "volumeMounts")).as_before_outside(self.place, self.file)
        file, steps = pod.with_pace_volume(file, (*self.place[:-2], "volumes"), name)
        return Written((file if self.config_map(name) else file.with_document(files)).text, steps=steps)

    def with_grace_period(self, seconds: int) -> Written:
        place = (*self.place[:-2], "terminationGracePeriodSeconds")
        return Written(
            self.text if lasts_at_least(self.file.get(place), seconds) else self.file.set(place, seconds).text
        )

    def with_gpu_count(self, count: int) -> str:
        places = [(*self.place, "resources", key, pod.GPU) for key in ("requests", "limits")]
        return pod.with_gpu_counts(self.file, places, count)

    def with_layout(self, deployment: Deployment) -> Written:
        file, steps, count = self.file, [], self.replicas * len(deployment.replicas)
        kind = file.get((*self._workload, "kind"))
        if count > self.replicas:
            if kind not in ("Deployment", "StatefulSet", "ReplicaSet"):
                raise CannotChange(f"a {kind} has no replicas")
            file = file.set((*self._workload, "spec", "replicas"), count)
            steps += [pod.SHARED_GPUS] if shares_gpus(deployment) else []
        if not deployment.router:
            return Written(file.text, steps=[*steps, f"{pod.OWN_BALANCING} Your Service picks one at random."])
        name, port = self._metadata["name"], inner_port(deployment)
        if kind == "StatefulSet" and (service := file.get((*self._workload, "spec", "serviceName"))):
            hosts = [f"{name}-{number}.{service}" for number in range(count)]
        elif labels := file.get((*self.place[:-3], "metadata", "labels")):
            hosts, file = [f"{name}-engine"], file.with_document(self._service(f"{name}-engine", labels, port))
            if count > 1:
                steps.append("The router sees the replicas as one. To choose among them, it needs a StatefulSet.")
        else:
            raise CannotChange("its pod has no labels by which a router could find it")
        for document in self._router(deployment, f"{name}-router", [f"http://{host}:{port}" for host in hosts]):
            file = file.with_document(document)
        steps += [f"{BUILD_ROUTER}, and push it where the cluster can pull it.", f"Point clients at {name}-router."]
        return Written(file.text, steps=steps)

    def _service(self, name: str, labels: dict[str, str], port: int) -> dict[str, Any]:
        spec = {"selector": labels, "ports": [{"port": port}]}
        metadata = pod.metadata(name, self._metadata.get("namespace"))
        return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}

    def _router(self, deployment: Deployment, name: str, backends: list[str]) -> list[dict[str, Any]]:
        namespace, labels, port = self._metadata.get("namespace"), {"perwatt/router": name}, inner_port(deployment)
        container = {
            "name": "router",
            "image": ROUTER_IMAGE,
            "args": router_arguments(deployment, backends),
            "ports": [{"containerPort": port}],
            "readinessProbe": {"httpGet": {"path": "/health", "port": port}},
            "volumeMounts": [{"name": "config", "mountPath": str(Path(ROUTER_FILE).parent)}],
        }
        spec = {
            "terminationGracePeriodSeconds": _ROUTER_STOP_S,
            "containers": [container],
            "volumes": [{"name": "config", "configMap": {"name": name}}],
        }
        return [
            pod.config_map(name, namespace, {"router.yaml": router_file(deployment)}),
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": pod.metadata(name, namespace),
                "spec": {
                    "selector": {"matchLabels": labels},
                    "template": {"metadata": {"labels": labels}, "spec": spec},
                },
            },
            self._service(name, labels, port),
        ]


def _containers(file: YamlFile) -> Iterator[tuple[str, Place, Place]]:
    """Each one's name as WORKLOAD/CONTAINER, its workload's place and its own."""
    for number in range(len(file.data)):
        items: list[Place] = [(number, "items", i) for i in range(len(file.get((number, "items")) or []))]
        for top in items or [(number,)]:
            if (kind := file.get((*top, "kind"))) in _WORKLOADS:
                place = (*top, *(() if kind == "Pod" else ("spec", "template")), "spec", "containers")
                for i, container in enumerate(file.get(place) or []):
                    yield f"{file.get((*top, 'metadata', 'name'))}/{container.get('name')}", top, (*place, i)
