"""A service of a Compose file."""

import functools
import os
import re
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import gpu_ids, inner_port
from perwatt.deploy.read.command_scan import COMPOSE_REFERENCE
from perwatt.deploy.read.compose_layers import layers_of, merged, pairs, services_of
from perwatt.deploy.read.compose_options import docker_options, inline_files
from perwatt.deploy.read.container import (
    BUILD_ROUTER,
    ROUTER_FILE,
    ROUTER_IMAGE,
    ContainerDefinition,
    router_arguments,
)
from perwatt.deploy.read.definition import CannotChange, Written, check_routable, lasts_at_least, looks_like_engine
from perwatt.deploy.read.yaml_scan import is_plain_file
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.engines.docker import CDI_GPU, DockerRun, Option
from perwatt.engines.pacing import CONTAINER_FOLDER, RECIPE_FOLDER
from perwatt.host.command_secrets import variable_for
from perwatt.inputs.quoting import COMPOSE, split
from perwatt.inputs.variables import REFERENCE, Variables, read_variables
from perwatt.inputs.words import Text, Word, fixed_word, unplaced
from perwatt.pace.file import MOUNTED

_DEVICES = ("deploy", "resources", "reservations", "devices")
_ROUTER_STOP = "5m"  # as long as the router drains


class ComposeService(ContainerDefinition):
    noun = "service"
    takes_files = True
    reference = COMPOSE_REFERENCE
    command_keys = (("entrypoint",), ("command",))

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        if not isinstance(yaml_file(text).get((0, "services")), dict):
            return None
        whole = services_of(layers_of(text, path))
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
        self._layers = layers_of(self.text, self.path)
        self._service = service = services_of(self._layers)[self.name]
        known = (read_variables(folder / ".env", os.environ) if (folder / ".env").is_file() else {}) | os.environ
        project = known.get("COMPOSE_PROJECT_NAME") or Variables(known).expand(self.file.get((0, "name")) or "")
        project = project or re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")
        self._variables = variables = Variables(known | {"COMPOSE_PROJECT_NAME": project}, self.unset)
        top = functools.reduce(merged, (file.get((0,)) or {} for file in self._layers.values()))
        options, env = docker_options(service, top, folder, variables), self._environment(folder)
        self._mounts = DockerRun((), tuple(Option("volume", b, ()) for a, b in pairwise(options) if a == "-v"), "")
        self._inline = inline_files(service, top, variables)
        for number, (target, text) in enumerate(self._inline.items(), 1):
            options += self._inline_mount(f"configs/{number}/{PurePath(target).name}", target, text)
        image = variables.expand(service.get("image") or f"{project}-{self.name}")
        is_cleared = service.get("entrypoint") in ([], "")  # as is the image's own entry point
        self.start(
            image, options + ["--entrypoint="] * is_cleared, env, self._words("entrypoint"), self._words("command")
        )
        self.spell_config_out()
        count = variables.expand((service.get("deploy") or {}).get("replicas") or service.get("scale") or "1")
        self.replicas = int(count) if count.isdecimal() else 1
        self.notes += [f"{other.name} is read too, as Compose does." for other in self._others()]

    def _others(self) -> list[Path]:
        """The other files that say something of this service."""
        return [path for path, file in self._layers.items() if path != self.path and file.get(self.place)]

    def _outranking(self, key: str) -> Path | None:
        """The override file, if it gives this key of the service."""
        path, file = [*self._layers.items()][-1]
        return path if path != self.path and key in (file.get(self.place) or {}) else None

    def _inline_mount(self, name: str, target: str, text: str | None) -> list[str]:
        if text is not None and re.fullmatch(r"configs/\d+/\w[\w.-]*", name) and is_plain_file(name, text):
            self.files[name] = text
            return ["-v", f"{RECIPE_FOLDER}/{name}:{target}:ro"]
        variable = f"PERWATT_FILE_{variable_for(PurePath(target).name).upper()}"
        if given := os.environ.get(variable):
            return ["-v", f"{Path(given).absolute()}:{target}:ro"]
        self.needs.append(f"the file {target}, which may hold a secret and is not copied: export {variable}=FILE")
        return []

    def file_at(self, path: str) -> Path | str | None:
        path = str(PurePath(self._service.get("working_dir") or "/", path))
        return self._inline.get(path) or self._mounts.host_path(path)

    def _words(self, key: str) -> list[Word]:
        place, value = (*self.place, key), self._service.get(key) or []
        is_own = self.file.get(place) and not self._outranking(key)
        if isinstance(value, str):
            text, run = (is_own and self.file.string(place)) or (unplaced(value), None)
            return split(self._expanded(text), COMPOSE, run)
        words = self.file.words(place) if is_own else [fixed_word(item) for item in value]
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
        for name, value in pairs(self._service.get("environment")).items():
            if value is not None:
                env[name] = variables.expand(value, optional=True)
            elif name in variables.values:
                env[name] = variables.values[name]
        return env

    def with_own_words(self) -> str:
        key = "command" if self._service.get("command") else "entrypoint"
        if override := self._outranking(key):
            raise CannotChange(f"{override.name} gives the {key}. With --from that file, the diff is written for it")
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

    def with_replica_count(self, count: int) -> str:
        key = ("scale",) if "scale" in self._service else ("deploy", "replicas")
        return self.file.set((*self.place, *key), count).as_before_outside(self.place, self.file).text

    def with_layout(self, deployment: Deployment) -> Written:
        if self._service.get("network_mode") or self._service.get("extends"):
            raise CannotChange("a router can't be put before a service that has `network_mode` or `extends`")
        if others := self._others():
            raise CannotChange(f"a router can't be put before a service that is partly in {others[0].name}")
        check_routable(deployment)
        file = self.file.remove((*self.place, "ports"))
        places = gpu_ids(deployment)
        if len(places) * self.replicas > 1:
            file = file.remove((*self.place, "container_name"))
        file = file.as_before_outside(self.place, self.file)
        # The replicas of one service all get the same GPUs, and Docker and Podman give them different names.
        if len(set(places)) > 1 or (len(places) > 1 and self.replicas == 1):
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
        if not any(gpus.values()):
            return functools.reduce(lambda one, name: _added(one, name, file.get(self.place)), [*gpus][1:], file)
        devices = [one for one in self._service.get("devices") or [] if not str(one).startswith(CDI_GPU)]
        if devices != (self._service.get("devices") or []):
            file = file.set((*self.place, "devices"), devices) if devices else file.remove((*self.place, "devices"))
        uses_cdi = (
            any(value.startswith(CDI_GPU) for value in self.command.docker.values("device"))
            if self.command.docker
            else False
        )
        bare = self.reread(file.remove((*self.place, "gpus")).text)
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            bare = bare.reread(bare.with_variable(name, None))
        file = bare.file
        for name, ids in gpus.items():
            place: Place = (0, "services", name)
            if name != self.name:
                file = _added(file, name, file.get(self.place))
            named = [CDI_GPU + one for one in ids] if uses_cdi else [*ids]
            request = {"driver": "cdi" if uses_cdi else "nvidia", "device_ids": named, "capabilities": ["gpu"]}
            file = file.set((*place, *_DEVICES), [request])
            if self._service.get("privileged") == "true":  # It sees every GPU, whichever it is given.
                service = type(self)(file.text, self.path, name, self.kind)
                file = yaml_file(service.with_variable("CUDA_VISIBLE_DEVICES", ",".join(ids)))
            file = file.as_before_outside(self.place, self.file) if name == self.name else file
        return file


def _added(file: YamlFile, name: str, service: dict[str, Any]) -> YamlFile:
    if file.get((0, "services", name)):
        raise CannotChange(f"it has a service {name} already")
    return file.set((0, "services", name), service)
