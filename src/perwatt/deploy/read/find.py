"""The engine that `--from FILE[:NAME]` names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perwatt.deploy.read.compose import ComposeService
from perwatt.deploy.read.definition import Definition
from perwatt.deploy.read.helm import HelmModel
from perwatt.deploy.read.kubernetes import KubernetesContainer
from perwatt.deploy.read.systemd import SystemdUnit
from perwatt.inputs.variables import read_text
from perwatt.records.errors import InputError
from perwatt.records.study import EngineKind

FORMATS: tuple[type[Definition], ...] = (SystemdUnit, ComposeService, KubernetesContainer, HelmModel)


def split_name(given: str) -> tuple[Path, str]:
    file, colon, name = given.rpartition(":")
    return (Path(file), name) if colon and not os.path.lexists(given) else (Path(given), "")


def definition_at(given: str, kind: EngineKind | None = None) -> Definition:
    path, name = split_name(given)
    return definition_in(read_text(path), path, name, kind)


def definition_in(text: str, path: Path, name: str, kind: EngineKind | None) -> Definition:
    """The engine called `name` in the text of the file at `path`. Without a name, the file's only engine."""
    text = plain_text(text)
    with _reading(str(path)):
        if not (found := _format_of(text, path)):
            raise InputError("it is no Compose file, Kubernetes manifest, systemd unit or production-stack values")
        form, names = found
        picked = name if form is SystemdUnit and name else _pick(names, name, form.noun, path)
    return _read(form, text, path, picked, kind)


def definitions_in(text: str, path: Path) -> list[Definition]:
    """Every engine of a deployment file. None for other text."""
    text = plain_text(text)
    try:
        with _reading(str(path)):
            form, names = _format_of(text, path) or (Definition, {})
    except InputError:
        return []
    return [_read(form, text, path, name, None) for name, is_engine in names.items() if is_engine]


def notes_for_trials(found: Definition, *, simulated: bool) -> list[str]:
    """How a trial differs from the file. Raises InputError for what a real one lacks."""
    unset = (name for name in sorted(found.unset) if f" {name}=" not in " ".join(found.needs))
    needs = [*found.needs, *(f"${name}, which is not set: export {name}=VALUE" for name in unset)]
    if needs and not simulated:
        listed = "".join(f"\n  {need}" for need in needs)
        raise InputError(
            f"{found.path}: a trial on this machine lacks{listed}\nA value may be empty. --simulate needs none of this."
        )
    one = f"{found.path.name} has {found.replicas} replicas, and a trial runs one: give the load that one of them gets."
    return [*found.notes, one] if found.replicas > 1 else found.notes


def plain_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _format_of(text: str, path: Path) -> tuple[type[Definition], dict[str, bool]] | None:
    return next(((form, names) for form in FORMATS if (names := form.names(text, path)) is not None), None)


def _pick(names: dict[str, bool], given: str, noun: str, path: Path) -> str:
    named = [name for name in names if given in ("", name, *name.split("/"))]
    likely = [name for name in named if names[name]] or (named if len(named) == 1 else [])
    if len(likely) == 1:
        return likely[0]
    if likely:
        raise InputError(f"{', '.join(likely)} could each be the engine. Pick one, as in --from {path}:{likely[0]}")
    missing = f'has no {noun} "{given}"' if given and not named else "shows no vLLM, SGLang or llama.cpp"
    raise InputError(f"it {missing}. Name one of {', '.join(names) or 'none'}, as FILE:NAME")


def _read(form: type[Definition], text: str, path: Path, name: str, kind: EngineKind | None) -> Definition:
    with _reading(f"{path}:{name}" if name else str(path)):
        found = form(text, path, name, kind)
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
        raise InputError(f"{where}: {str(error).removesuffix('.')}.") from None
    except KeyError as error:
        raise InputError(f"{where}: the key {error} is missing.") from None
    except (TypeError, AttributeError, ValueError, IndexError):
        raise InputError(
            f"{where}: a key holds the wrong kind of value, such as a list for text. "
            "`docker compose config` or `kubectl apply --dry-run=client` will say which."
        ) from None
