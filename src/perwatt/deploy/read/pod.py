"""What a pod's container needs from its cluster, as far as a local trial can have it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from msgspec.structs import replace

from perwatt.deploy.read.command_scan import POD_REFERENCE
from perwatt.deploy.read.container import ContainerDefinition, repeated
from perwatt.deploy.read.definition import CannotChange
from perwatt.deploy.read.yaml_scan import is_plain_file
from perwatt.deploy.text.yaml_file import Place, YamlFile
from perwatt.engines.address import LOOPBACK, engine_port
from perwatt.engines.pacing import CONTAINER_FOLDER, RECIPE_FOLDER
from perwatt.host.command_secrets import variable_for
from perwatt.inputs.variables import Expansion, read_variables
from perwatt.inputs.words import Text, Word, unplaced
from perwatt.pace.file import digest, plugin_files

GPU = "nvidia.com/gpu"
_ACCELERATOR = re.compile(r"nvidia\.com/(?:gpu|mig)|[gtn]pu|gaudi|neuron|ascend", re.I)
_DEVICES_VARIABLE = "PERWATT_DEVICES"
_SCALES = {"": 1, "m": 1e-3} | {u + i: (1024 if i else 1000) ** n for n, u in enumerate("KMGT", 1) for i in ("", "i")}
PACE_VOLUME = "perwatt-pace"
SHARED_GPUS = "The replicas were measured sharing GPUs. A cluster allows that only with time-slicing or MPS."
OWN_BALANCING = "The replicas were measured behind `perwatt route`, which sends each request to the least loaded."


class PodDefinition(ContainerDefinition):
    reference = POD_REFERENCE

    def escaped(self, text: str) -> str:
        return text.replace("$", "$$")

    def start_pod(self, pod: dict[str, Any], container: dict[str, Any], entry: list[Word], args: list[Word]) -> None:
        self._mounted: dict[str, str] = {}  # the text of each ConfigMap's file, by its path in the container
        self._expansion = Expansion()
        self._env = self._environment(container)
        options = ["--ipc", "host"] if pod.get("hostIPC") == "true" else []
        options += self._resources(container.get("resources") or {})
        options += ["--workdir", container["workingDir"]] if container.get("workingDir") else []
        volumes = {volume["name"]: volume for volume in pod.get("volumes") or []}
        filled = {mount["name"] for one in pod.get("initContainers") or [] for mount in one.get("volumeMounts") or []}
        for mount in container.get("volumeMounts") or []:
            options += self._mount(mount, volumes.get(mount["name"], {}), filled=mount["name"] in filled)
        entry, args = ([w.decoded(self._expanded(w.text), self.escaped) for w in words] for words in (entry, args))
        self.start(container["image"], options, self._env, entry, args)
        self.spell_config_out()
        command = self.command
        assert command.docker
        port = engine_port(command) or command.spec.port
        self.line = replace(command, docker=command.docker.with_option("publish", f"{port}:{port}")).line

    def file_at(self, path: str) -> Path | str | None:
        return self._mounted.get(path)

    def _resources(self, resources: dict[str, Any]) -> list[str]:
        limits = resources.get("limits") or {}
        asked, options = {**(resources.get("requests") or {}), **limits}, []
        options += ["--cpus", f"{cpus:g}"] if (cpus := _quantity(limits.get("cpu"))) else []
        options += ["--memory", f"{size / 2**20:.0f}m"] if (size := _quantity(limits.get("memory"))) else []
        options += ["--gpus", asked[GPU]] if asked.get(GPU, "0") != "0" else []
        others = [name for name, count in asked.items() if _ACCELERATOR.search(name) and name != GPU and count != "0"]
        if others := others + [f"the claim {claim['name']}" for claim in resources.get("claims") or []]:
            if given := os.environ.get(_DEVICES_VARIABLE):
                return [*options, *repeated("--device", given.split(","))]
            example = "as `docker run --device` takes them, such as nvidia.com/gpu=0"
            self.needs.append(f"devices for {', '.join(others)}: export {_DEVICES_VARIABLE}=A,B, {example}")
        return options

    def _expanded(self, text: Text) -> Text:
        def meaning(match: re.Match[str]) -> str:
            return self._expansion.counted(self._env.get(match[1], match[0])) if match[1] else "$"

        return text.decoded(r"\$\$|\$\(([\w.-]+)\)", meaning, self.escaped)

    def config_map(self, name: str) -> dict[str, str] | None:
        """Its data, where the same file has it."""
        maps = (one for one in self.file.data if isinstance(one, dict) and one.get("kind") == "ConfigMap")
        found = next((one.get("data") or {} for one in maps if one["metadata"]["name"] == name), None)
        return found and {key: str(value or "") for key, value in found.items()}

    def _environment(self, container: dict[str, Any]) -> dict[str, str]:
        env: dict[str, str] = {}
        self._env = env  # A value can refer to those before it.
        for origin in container.get("envFrom") or []:
            named = origin.get("configMapRef") or origin["secretRef"]
            name = named["name"]
            if "configMapRef" in origin and (data := self.config_map(name)) is not None:
                env |= {origin.get("prefix", "") + key: value for key, value in data.items()}
            else:
                supplied = self._supplied_variables(name, optional=named.get("optional") == "true")
                env |= supplied
                self.private |= supplied
        for one in container.get("env") or []:
            name, origin = one["name"], one.get("valueFrom") or {}
            reference = origin.get("secretKeyRef") or origin.get("configMapKeyRef")
            if not origin:
                env[name] = self._expanded(unplaced(one.get("value") or "")).value
            elif not reference:  # The pod's own address, name or limits.
                env[name] = LOOPBACK if "IP" in str(origin) else "1" if "resourceFieldRef" in origin else "perwatt"
            elif "configMapKeyRef" in origin and reference["key"] in (data := self.config_map(reference["name"]) or {}):
                env[name] = data[reference["key"]]
            else:
                what = f"the {'Secret' if 'secretKeyRef' in origin else 'ConfigMap'} {reference['name']}"
                supplied = self._supplied_variable(name, what, optional=reference.get("optional") == "true")
                env |= supplied
                self.private |= supplied
        return env

    def _mount(self, mount: dict[str, Any], volume: dict[str, Any], *, filled: bool) -> list[str]:
        name, target, below = mount["name"], mount["mountPath"].rstrip("/"), mount.get("subPath") or ""
        end = f"/{below}".rstrip("/") + f":{target}" + (":ro" if mount.get("readOnly") == "true" else "")
        if target == "/dev/shm" and "hostPath" not in volume:
            size = re.fullmatch(r"(\d+)([KMG])i?", (volume.get("emptyDir") or {}).get("sizeLimit") or "")
            return ["--shm-size", size[1] + size[2].lower()] if size else ["--ipc", "host"]
        if "hostPath" in volume:
            return ["-v", volume["hostPath"]["path"] + end]
        if volume.keys() & {"emptyDir", "ephemeral"} and not filled:
            return []
        data = self.config_map(volume["configMap"]["name"]) if "configMap" in volume else None
        if data is not None:
            paths = {item["path"]: item["key"] for item in volume["configMap"].get("items") or []} or {
                k: k for k in data
            }
            self._mounted |= {target if below == path else f"{target}/{path}": data[key] for path, key in paths.items()}
            plain = all(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", f"{name}/{path}") for path in paths)
            if plain and all(is_plain_file(key, data[key]) for key in paths.values()):
                self.files |= {f"volumes/{name}/{path}": data[key] for path, key in paths.items()}
                return ["-v", f"{RECIPE_FOLDER}/volumes/{name}{end}"]
        claim = (volume.get("persistentVolumeClaim") or {}).get("claimName")
        what = f"the volume claim {claim}" if claim else f"the volume {name}"
        return [word for folder in self._supplied_folder(name, f"{what} at {target}") for word in ("-v", folder + end)]

    def _supplied_folder(self, name: str, what: str) -> list[str]:
        variable = f"PERWATT_VOLUME_{variable_for(name).upper()}"
        if folder := os.environ.get(variable):
            return [str(Path(folder).absolute())]
        self.needs.append(f"{what}: export {variable}=FOLDER")
        return []

    def _supplied_variable(self, name: str, what: str, *, optional: bool) -> dict[str, str]:
        if name not in os.environ and not optional:
            self.needs.append(f"{what}: export {name}=VALUE")
        return {name: os.environ[name]} if name in os.environ else {}

    def _supplied_variables(self, name: str, *, optional: bool) -> dict[str, str]:
        variable = f"PERWATT_ENV_{variable_for(name).upper()}"
        if file := os.environ.get(variable):
            return read_variables(Path(file), None)
        if not optional:
            self.needs.append(f"the variables of {name}: export {variable}=FILE, of NAME=value lines")
        return {}

    def with_variable(self, name: str, value: str | None) -> str:
        file, place = self.file, (*self.place, "env")
        found = [i for i, one in enumerate(file.get(place) or []) if one["name"] == name]
        if value is None:
            return file.remove((*place, found[-1])).text if found else self.text
        if found:
            at = (*place, found[-1])
            return file.set((*at, "value"), self.escaped(value)).remove((*at, "valueFrom")).text
        return file.append(place, {"name": name, "value": self.escaped(value)}).text


def _quantity(written: object) -> float | None:
    """As Kubernetes writes cores and bytes: `500m`, `2`, `16Gi`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([a-zA-Z]*)", str(written))
    scale = match and _SCALES.get(match[2].replace("k", "K"))
    return float(match[1]) * scale if match and scale else None


def config_map(name: str, namespace: str | None, data: dict[str, str]) -> dict[str, Any]:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(name, namespace), "data": data}


def pace_map(workload: str, namespace: str | None) -> dict[str, Any]:
    """Each workload has its own for each release, so neither a rollback nor deleting another workload breaks it."""
    data = {PurePath(path).name: text for path, text in plugin_files().items()}
    return config_map(f"{workload}-pace-{digest()}", namespace, data)


def with_pace_volume(file: YamlFile, volumes: Place, map_name: str) -> tuple[YamlFile, list[str]]:
    """Also returns a step for the ConfigMap that the volume had before."""
    source = {"name": map_name, "items": [{"key": PurePath(path).name, "path": path} for path in plugin_files()]}
    names = [volume["name"] for volume in file.get(volumes) or []]
    if PACE_VOLUME not in names:
        return file.append(volumes, {"name": PACE_VOLUME, "configMap": source}), []
    place = (*volumes, names.index(PACE_VOLUME), "configMap")
    if (old := file.get((*place, "name"))) == map_name:
        return file, []
    step = f"After the rollout, delete the ConfigMap {old} with the older pacing file, unless another pod mounts it."
    return file.set(place, source), [step]


def with_pace_mount(file: YamlFile, mounts: Place) -> YamlFile:
    if any(mount["name"] == PACE_VOLUME for mount in file.get(mounts) or []):
        return file
    return file.append(mounts, {"name": PACE_VOLUME, "mountPath": CONTAINER_FOLDER, "readOnly": True})


def count_of(written: object) -> int:
    """Of replicas. A template may hold a variable in its place."""
    return int(text) or 1 if (text := str(written)).isdecimal() else 1


def with_replica_counts(file: YamlFile, places: list[Place], now: int, count: int) -> str:
    """`places` hold a workload's replicas and its autoscalers' minimums. A minimum that allows fewer already stays."""
    written = {place: int(text) for place in places if (text := str(file.get(place))).isdecimal()}
    if now not in written.values():
        raise CannotChange("its number of replicas is set elsewhere")
    for place, before in written.items():
        if before > count or before == now:
            file = file.set(place, count)
    return file.text


def metadata(name: str, namespace: str | None) -> dict[str, str]:
    return {"name": name, "namespace": namespace} if namespace else {"name": name}


def with_gpu_counts(file: YamlFile, places: Sequence[tuple[Any, ...]], count: int) -> str:
    for place in places:
        file = file.set(place, count) if file.get(place) else file
    return file.text
