"""What the YAML formats share: a container's parts as a `docker run` line, and edits at its place in the file."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import version
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import inner_port
from perwatt.deploy.read.command_scan import Scanner
from perwatt.deploy.read.definition import Definition
from perwatt.deploy.read.yaml_scan import YamlScan
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.engines.flags import config_flags
from perwatt.inputs.words import Span
from perwatt.inputs.yaml_values import parse_yaml

ROUTER_IMAGE = f"perwatt:{version('perwatt')}"
ROUTER_FILE = "/etc/perwatt/router.yaml"
BUILD_ROUTER = f"Build the router's image from perwatt's Dockerfile: `docker build -t {ROUTER_IMAGE} .`"


class ContainerDefinition(Definition):
    place: Place  # of the service, the container or the model
    reference: re.Pattern[str]  # how a value refers to a variable
    command_keys: tuple[Place, ...]  # below it, in the order in which their words are joined

    @property
    def file(self) -> YamlFile:
        return yaml_file(self.text)

    @abstractmethod
    def escaped(self, text: str) -> str:
        """So that the format expands nothing in it."""

    def spell_config_out(self) -> None:
        """Where the `--config` file is written in the deployment file, the line gets its flags."""
        command = self.command
        if isinstance(text := self.file_at(str(command.flags.get("config"))), str):
            self.line = command.with_config_spelt_out(config_flags(command.spec, parse_yaml(text, "its --config"))).line

    def _command_places(self) -> Iterator[Place]:
        return (place for key in self.command_keys if self.file.get(place := (*self.place, *key)))

    def with_own_words(self) -> str:
        last = [*self._command_places()][-1:]
        return next((self.file.set(at, self.file.get(at)).text for at in last if not self.file.owns(at)), self.text)

    def with_any_text(self) -> str:
        file = self.file
        for place in self._command_places():
            value = file.get(place)
            for at in [place] if isinstance(value, str) else [(*place, i) for i, v in enumerate(value) if " " in v]:
                file = file.with_double_quotes(at) if file.owns(at) else file
        return file.text

    def with_arguments(self, words: Sequence[str]) -> str:
        file = self.file
        for word in words:
            file = file.append((*self.place, *self.command_keys[-1]), self.escaped(word))
        return file.text

    def as_before_elsewhere(self, before: Definition) -> str:
        return self.file.as_before_outside(self.place, yaml_file(before.text)).text

    def secret_spans(self, text: str, public: Collection[str]) -> list[Span]:
        return YamlScan(text, Scanner(self.reference, public)).spans


def image_of(container: dict[str, Any]) -> str:
    """Helm values often give it in parts."""
    if not isinstance(image := container.get("image"), dict):
        return str(image or "")
    name = "/".join(filter(None, (image.get("registry"), image.get("repository") or image.get("name"))))
    return f"{name}:{image['tag']}" if name and image.get("tag") else name


def repeated(option: str, values: Sequence[Any]) -> list[str]:
    return [word for value in values for word in (option, str(value))]


def router_arguments(deployment: Deployment, backends: Sequence[str]) -> list[str]:
    """The file holds the knobs. Its addresses are those of `serve.sh`, and flags outrank them."""
    port = str(inner_port(deployment))
    return ["route", ROUTER_FILE, "--host", "0.0.0.0", "--port", port, *repeated("--backend", backends)]
