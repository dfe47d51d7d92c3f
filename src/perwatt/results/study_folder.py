"""A result folder belongs to one study, and to one perwatt at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from perwatt.host.files import read_json, write_json
from perwatt.host.secrets import without_secrets
from perwatt.records.errors import InputError
from perwatt.records.load import DEFAULT_WARMUP_S
from perwatt.records.settings import format_value
from perwatt.records.study import Study
from perwatt.results.moved import equal_after_move
from perwatt.results.new_folder import BEFORE_ANY_RESULT, locked_folder

IDENTITY = "journal/identity.json"
# These may differ on a resume, since they change nothing that is measured.
MAY_CHANGE = ("budget_s", "allow_live", "engine.start_timeout_s", "ray", "trials_per_node", "price_per_gpu_hour")


@contextmanager
def claimed(folder: Path, study: Study, command: str = "tune") -> Iterator[None]:
    """Lock the folder for this study, or raise InputError and change nothing."""
    mine = identity(study, command)
    with locked_folder(folder):
        _check(folder, mine)
        try:
            write_json(folder / IDENTITY, mine)
            write_json(folder / "study.json", study)
            yield
        finally:
            _release_if_unused(folder)


def identity(study: Study, command: str = "tune") -> dict[str, Any]:
    """What makes two studies the same, by dotted name. A file counts by its contents, wherever it lies."""
    workload = {
        name: replace(kind, trace=file_digest(kind.trace), prompts=file_digest(kind.prompts))
        for name, kind in study.workload.items()
    }
    knobs = {knob: sorted(values, key=format_value) for knob, values in study.knobs.items()}
    study = replace(study, workload=workload, knobs=knobs, gpu_control=study.gpu_control or None)
    # The first release could not tell a warm-up of 5 s that was given from its default.
    study = replace(study, warmup_s=None) if study.warmup_s == DEFAULT_WARMUP_S else study
    data = msgspec.json.decode(msgspec.json.encode(without_secrets(study)))
    data |= {} if command == "tune" else {"command": command}
    return {name: value for name, value in _flat(data, "") if name not in MAY_CHANGE}


def stored_identity(folder: Path) -> dict[str, Any]:
    """Empty unless a tune or a sweep has begun in the folder, or a bench has read files."""
    return read_json(folder / IDENTITY, dict[str, Any]) if (folder / IDENTITY).exists() else {}


def _flat(data: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def file_digest(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        with Path(name).open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError as error:
        raise InputError(f"Can't read {name}: {error.strerror}.") from None


def _check(folder: Path, mine: dict[str, Any]) -> None:
    if (theirs := stored_identity(folder)) and theirs.get("command") == mine.get("command"):
        if differing := _differences(theirs, mine):
            raise InputError(
                f"{folder} holds a different study (it differs in {', '.join(differing)}). Nothing was changed. "
                "To resume it, repeat its command, with a larger budget if you like. Or give --out another folder."
            )
        return
    # A baseline that never ran leaves only what the rig wrote.
    left = {*BEFORE_ANY_RESULT, *([] if _events(folder) else ["journal"])}
    if any(path.name not in left or (path.name == "logs" and not path.is_dir()) for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty and holds no study to resume. Give --out a new or empty folder.")


def _differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A deployment file counts by the command and the files that were read from it, and not by its path."""
    files = stored.get("engine.file"), now.get("engine.file")
    names = (stored | now).keys() - ({"engine.file"} if all(files) else set())
    return sorted(name for name in names if not equal_after_move(stored.get(name), now.get(name), *files))


def _events(folder: Path) -> list[Path]:
    return [path for path in (folder / "journal").glob("*") if path.name[0] != "." and path != folder / IDENTITY]


def _release_if_unused(folder: Path) -> None:
    """With nothing measured, the user may fix the command and aim it at the same folder."""
    if not _events(folder) and not (folder / "runs").exists():
        with suppress(OSError):
            (folder / "study.json").unlink(missing_ok=True)
            (folder / IDENTITY).unlink()
            (folder / "journal").rmdir()
