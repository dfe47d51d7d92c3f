"""A service of a Compose file."""

import os
import re
from pathlib import Path
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import gpu_ids, inner_port
from perwatt.deploy.read.command_scan import COMPOSE_REFERENCE
from perwatt.deploy.read.compose_options import docker_options
from perwatt.deploy.read.container import (
    BUILD_ROUTER,
    ROUTER_FILE,
    ROUTER_IMAGE,
    ContainerDefinition,
    router_arguments,
)
from perwatt.deploy.read.definition import CannotChange, Written, lasts_at_least, looks_like_engine
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.engines.pacing import CONTAINER_FOLDER
from perwatt.inputs.quoting import COMPOSE, split
from perwatt.inputs.variables import REFERENCE, Variables, read_text, read_variables
from perwatt.inputs.words import Text, Word, fixed_word, unplaced
from perwatt.inputs.yaml_nodes import MAX_DEPTH
from perwatt.pace.file import MOUNTED
from perwatt.records.errors import InputError

_DEVICES = ("deploy", "resources", "reservations", "devices")
_ROUTER_STOP = "5m"  # as long as the router drains


class ComposeService(ContainerDefinition):
    noun = "service"
    reference = COMPOSE_REFERENCE
    command_keys = (("entrypoint",), ("command",))

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        if not isinstance(services := yaml_file(text).get((0, "services")), dict):
            return None
        whole = {name: _extended(yaml_file(text), path, name) for name in services}
        return {
            name: looks_like_engine(
                f"{one.get('image') or one.get('build')}", f"{one.get('entrypoint')} {one.get('command')}"
            )
            for name, one in whole.items()
        }

    def escaped(self, text: str) -> str:
        return text.replace("$", "$$")

    def read(self) -> None:
        self.place, folder = (0, "services", self.name), self.path.absolute().parent
        self._service = service = _extended(self.file, self.path, self.name)
        known = (read_variables(folder / ".env", os.environ) if (folder / ".env").is_file() else {}) | os.environ
        project = known.get("COMPOSE_PROJECT_NAME") or Variables(known).expand(self.file.get((0, "name")) or "")
        project = project or re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")
        self._variables = variables = Variables(known | {"COMPOSE_PROJECT_NAME": project}, self.unset)
        options = docker_options(service, self.file.data[0], folder, variables)
        image = variables.expand(service.get("image") or f"{project}-{self.name}")
        self.start(image, options, self._environment(folder), self._words("entrypoint"), self._words("command"))
        count = variables.expand((service.get("deploy") or {}).get("replicas") or service.get("scale") or "1")
        self.replicas = int(count) if count.isdecimal() else 1
        if (override := self.path.with_suffix(f".override{self.path.suffix}")).is_file():
            self.notes.append(f"{override.name} is not read. `docker compose config` prints both files as one.")

    def _words(self, key: str) -> list[Word]:
        place, value = (*self.place, key), self._service.get(key) or []
        if isinstance(value, str):
            text, run = self.file.string(place) or (unplaced(value), None)
            return split(self._expanded(text), COMPOSE, run)
        words = self.file.words(place) if self.file.get(place) else [fixed_word(item) for item in value]
        return [word.decoded(self._expanded(word.text), self.escaped) for word in words]

    def _expanded(self, text: Text) -> Text:
        return text.decoded(rf"\$\$|{REFERENCE}", lambda match: self._variables.value_of(match[0]), self.escaped)

    def _environment(self, folder: Path) -> dict[str, str]:
        env, variables, files = dict[str, str](), self._variables, self._service.get("env_file") or []
        for entry in [files] if isinstance(files, str) else files:
            given = entry if isinstance(entry, dict) else {"path": entry}
            if (path := folder / variables.expand(given["path"])).is_file():
                env |= read_variables(path, variables.values)
            elif given.get("required") != "false":
                self.needs.append(f"its env_file: create {path}")
        self.private = dict(env)
        for name, value in _pairs(self._service.get("environment")).items():
            if value is not None:
                env[name] = variables.expand(value, optional=True)
            elif name in variables.values:
                env[name] = variables.values[name]
        return env

    def with_own_words(self) -> str:
        key = "command" if self._service.get("command") else "entrypoint"
        if not self._service.get(key) or self.file.owns((*self.place, key)):
            return self.text
        return self.file.set((*self.place, key), self._service[key]).text

    def with_variable(self, name: str, value: str | None) -> str:
        file, place = self.file, (*self.place, "environment")
        if not isinstance(listed := file.get(place), list):
            at = (*place, name)
            return (file.remove(at) if value is None else file.set(at, self.escaped(value))).text
        found = [i for i, item in enumerate(listed) if item.partition("=")[0] == name]
        if value is None:
            return file.remove((*place, found[-1])).text if found else self.text
        item = self.escaped(f"{name}={value}")
        return (file.set((*place, found[-1]), item) if found else file.append(place, item)).text

    def with_pace_files(self) -> Written:
        file = self.file
        for name in MOUNTED:
            if (mount := f"./{name}:{CONTAINER_FOLDER}/{name}:ro") not in (self._service.get("volumes") or []):
                file = file.append((*self.place, "volumes"), mount)
        return Written(file.as_before_outside(self.place, self.file).text)

    def with_grace_period(self, seconds: int) -> Written:
        if lasts_at_least(self._variables.expand(self._service.get("stop_grace_period") or ""), seconds):
            return Written(self.text)
        file = self.file.set((*self.place, "stop_grace_period"), f"{seconds}s")
        return Written(file.as_before_outside(self.place, self.file).text)

    def with_gpu_count(self, count: int) -> str:
        place = (*self.place, *_DEVICES, 0, "count")
        return self.file.set(place, count).text if str(self.file.get(place)).isdecimal() else self.text

    def with_layout(self, deployment: Deployment) -> Written:
        if self._service.get("network_mode") or self._service.get("extends"):
            raise CannotChange("a router can't be put before a service that has `network_mode` or `extends`")
        file = self.file.remove((*self.place, "ports"))
        places = gpu_ids(deployment)
        if len(places) * self.replicas > 1:
            file = file.remove((*self.place, "container_name"))
        file = file.as_before_outside(self.place, self.file)
        if len(set(places)) > 1:  # Compose gives every replica of one service the same GPUs.
            hosts = [self.name, *(f"{self.name}-{number}" for number in range(2, len(places) + 1))]
            file = self._one_service_each(file, dict(zip(hosts, places, strict=True)))
            services = hosts
        else:
            count, services = len(places) * self.replicas, [self.name]
            hosts = [f"${{COMPOSE_PROJECT_NAME}}-{self.name}-{n + 1}" for n in range(count)] if count > 1 else services
            if len(places) > 1:
                key = ("scale",) if "scale" in self._service else ("deploy", "replicas")
                file = file.set((*self.place, *key), count).as_before_outside(self.place, self.file)
        router: dict[str, Any] = {
            "image": ROUTER_IMAGE,
            "command": router_arguments(deployment, [f"http://{host}:{inner_port(deployment)}" for host in hosts]),
            "volumes": [f"./router.yaml:{ROUTER_FILE}:ro"],
            **{key: self._service[key] for key in ("ports", "restart", "profiles") if key in self._service},
            **({"networks": list(self._service["networks"])} if "networks" in self._service else {}),
            "depends_on": services,
            "stop_grace_period": _ROUTER_STOP,
        }
        clients = f"The router has the published ports. Point other services at {self.name}-router, not {self.name}."
        return Written(_added(file, f"{self.name}-router", router).text, steps=[BUILD_ROUTER, clients])

    def _one_service_each(self, file: YamlFile, gpus: dict[str, tuple[str, ...]]) -> YamlFile:
        if self.replicas > 1:
            raise CannotChange("it has replicas already, and Compose can't give each its own GPUs")
        bare = self.reread(file.remove((*self.place, "gpus")).text)
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            bare = bare.reread(bare.with_variable(name, None))
        file = bare.file
        for name, ids in gpus.items():
            place: Place = (0, "services", name)
            if name != self.name:
                file = _added(file, name, file.get(self.place))
            file = file.set((*place, *_DEVICES), [{"driver": "nvidia", "device_ids": [*ids], "capabilities": ["gpu"]}])
            file = file.as_before_outside(self.place, self.file) if name == self.name else file
        return file


def _added(file: YamlFile, name: str, service: dict[str, Any]) -> YamlFile:
    if file.get((0, "services", name)):
        raise CannotChange(f"it has a service {name} already")
    return file.set((0, "services", name), service)


def _pairs(environment: Any) -> dict[str, str | None]:
    if not isinstance(environment, list):
        return dict(environment or {})
    return {name: value if equals else None for name, equals, value in (item.partition("=") for item in environment)}


def _extended(file: YamlFile, path: Path, name: str, depth: int = 0) -> dict[str, Any]:
    """The service with what it takes from another through `extends`."""
    service: dict[str, Any] = file.get((0, "services", name)) or {}
    if not (source := service.get("extends")):
        return service
    source = source if isinstance(source, dict) else {"service": source}
    other = path.parent / source.get("file", path.name)
    if other.parent != path.parent or depth > MAX_DEPTH:
        raise InputError(
            f"{name} extends a file in another folder, or itself. Give what `docker compose config` prints"
        )
    base = _extended(file if other == path else yaml_file(read_text(other)), other, source["service"], depth + 1)
    joined = {key: [*base[key], *service[key]] for key in ("ports", "volumes") if key in base and key in service}
    return (
        base | service | joined | {"environment": _pairs(base.get("environment")) | _pairs(service.get("environment"))}
    )
