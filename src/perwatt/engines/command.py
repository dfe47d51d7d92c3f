"""The user's launch command, parsed so that settings can change its flags and variables."""

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perwatt.engines.docker import DockerRun, split_docker
from perwatt.engines.flags import Flag, config_flags, flag_name, same_flag, split_flags, with_flag
from perwatt.engines.known import ENGINES
from perwatt.engines.spec import EngineSpec
from perwatt.inputs.yaml_values import read_yaml
from perwatt.knobs.families import ENGINE, ENV, LAYOUT, TENSOR_PARALLEL
from perwatt.records.errors import InputError
from perwatt.records.settings import UNSET, Settings, format_value
from perwatt.records.study import EngineKind, Target

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class Command(Struct, frozen=True, kw_only=True):
    spec: EngineSpec
    env: dict[str, str | None]  # set before the command; None unsets a variable
    docker: DockerRun | None
    program: tuple[str, ...]  # `vllm serve` and any wrapper before it; empty if the image's entry point is used
    args: tuple[Flag, ...]

    @property
    def words(self) -> tuple[str, ...]:
        """What to run, with `env` in the environment."""
        container = self.docker.words if self.docker else ()
        return (*container, *self.program, *(word for flag in self.args for word in flag.words))

    @property
    def line(self) -> tuple[str, ...]:
        """The variable assignments and then the words, as a user would type them."""
        return (*(f"{name}={value}" for name, value in self.env.items() if value is not None), *self.words)

    @property
    def flags(self) -> dict[str, Any]:
        """By long name: text, True for `--x`, False for `--no-x`. Those of vLLM's `--config` file are included."""
        given: dict[str, Any] = {}
        for flag in (*self._config(), *self.args[1:]):
            if flag.name.startswith("no-") and not flag.values:
                given[flag.name.removeprefix("no-")] = False
            else:
                given[flag.name] = " ".join(flag.values) if flag.values else True
        return given

    @property
    def config_path(self) -> Path | None:
        """Where the `--config` file is on this host."""
        named = next((flag.values[0] for flag in self.args[1:] if flag.name == "config" and flag.values), None)
        folder = self.program[2] if self.program[:2] == ("env", "-C") else ""
        return (self.docker.host_path(named) if self.docker else Path(folder, named)) if named else None

    def _config(self) -> tuple[Flag, ...]:
        with suppress(InputError):  # The engine will say what is wrong with its own file.
            return config_flags(self.spec, read_yaml(path)) if (path := self.config_path) else ()
        return ()

    def with_config_spelt_out(self, config: tuple[Flag, ...]) -> "Command":
        """Replace `--config` with the file's flags. Flags on the command line take precedence."""
        model, *own = (flag for flag in self.args if flag.name != "config")
        taken = [flag.name.partition(".")[0] for flag in own] + (["model"] if model.words else [])
        kept = (flag for flag in config if not any(same_flag(flag.name, name) for name in taken))
        return replace(self, args=(model, *kept, *own))

    @property
    def model(self) -> str | None:
        named = self.flags.get(self.spec.model_flag) or self.flags.get("hf-repo")
        return named if isinstance(named, str) else next(iter(self.args[0].words), None)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the command itself sets for the engine."""
        if self.docker is None:
            return {name: value for name, value in self.env.items() if value is not None}
        pairs = (text.partition("=") for text in self.docker.values("env"))
        given = {name: value if equals else self.env.get(name, os.environ.get(name)) for name, equals, value in pairs}
        return {name: value for name, value in given.items() if value is not None}

    def variable(self, name: str) -> str | None:
        """The value that the engine will see. Values from a container's image or `--env-file` are not known."""
        outside = self.env.get(name, os.environ.get(name))
        if self.docker is None:
            return outside
        for text in reversed(self.docker.values("env")):
            given, equals, value = text.partition("=")
            if given == name:
                return value if equals else outside
        return None

    @property
    def priorities(self) -> dict[str, int]:
        """The numbers that mean `high` and `low` to the engine under this command."""
        sign = -1 if self.flags.get(self.spec.reverse_priority_flag or "") else 1
        return {level: sign * number for level, number in self.spec.priorities.items()}

    @property
    def api_key(self) -> str | None:
        if isinstance(keys := self.flags.get("api-key"), str):
            return re.split(r"[ ,]", keys)[0]
        if isinstance(file := self.flags.get("api-key-file"), str):
            with suppress(OSError, IndexError):
                return Path(file).read_text().split()[0]
        return self.variable(self.spec.key_variable) if self.spec.key_variable else None

    def with_flag(self, spelling: str, value: Any) -> "Command":
        if self.args[0].words and flag_name(self.spec, spelling) == self.spec.model_flag:
            return replace(self, args=(Flag("", (str(value),)), *self.args[1:]))
        parent, _, key = flag_name(self.spec, spelling).partition(".")
        config, args = self._config(), self.args
        if in_config := tuple(flag for flag in config if same_flag(flag.name, parent)):
            if key and not any(flag.name.partition(".")[0] == parent for flag in args):
                args += in_config  # A dotted flag would replace the file's whole mapping.
            elif value == UNSET and not key:  # No flag can unset a key of the file, so the file is expanded.
                args = self.with_config_spelt_out(config).args
        return replace(self, args=with_flag(self.spec, args, spelling, value))

    def with_env(self, name: str, value: Any) -> "Command":
        text = None if value == UNSET else format_value(value)
        program = tuple(word for word in self.program if not word.startswith(f"{name}="))
        if self.docker:
            return replace(self, docker=self.docker.with_env(name, text), program=program)
        return replace(self, env=self.env | {name: text}, program=program)

    def with_settings(self, settings: Settings) -> "Command":
        """The command of one replica under these settings."""
        command = self
        for flag, value in ENGINE.values(settings).items():
            command = command.with_flag(flag, value)
        for name, value in ENV.values(settings).items():
            command = command.with_env(name, value)
        if (width := LAYOUT.part(settings).get(TENSOR_PARALLEL)) and self.spec.tensor_parallel_flag:
            command = command.with_flag(self.spec.tensor_parallel_flag, width)
        return command


def command_of(target: Target) -> Command | None:
    """The target's command, or None if it has none."""
    return parsed_once(tuple(target.command), target.kind) if target.command else None


@lru_cache(maxsize=16)
def parsed_once(words: tuple[str, ...], kind: EngineKind | None) -> Command:
    """`parse_command` for words that many callers ask about. A Command is frozen, so they can share it."""
    return parse_command(words, kind)


def parse_command(words: Sequence[str], kind: EngineKind | None = None) -> Command:
    env: dict[str, str | None] = {}
    rest = list(words)
    while rest and (_ASSIGNMENT.match(rest[0]) or (rest[0] == "env" and rest[1:] and not rest[1].startswith("-"))):
        name, equals, value = rest.pop(0).partition("=")
        env |= {name: value} if equals else {}
    if not rest:
        raise InputError("The engine's command names no program.")
    docker, inner = split_docker(rest) or (None, tuple(rest))
    _refuse_shell_string(inner)
    spec, length = _find_program(inner, docker, kind)
    return Command(spec=spec, env=env, docker=docker, program=inner[:length], args=split_flags(spec, inner[length:]))


def _find_program(words: tuple[str, ...], docker: DockerRun | None, kind: EngineKind | None) -> tuple[EngineSpec, int]:
    """The engine, and how many of the words come before its arguments."""
    specs = [ENGINES[kind]] if kind else list(ENGINES.values())
    for i, word in enumerate(words):
        pair = " ".join([PurePath(word).name, *words[i + 1 : i + 2]])
        for spec in specs:
            if match := re.match(spec.program, pair):
                return spec, i + len(match[0].split())
    if docker:
        names = " ".join([docker.image, *docker.values("entrypoint")])
        if named := [spec for spec in specs if kind or re.search(spec.image, names)]:
            return named[0], int(words[:1] == ("serve",))
    elif kind:
        return specs[0], 3 if words[1:2] == ("-m",) and "python" in words[0] else 1
    raise InputError(
        f"Can't tell which engine `{docker.image if docker else words[0]}` starts. "
        f"Name it with --kind or engine.kind: {', '.join(ENGINES)}."
    )


def _refuse_shell_string(words: tuple[str, ...]) -> None:
    for before, word in itertools.pairwise(words):
        if re.fullmatch(r"-l?c", before) and " " in word.strip() and not word.endswith('exec "$@"'):
            raise InputError(
                "The engine's flags are inside a shell string, where perwatt can't change them. Give the engine's "
                'own command, or a script that ends in `exec ENGINE ... "$@"` together with --kind.'
            )
