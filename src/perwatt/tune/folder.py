"""A result folder belongs to one study, and to one perwatt at a time."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from perwatt.records.errors import InputError
from perwatt.records.files import make_folder, read_json, write_json
from perwatt.records.secrets import without_secrets
from perwatt.records.study import Study
from perwatt.records.undo import held

IDENTITY = "journal/identity.json"
# These may differ on a resume: they change nothing that is measured.
FREE = ("budget_s", "allow_live", "engine.start_timeout_s")


@contextmanager
def claimed(folder: Path, study: Study) -> Iterator[None]:
    """Lock the folder for this study, or raise InputError and change nothing."""
    mine, made = identity(study), not folder.exists()
    if not made and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    try:
        descriptor = os.open(make_folder(folder), os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Can't open the folder {folder}: {error.strerror}.") from None
    with held(descriptor, f"Another perwatt is working in {folder}. Wait for it, or give --out another folder."):
        _check(folder, mine)
        try:
            write_json(folder / IDENTITY, mine)
            write_json(folder / "study.json", study)
            yield
        finally:
            _release_if_unused(folder, made)


def identity(study: Study) -> dict[str, Any]:
    """What makes two studies the same, by dotted name. A file counts by its contents, wherever it lies."""
    workload = {
        name: replace(kind, trace=_digest(kind.trace), prompts=_digest(kind.prompts))
        for name, kind in study.workload.items()
    }
    data = msgspec.json.decode(msgspec.json.encode(without_secrets(replace(study, workload=workload))))
    return {name: value for name, value in _flat(data, "") if name not in FREE}


def _flat(data: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _digest(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        with Path(name).open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError as error:
        raise InputError(f"Can't read {name}: {error.strerror}.") from None


def _check(folder: Path, mine: dict[str, Any]) -> None:
    if (folder / IDENTITY).exists():
        theirs = read_json(folder / IDENTITY, dict[str, Any])
        if differing := sorted(name for name in mine | theirs if mine.get(name) != theirs.get(name)):
            raise InputError(
                f"{folder} holds a different study (it differs in {', '.join(differing)}). Nothing was changed. "
                "To resume it, repeat its command; only the budget may change. Or give --out another folder."
            )
        return
    # A study whose baseline never ran leaves its logs and an empty journal.
    ours = {"journal", "logs"} if (folder / "journal").is_dir() and not _events(folder) else set()
    if any(path.name not in ours for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty and holds no study to resume. Give --out a new or empty folder.")


def _events(folder: Path) -> list[Path]:
    return [path for path in (folder / "journal").glob("*") if path.name[0] != "." and path != folder / IDENTITY]


def _release_if_unused(folder: Path, made: bool) -> None:
    """With nothing measured, the user may mend the command and aim it at the same folder."""
    if _events(folder) or (folder / "runs").exists():
        return
    with suppress(OSError):
        (folder / "study.json").unlink(missing_ok=True)
        (folder / IDENTITY).unlink()
        with suppress(OSError):
            (folder / "logs").rmdir()
        if not (folder / "logs").exists():
            (folder / "journal").rmdir()
            if made:
                folder.rmdir()
