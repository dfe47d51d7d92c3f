"""One engine as a deployment file defines it: what a trial runs, and the edits that each format must offer."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import ClassVar, Self

from msgspec import Struct
from msgspec.structs import replace

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.read.engine_secrets import secrets_of_engine
from perwatt.deploy.text.script import Launch, is_engine_image, launch_in, names_engine, script_position, unseen_flags
from perwatt.engines.address import why_not_routable
from perwatt.engines.command import Command, parsed_once
from perwatt.host.command_secrets import is_safe
from perwatt.host.secret_shapes import has_secret_shape
from perwatt.inputs.variables import plain_text, read_text
from perwatt.inputs.words import Span, Word, fixed_word, values_of
from perwatt.records.errors import InputError
from perwatt.records.secret import Secret
from perwatt.records.study import EngineKind
from perwatt.records.units import parse_seconds

_OTHER_PROGRAM = re.compile(r".*\.(sh|py)|python[\d.]*|(ba)?sh|sleep|tail|ray|uvicorn")
_UNKNOWN_FORMAT = "perwatt does not know how this format holds that change"


class CannotChange(Exception):
    """The file can't hold a change. Its text says why, and the recipe then lists the changes to make by hand."""


class Written(Struct, frozen=True):
    text: str  # of the user's file
    files: dict[str, str] = {}  # new ones that go beside it
    steps: list[str] = []  # what the user must do or know to deploy it


class Definition(ABC):
    noun: ClassVar[str]  # what NAME picks
    takes_files: ClassVar[bool] = False  # The pacing files and the router's go beside it.
    on_host: ClassVar[bool] = False  # It is deployed on the GPUs' host, and not by a container's manager.

    def __init__(self, text: str, path: Path, name: str, kind: EngineKind | None = None) -> None:
        self.text, self.path, self.name, self.kind = text, path, name, kind
        self.line: tuple[str, ...] = ()  # what a trial runs
        self.words: list[Word] = []  # the engine's command as the file has it
        self.files: dict[str, str] = {}  # that the line mounts from the recipe's folder
        self.replicas = 1
        self.needs: list[str] = []  # what a real trial lacks on this machine, and how to supply it
        self.obstacles: list[str] = []  # why there can be no real trial at all
        self.notes: list[str] = []
        self.guesses: set[str] = set()  # variables of a script, whose values in the line are only likely
        self.unset: set[str] = set()  # variables that the line uses
        self.private: dict[str, str] = {}  # variables from env files and Secrets
        self.read()

    @property
    def command(self) -> Command:
        return parsed_once(self.line, self.kind)

    def reread(self, text: str) -> Self:
        return type(self)(text, self.path, self.name, self.kind)

    @classmethod
    @abstractmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        """What NAME may pick, and whether each looks like an engine. None for a file of another format."""

    @classmethod
    def documents(cls, text: str, path: Path) -> dict[str, object]:
        """The YAML document that each name is in. Empty for a format that can't share a file with others."""
        return {}

    @abstractmethod
    def read(self) -> None:
        """Fill in the attributes, or raise InputError with the cause."""

    def file_at(self, path: str) -> Path | str | None:
        """What the engine finds at this path: a file of this host, or text from the deployment file."""
        return None

    def launch_of(self, words: Sequence[Word], env: Mapping[str, str]) -> Launch:
        """The engine's command in these words, or in the script that they start."""
        values = values_of(words)
        if not self.kind and (at := script_position(values)) is not None and (text := self._script(values[at])):
            self.obstacles.append(f"it starts the engine through {PurePath(values[at]).name}")
            shell = map(fixed_word, ("sh", "-c", text, "sh"))
            return self.take(replace(launch_in([*shell, *words[at + 1 :]], env), wrapper=()))
        launch = launch_in(words, env)
        if launch.nested:
            self.obstacles.append("its shell block starts the engine inside a condition, a loop or a function")
        return self.take(launch)

    def _script(self, path: str) -> str | None:
        """The text of a shell script that starts an engine. A repository keeps it beside the file that runs it."""
        found, beside = self.file_at(path), self.path.with_name(PurePath(path).name or ".sh")
        is_there = isinstance(found, str) or (found and os.access(found, os.R_OK))
        with suppress(InputError):
            source = found if found and is_there else beside
            text = source if isinstance(source, str) else plain_text(read_text(source)) if source.is_file() else ""
            if names_engine(text) and not re.match(r"#!.*python", text):
                self.notes += [] if is_there else [f"{path} is taken to be the {beside.name} beside {self.path.name}."]
                return text
        return None

    def take(self, launch: Launch) -> Launch:
        self.words = launch.words
        self.unset |= launch.unset
        self.guesses |= launch.guesses
        if not launch.certain:
            self.notes.append("Only running its script would show which branch starts the engine. The first is taken.")
        return launch

    def start(
        self,
        image: str,
        options: list[str],
        env: Mapping[str, str],
        entry: list[Word],
        args: list[Word],
        client: str = "docker",
    ) -> None:
        """Set `words` and `line` for a container. `entry` replaces the image's entry point."""
        launch = self.launch_of([*entry, *args], {"HOME": "/root", **env})
        inner, env = [*launch.wrapper, *values_of(launch.words)], {**env, **launch.env}
        by_name = names_engine(" ".join(inner))
        if inner and not by_name and not self.kind and _OTHER_PROGRAM.fullmatch(PurePath(inner[0]).name):
            raise unseen_flags(" ".join(inner[:2]))
        if entry and entry[0].value.startswith("-"):
            raise InputError(f"its entry point is the flag {entry[0].value}, not a program, so it would not start")
        if entry:
            options = [*options, f"--entrypoint={'' if by_name else inner.pop(0)}"]
        if any(map(has_secret_shape, env)):  # A name is written out, even where its value is not.
            raise InputError("the name of one of its variables looks like a secret: check that it is not the value")
        # A value in Docker's own arguments would show in `ps`.
        hidden = [f"{name}={value}" for name, value in env.items() if not is_safe(name, value)]
        passed = [f"{name}={value}" if is_safe(name, value) else name for name, value in env.items()]
        self.line = (*hidden, client, "run", *options, *(word for one in passed for word in ("-e", one)), image, *inner)

    def cautions(self, deployment: Deployment, start_s: float) -> list[str]:
        """What else in the file must be seen to before the rollout. `start_s` is how long the engine took to start."""
        return []

    def check_changeable(self) -> None:
        """Raises CannotChange where an edit that reads back well would still not deploy the change."""
        return

    def with_replica_count(self, count: int) -> str:
        raise CannotChange("it has no number of replicas that perwatt can set")

    def with_own_words(self) -> str:
        """The text in which the command's words can be changed, if they came from elsewhere."""
        return self.text

    def with_any_text(self) -> str:
        """The text with the command quoted in a way that can hold any word."""
        return self.text

    def with_flag_key(self, name: str, value: str | bool | None) -> str | None:
        """Where the format has a key of its own for the flag."""
        return None

    def with_arguments(self, words: Sequence[str]) -> str:
        """Where the file has no word that others could follow."""
        raise CannotChange("its command has no place at which more flags would surely count")

    def with_variable(self, name: str, value: str | None) -> str:
        raise CannotChange(_UNKNOWN_FORMAT)

    def with_pace_files(self) -> Written:
        """With today's pacing files where the engine looks for them, in place of any older ones."""
        raise CannotChange(_UNKNOWN_FORMAT)

    def with_grace_period(self, seconds: int) -> Written:
        """With at least so long between SIGTERM and SIGKILL."""
        raise CannotChange(_UNKNOWN_FORMAT)

    def with_gpu_count(self, count: int) -> str:
        return self.text

    def with_layout(self, deployment: Deployment) -> Written:
        """With its replicas and its router."""
        raise CannotChange("perwatt can't write replicas or a router into this format")

    def as_before_elsewhere(self, before: "Definition") -> str:
        """The text in which nothing but this engine differs from `before`."""
        return self.text

    @cached_property
    def secrets(self) -> tuple[Secret, ...]:
        """Those in `line`."""
        return secrets_of_engine(self.command, self.private, self.unset)

    @abstractmethod
    def secret_spans(self, text: str, public: Collection[str]) -> list[Span]:
        """The parts of a text in this format that must not be shown, whichever service they belong to."""


def check_routable(deployment: Deployment) -> None:
    if why := why_not_routable(deployment.replicas[0]):
        raise CannotChange(why)


def lasts_at_least(written: object, seconds: int) -> bool:
    """Whether a time in a file is known to be that long. A bare number counts seconds."""
    text = str(written).strip()
    try:
        return text == "infinity" or parse_seconds(f"{text}s" if text.isdecimal() else text, "") >= seconds
    except InputError:
        return False


def looks_like_engine(image: str, command: str) -> bool:
    return names_engine(re.sub(r"[^\w./-]+", " ", command)) or is_engine_image(image)
