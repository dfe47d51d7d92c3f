"""Writing `recipe/` again without losing what the user has changed in it."""

import hashlib
import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from perwatt.host.files import read_json, to_json, write_file
from perwatt.records.errors import InputError, PerwattError

RECORD = "journal/.recipe.json"  # the digest of each file as we wrote it. The recipe holds only what is deployed.
_UNRECORDED = ("serve.sh", "gpu.sh", "router.yaml", "contract.md")  # all that a folder without a record can hold


def write_files(folder: Path, files: Mapping[str, str]) -> list[str]:
    """Files of an earlier winner go. Returns a note on each that the user had edited."""
    written = dict.fromkeys(_UNRECORDED, "")
    with suppress(InputError):
        written = read_json(folder.parent / RECORD, dict[str, str])
    wanted, notes = {name: _digest(text.encode()) for name, text in files.items()}, []
    for name in written | wanted:
        path = folder / name
        if not path.parent.resolve().is_relative_to(folder.resolve()):
            continue
        try:
            found = _digest(path.read_bytes()) if path.is_file() else None
            if found not in (None, written.get(name), wanted.get(name)):
                if written.get(name) == wanted.get(name):
                    notes.append(f"recipe/{name} has your edits, and is left as it is: the recipe has not changed.")
                    continue
                kept = path.rename(_free_name(path))
                notes.append(f"recipe/{name} is not as perwatt last wrote it. Yours is kept as {kept.name}.")
            if name not in files:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise PerwattError(f"Can't replace {path}: {error.strerror}.") from None
        if name in files:
            write_file(path, files[name], executable=name.endswith(".sh"))
    write_file(folder.parent / RECORD, to_json(wanted))
    return notes


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _free_name(path: Path) -> Path:
    endings = itertools.chain([".edited"], (f".edited-{number}" for number in itertools.count(2)))
    return next(name for ending in endings if not (name := path.with_name(path.name + ending)).exists())
