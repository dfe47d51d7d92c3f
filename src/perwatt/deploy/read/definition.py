"""One engine as a deployment file defines it: what a trial runs, and the edits that each format must offer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from msgspec import Struct

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.read.engine_secrets import secrets_of_engine
from perwatt.engines.command import Command, parsed_once
from perwatt.engines.known import ENGINES
from perwatt.inputs.words import Span, Word
from perwatt.records.errors import InputError
from perwatt.records.secret import Secret
from perwatt.records.study import EngineKind
from perwatt.records.units import parse_seconds

# Programs that stand beside an engine, and often carry its name.
_BESIDE = re.compile(r"router|proxy|gateway|exporter|bench|operator|controller|webui")


class CannotChange(Exception):
    """The file can't hold a change. Its text says why, and the recipe then offers `serve.sh` alone."""


class Written(Struct, frozen=True):
    text: str  # of the user's file
    files: dict[str, str] = {}  # new ones that go beside it
    steps: list[str] = []  # what the user must do or know to deploy it


class Definition(ABC):
    noun: ClassVar[str]  # what NAME picks

    def __init__(self, text: str, path: Path, name: str, kind: EngineKind | None = None) -> None:
        self.text, self.path, self.name, self.kind = text, path, name, kind
        self.line: tuple[str, ...] = ()  # what a trial runs
        self.words: list[Word] = []  # the engine's command as the file has it
        self.files: dict[str, str] = {}  # that the line mounts from the recipe's folder
        self.replicas = 1
        self.needs: list[str] = []  # what a real trial lacks on this machine, and how to supply it
        self.notes: list[str] = []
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

    @abstractmethod
    def read(self) -> None:
        """Fill in the attributes, or raise InputError with the cause."""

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
        raise CannotChange("its command is written in another file")

    @abstractmethod
    def with_variable(self, name: str, value: str | None) -> str: ...

    @abstractmethod
    def with_pace_files(self) -> Written:
        """With today's pacing files where the engine looks for them, in place of any older ones."""

    @abstractmethod
    def with_grace_period(self, seconds: int) -> Written:
        """With at least so long between SIGTERM and SIGKILL."""

    def with_gpu_count(self, count: int) -> str:
        return self.text

    @abstractmethod
    def with_layout(self, deployment: Deployment) -> Written:
        """With its replicas and its router."""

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


def lasts_at_least(written: object, seconds: int) -> bool:
    """Whether a time in a file is known to be that long. A bare number counts seconds."""
    text = str(written).strip()
    try:
        return text == "infinity" or parse_seconds(f"{text}s" if text.isdecimal() else text, "") >= seconds
    except InputError:
        return False


def looks_like_engine(image: str, command: str) -> bool:
    if any(re.search(spec.program, re.sub(r"[^\w./-]+", " ", command)) for spec in ENGINES.values()):
        return True
    return any(re.search(spec.image, image) for spec in ENGINES.values()) and not _BESIDE.search(image)
