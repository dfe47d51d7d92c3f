"""The engine that `--from FILE[:NAME]` names."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from perwatt.deploy.read.compose import ComposeService
from perwatt.deploy.read.definition import Definition
from perwatt.deploy.read.helm import HelmModel
from perwatt.deploy.read.kubernetes import KubernetesContainer
from perwatt.deploy.read.model_entry import ModelEntry
from perwatt.deploy.read.quadlet import Quadlet
from perwatt.deploy.read.shell_script import ShellScript
from perwatt.deploy.read.systemd import SystemdUnit
from perwatt.deploy.text.yaml_file import yaml_file
from perwatt.engines.spec import gpus_each
from perwatt.inputs.variables import plain_text, read_text
from perwatt.records.errors import InputError
from perwatt.records.study import EngineKind

FORMATS: tuple[type[Definition], ...] = (
    ShellScript, Quadlet, SystemdUnit, ComposeService, HelmModel, ModelEntry, KubernetesContainer,
)  # fmt: skip
MOST_BLOCKS = 50
MOST_ENGINES = 30  # that are read without a name


class SeveralEngines(InputError):
    """The file starts several, and no name picks one."""


class _Candidate(NamedTuple):
    form: type[Definition]
    text: str  # the file's, or that of a block within it
    is_engine: bool


def split_name(given: str) -> tuple[Path, str]:
    file, colon, name = given.rpartition(":")
    return (Path(file), name) if colon and not os.path.lexists(given) else (Path(given), "")


def definition_at(given: str, kind: EngineKind | None = None) -> Definition:
    path, name = split_name(given)
    return definition_in(read_text(path), path, name, kind)


def definition_in(text: str, path: Path, name: str, kind: EngineKind | None) -> Definition:
    """The engine called `name` in the text of the file at `path`. Without a name, the file's only engine."""
    with _reading(str(path)):
        if not (found := _candidates(plain_text(text), path)):
            raise InputError(
                "it shows no engine. perwatt reads Compose files, YAML with a container or with a model and its "
                "arguments, systemd units, Quadlets and shell scripts"
            )
        first = next(iter(found.values()))
        if issubclass(first.form, SystemdUnit) and name:  # The name is that of any instance.
            found = {name: first}
        names, unread = {key: one.is_engine for key, one in found.items()}, list[str]()
        if not name and 1 < sum(names.values()) <= MOST_ENGINES and (readable := _readable(found, path, kind)):
            unread = [key for key in names if names[key] and key not in readable]
            names = {key: key in readable for key in names}
        picked = _pick(names, name, first.form.noun, path)
    definition = _read(found[picked], path, picked, kind)
    definition.notes += [f"{picked} is taken for the engine: {', '.join(unread)} shows no command."] if unread else []
    return definition


def definitions_in(text: str, path: Path) -> list[Definition]:
    """Every engine of a deployment file. None for other text."""
    try:
        with _reading(str(path)):
            found = _candidates(plain_text(text), path)
    except InputError:
        return []
    if len(likely := [name for name, one in found.items() if one.is_engine]) > MOST_ENGINES:
        raise InputError(
            f"{path} is past the limit of {MOST_ENGINES} engines. Pick one, as in --from {path}:{likely[0]}"
        )
    return [*_readable(found, path, None).values()] or [_read(found[name], path, name, None) for name in likely]


def _readable(found: dict[str, _Candidate], path: Path, kind: EngineKind | None) -> dict[str, Definition]:
    """A client or a worker may have an engine's name in its image, and no command of that engine."""
    readable: dict[str, Definition] = {}
    for name, one in found.items():
        with suppress(InputError):
            readable |= {name: _read(one, path, name, kind)} if one.is_engine else {}
    return readable


def notes_for_trials(found: Definition, *, simulated: bool, replicas: int = 1) -> list[str]:
    """How a trial differs from the file. Raises InputError for what a real one lacks."""
    if found.obstacles and not simulated:
        raise InputError(
            f"{found.path}: a trial can't start this engine as the file does, since {found.obstacles[0]}.\n"
            "`doctor` and --simulate work from the file. To measure it, give its own command after `--`, or its --url."
        )
    unset = (name for name in sorted(found.unset) if f" {name}=" not in " ".join(found.needs))
    needs = [*found.needs, *(f"${name}, which is not set: export {name}=VALUE" for name in unset)]
    guesses = [
        f"${name}, which only running its script would show: export {name}=VALUE" for name in sorted(found.guesses)
    ]
    if (needs or guesses) and not simulated:
        listed = "".join(f"\n  {need}" for need in (*needs, *guesses))
        raise InputError(
            f"{found.path}: a trial on this machine lacks{listed}\nA value may be empty. --simulate needs none of this."
        )
    notes = list(found.notes)
    if found.guesses:
        names = ", ".join(f"${name}" for name in sorted(found.guesses))
        notes.append(
            f"Only running its script would show {names}, so the default is taken. Export another value to change that."
        )
    has = f"{found.path.name} has {found.replicas} replicas"
    if replicas > 1:
        notes.append(f"{has}. All are simulated, behind a least-load balancer, so give the load of them all.")
    elif found.replicas > 1:
        more = f" To simulate all, give --simulate {found.replicas * gpus_each(found.command.flags)} GPUs." * simulated
        notes.append(f"{has}, and a trial runs one: give the load that one of them gets.{more}")
    return notes


def _candidates(text: str, path: Path, levels: int = 2) -> dict[str, _Candidate]:
    """By name, those of the first format that finds an engine, and the engines of the file's other documents.

    Without an engine, those of the first format that finds anything.
    """
    others: dict[str, _Candidate] = {}
    for form in FORMATS:
        names = form.names(text, path) or {}
        found = {name: _Candidate(form, text, is_engine) for name, is_engine in names.items()}
        if any(names.values()) or (names and form is ComposeService):
            return _with_other_documents(found, form, text, path)
        others = others or found
    inner: dict[str, _Candidate] = {}
    for block in _blocks(text) if levels else ():
        with suppress(InputError, KeyError, TypeError, AttributeError):  # Most blocks are something else.
            inner |= {name: one for name, one in _candidates(block, path, levels - 1).items() if one.is_engine}
    return inner or others


def _with_other_documents(
    found: dict[str, _Candidate], first: type[Definition], text: str, path: Path
) -> dict[str, _Candidate]:
    """A fleet's manifests may mix formats, such as Deployments and KServe. A document is read in one of them."""
    taken = set(first.documents(text, path).values())
    for form in FORMATS[FORMATS.index(first) + 1 :] if taken else ():
        engines, documents = form.names(text, path) or {}, form.documents(text, path)
        more = [name for name, at in documents.items() if engines[name] and at not in taken and name not in found]
        found = found | {name: _Candidate(form, text, True) for name in more}
        taken |= {documents[name] for name in more}
    return found


def _blocks(text: str) -> Iterator[str]:
    """YAML that is kept as text inside YAML, as are Ray Serve's settings, Argo CD's values and inline patches."""
    values = (value for _, mapping in yaml_file(text).mappings() for value in mapping.values())
    return itertools.islice((v for v in values if isinstance(v, str) and re.search(r":\s*\n", v)), MOST_BLOCKS)


def _pick(names: dict[str, bool], given: str, noun: str, path: Path) -> str:
    named = [name for name in names if given in ("", name, *name.split("/"))]
    named = [given] if given and given in named else named
    likely = [name for name in named if names[name]] or (named if len(named) == 1 else [])
    if len(likely) == 1:
        return likely[0]
    if likely:
        raise SeveralEngines(f"{', '.join(likely)} could each be the engine. Pick one, as in --from {path}:{likely[0]}")
    missing = f'has no {noun} "{given}"' if given and not named else "shows no vLLM, SGLang or llama.cpp"
    raise InputError(f"it {missing}. Name one of {', '.join(names) or 'none'}, as FILE:NAME")


def _read(candidate: _Candidate, path: Path, name: str, kind: EngineKind | None) -> Definition:
    with _reading(f"{path}:{name}" if name else str(path)):
        found = candidate.form(candidate.text, path, name, kind)
        command = found.command
        if command.spec.needs_model and not command.model and not found.unset and "config" not in command.flags:
            raise InputError("its command names no model, so the engine's flags must be inside the image or a variable")
    return found


@contextmanager
def _reading(where: str) -> Iterator[None]:
    """Readers take their format's shapes for granted. Its own tools say best what is wrong with other shapes."""
    try:
        yield
    except InputError as error:
        raise (SeveralEngines if isinstance(error, SeveralEngines) else InputError)(
            f"{where}: {str(error).removesuffix('.')}."
        ) from None
    except KeyError as error:
        raise InputError(f"{where}: the key {error} is missing.") from None
    except (TypeError, AttributeError, ValueError, IndexError):
        raise InputError(
            f"{where}: a key holds the wrong kind of value, such as a list for text. "
            "`docker compose config` or `kubectl apply --dry-run=client` will say which."
        ) from None
