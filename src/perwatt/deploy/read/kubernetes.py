"""A container in any YAML: a manifest of any kind, a Kustomize patch, or a chart's values."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import inner_port, router_file, shares_gpus
from perwatt.deploy.read import pod
from perwatt.deploy.read.container import BUILD_ROUTER, ROUTER_FILE, ROUTER_IMAGE, image_of, router_arguments
from perwatt.deploy.read.definition import CannotChange, Written, check_routable, lasts_at_least, looks_like_engine
from perwatt.deploy.read.rollout import autoscaler_steps, probe_steps
from perwatt.deploy.text.script import is_worker
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.deploy.text.yaml_spelling import block
from perwatt.engines.known import DEFAULT_ENGINE, ENGINES
from perwatt.inputs.quoting import COMPOSE, split
from perwatt.inputs.words import Word, unplaced

_REPLICATED = ("Deployment", "StatefulSet", "ReplicaSet")
_TEMPLATES = ("Runtime", "Config")  # how their kinds end
_ROUTER_STOP_S = 300  # as long as the router drains
# These pass the `restricted` level of Pod Security, and a namespace's quota. The router is one process.
_ROUTER_SECURITY = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_ROUTER_RESOURCES = {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"cpu": "2", "memory": "2Gi"}}


class KubernetesContainer(pod.PodDefinition):
    noun = "container"
    command_keys = (("command",), ("args",))

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        file = yaml_file(text)
        found = {name: _is_engine(file.get(place)) for name, place in _containers(file, path).items()}
        serving = {name for name, place in _containers(file, path).items() if not is_worker([str(file.get(place))])}
        has_server = any(found[name] for name in serving)
        return {name: is_engine and (name in serving or not has_server) for name, is_engine in found.items()} or None

    @classmethod
    def documents(cls, text: str, path: Path) -> dict[str, object]:
        """A template, such as KServe's ServingRuntime, starts nothing of its own."""
        file = yaml_file(text)
        places = _containers(file, path).items()
        return {name: at[0] for name, at in places if not str(file.get((at[0], "kind"))).endswith(_TEMPLATES)}

    def read(self) -> None:
        file, containers = self.file, _containers(self.file, self.path)
        self.place = containers[self.name]
        self._workload, container = _object_around(file, self.place), file.get(self.place)
        self._kind, self._metadata = (file.get((*self._workload, key)) for key in ("kind", "metadata"))
        self._pod: Place = self.place[:-2] if "containers" in self.place[-2:-1] else self.place
        in_workload = (at for at in containers.values() if at[: len(self._workload)] == self._workload)
        self._engines = sum(_is_engine(file.get(at)) for at in in_workload if at[:-2] != self.place[:-2])
        self.obstacles += ["it runs in several pods"] if self._engines else []
        if not (image := image_of(container)) and (self.kind or _is_engine(container)):
            named = (spec for spec in ENGINES.values() if re.search(spec.image, str(container)))
            image = (ENGINES[self.kind] if self.kind else next(named, DEFAULT_ENGINE)).official_image.format(
                tag="latest"
            )
            self.obstacles.append("it names no image. Give what `kustomize build` or `helm template` prints")
            self.notes.append("The file names no image, so the engine is taken to be its latest release.")
        entry, args = (self._words(key) for key in ("command", "args"))
        self.start_pod(file.get(self._pod), container | {"image": image or container["image"]}, entry, args)
        self.replicas = max(pod.count_of(file.get(place)) for place in self._count_places())

    def _words(self, key: str) -> list[Word]:
        if isinstance(value := self.file.get((*self.place, key)), str):  # Only a chart's values may have it so.
            return split(unplaced(value), COMPOSE, None)
        return self.file.words((*self.place, key)) if value else []

    @property
    def _is_patch(self) -> bool:
        lacks_selector = self._kind in _REPLICATED and not self.file.get((*self._workload, "spec", "selector"))
        return lacks_selector or not self.file.get((*self.place, "image"))

    def check_changeable(self) -> None:
        if self._engines:
            raise CannotChange("the engine runs in several pods, which must all be changed alike")

    def _autoscalers(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        """The spec of each HorizontalPodAutoscaler or KEDA ScaledObject that scales this workload."""
        own = self._metadata or {}
        for place, spec in self.file.mappings():
            if isinstance(target := spec.get("scaleTargetRef"), dict) and target.get("name") == own.get("name"):
                namespace = self.file.get((*place[:-1], "metadata", "namespace"))
                if not namespace or own.get("namespace") in (None, namespace):
                    yield place, spec

    def _count_places(self) -> list[Place]:
        minimums = [(*place, key) for place, _ in self._autoscalers() for key in ("minReplicas", "minReplicaCount")]
        return [(*self._workload, "spec", "replicas"), *minimums]

    def with_replica_count(self, count: int) -> str:
        return pod.with_replica_counts(self.file, self._count_places(), self.replicas, count)

    def cautions(self, deployment: Deployment, start_s: float) -> list[str]:
        steps = []
        for place, spec in self._autoscalers():
            scaler = self.file.get(_object_around(self.file, place))
            steps += autoscaler_steps(f"The {scaler['kind']} {scaler['metadata']['name']}", spec, deployment)
        steps += probe_steps(self.file.get(self.place), start_s) if deployment.changes else []
        if self._kind in ("Pod", "Job") and (deployment.changes or deployment.pace_s is not None):
            steps.append(f"A {self._kind} can't be changed in place. Deploy it with `kubectl replace --force -f FILE`.")
        return steps

    def with_pace_files(self) -> Written:
        if not self._kind or not self._metadata or self._pod == self.place:
            raise CannotChange("perwatt does not know how this chart or operator mounts the pacing files")
        files = pod.pace_map(self._metadata["name"], self._metadata.get("namespace"))
        name = files["metadata"]["name"]
        file = pod.with_pace_mount(self.file, (*self.place, "volumeMounts")).as_before_outside(self.place, self.file)
        file, steps = pod.with_pace_volume(file, (*self._pod, "volumes"), name)
        if self._is_patch:  # A patch can't add an object.
            beside = f"{pod.PACE_VOLUME}.yaml"
            step = f"Add {beside} to the `resources` of your kustomization."
            return Written(file.text, {beside: block(files, "") + "\n"}, [step, *steps])
        return Written((file if self.config_map(name) else file.with_document(files)).text, steps=steps)

    def with_grace_period(self, seconds: int) -> Written:
        if lasts_at_least(self.file.get(place := (*self._pod, "terminationGracePeriodSeconds")), seconds):
            return Written(self.text)
        if self._kind != "Pod" and "template" not in str(self._pod[-2:-1]).lower():  # It may lack a pod's other keys.
            return Written(self.text, steps=[f"Give its pods a `terminationGracePeriodSeconds` of {seconds}."])
        return Written(self.file.set(place, seconds).text)

    def with_gpu_count(self, count: int) -> str:
        places = [(*self.place, "resources", key, pod.GPU) for key in ("requests", "limits")]
        return pod.with_gpu_counts(self.file, places, count)

    def with_layout(self, deployment: Deployment) -> Written:
        file, steps, count = self.file, [], self.replicas * len(deployment.replicas)
        kind = self._kind or "chart's container"
        if count > self.replicas:
            if kind not in _REPLICATED:
                raise CannotChange(f"a {kind} has no replicas that perwatt can set")
            if self._is_patch and not file.get((*self._workload, "spec", "replicas")):
                raise CannotChange("it is a patch that does not say how many replicas there are")
            file = file.set((*self._workload, "spec", "replicas"), count)
            steps += [pod.SHARED_GPUS] if shares_gpus(deployment) else []
        if not deployment.router:
            return Written(file.text, steps=[*steps, f"{pod.OWN_BALANCING} Your Service picks one at random."])
        check_routable(deployment)
        if self._is_patch or not self._metadata:
            raise CannotChange("a router can't be added in a patch or in a chart's values")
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
            "resources": _ROUTER_RESOURCES,
            "securityContext": _ROUTER_SECURITY,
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


def _is_engine(container: dict[str, Any]) -> bool:
    """A patch has no image, and its container's name may be all that tells."""
    image = image_of(container) or (str(container.get("name")) if container.get("args") else "")
    return looks_like_engine(image, f"{container.get('command')} {container.get('args')}")


def _object_around(file: YamlFile, place: Place) -> Place:
    """The nearest Kubernetes object that holds the place, or else its document."""
    above = (place[:end] for end in range(len(place) - 1, 1, -1))
    return next((at for at in above if file.get((*at, "kind")) and file.get((*at, "metadata"))), place[:1])


def _containers(file: YamlFile, path: Path) -> dict[str, Place]:
    """Every container at any depth, by its name: WORKLOAD/CONTAINER, with its pod's key between if that is needed."""
    names: dict[Place, tuple[str, str]] = {}
    for place, one in file.mappings():
        is_listed = "containers" in place[-2:-1] and isinstance(place[-1], int)
        if is_listed or (one.get("image") and one.keys() & {"command", "args"} and "initContainers" not in place):
            workload = file.get((*_object_around(file, place), "metadata", "name")) or path.stem
            names[place] = str(workload), str(one.get("name") or place[-1])
    counts, found = Counter(names.values()), dict[str, Place]()
    for place, (workload, own) in names.items():
        keys = [str(key) for key in place[1:-1] if key not in ("spec", "template", "containers")]
        name = (
            f"{workload}/{'.'.join(keys or [str(place[0] + 1)])}/{own}"
            if counts[workload, own] > 1
            else f"{workload}/{own}"
        )
        found[f"{name}.{len(found) + 1}" if name in found else name] = place
    return found
