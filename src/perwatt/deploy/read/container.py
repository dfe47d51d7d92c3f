"""What the YAML formats share: a container's parts as a `docker run` line, and edits at its place in the file."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import inner_port
from perwatt.deploy.read.command_scan import Scanner
from perwatt.deploy.read.definition import Definition
from perwatt.deploy.read.yaml_scan import YamlScan
from perwatt.deploy.text.script import launch_in, names_engine, unseen_flags
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.host.command_secrets import is_safe
from perwatt.host.secret_shapes import has_secret_shape
from perwatt.inputs.variables import Variables
from perwatt.inputs.words import Span, Word, values_of
from perwatt.records.errors import InputError

ROUTER_IMAGE = f"perwatt:{version('perwatt')}"
ROUTER_FILE = "/etc/perwatt/router.yaml"
BUILD_ROUTER = f"Build the router's image from perwatt's Dockerfile: `docker build -t {ROUTER_IMAGE} .`"
_OTHER_PROGRAM = re.compile(r".*\.(sh|py)|python[\d.]*|(ba)?sh|sleep|tail|ray|uvicorn")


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

    def start(
        self, image: str, options: list[str], env: Mapping[str, str], entry: list[Word], args: list[Word]
    ) -> None:
        """Set `words` and `line`. `entry` replaces the image's entry point."""
        launch = launch_in([*entry, *args], Variables({"HOME": "/root", **env}, self.unset))
        self.words, inner, env = launch.words, [*launch.wrapper, *values_of(launch.words)], {**env, **launch.env}
        by_name = names_engine(" ".join(inner))
        if inner and not by_name and not self.kind and _OTHER_PROGRAM.fullmatch(PurePath(inner[0]).name):
            raise unseen_flags(" ".join(inner[:2]))
        if entry and entry[0].value.startswith("-"):
            raise InputError(f"its entry point is the flag {entry[0].value}, not a program, so it would not start")
        if any(map(has_secret_shape, env)):  # A name is written out, even where its value is not.
            raise InputError("the name of one of its variables looks like a secret: check that it is not the value")
        if entry:
            options = [*options, f"--entrypoint={'' if by_name else inner.pop(0)}"]
        # A value in Docker's own arguments would show in `ps`.
        hidden = [f"{name}={value}" for name, value in env.items() if not is_safe(name, value)]
        passed = [f"{name}={value}" if is_safe(name, value) else name for name, value in env.items()]
        self.line = (*hidden, "docker", "run", *options, *repeated("-e", passed), image, *inner)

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


def repeated(option: str, values: Sequence[Any]) -> list[str]:
    return [word for value in values for word in (option, str(value))]


def router_arguments(deployment: Deployment, backends: Sequence[str]) -> list[str]:
    """The file holds the knobs. Its addresses are those of `serve.sh`, and flags outrank them."""
    port = str(inner_port(deployment))
    return ["route", ROUTER_FILE, "--host", "0.0.0.0", "--port", port, *repeated("--backend", backends)]
