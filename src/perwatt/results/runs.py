"""The raw runs of a result folder."""

from contextlib import suppress
from pathlib import Path

import msgspec

from perwatt.host.files import read_json
from perwatt.records.errors import InputError
from perwatt.records.run import Run
from perwatt.results import migrate


def read_run(path: Path) -> Run:
    fields = migrate.run(read_json(path, dict[str, msgspec.Raw]))
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"Can't read {path}: {error}.") from None


def run_if_kept(folder: Path, name: str | None) -> Run | None:
    """`name` is relative to the folder. People delete raw runs to save space, so a missing one is no error."""
    with suppress(InputError, OSError, ValueError):
        return read_run(folder / name) if name and is_file_inside(folder, folder / name) else None
    return None


def is_file_inside(folder: Path, path: Path) -> bool:
    """A folder from elsewhere must not get this machine's files into a page that is then passed on."""
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())
