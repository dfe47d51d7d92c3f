"""Choosing and locking a result folder, so that two runs never write to one and no earlier result is overwritten."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perwatt.host.files import make_folder
from perwatt.host.undo import held
from perwatt.records.errors import InputError, PerwattError

PROMETHEUS_TRACES = "prometheus-traces"
BEFORE_ANY_RESULT = {"logs", "cards.json", PROMETHEUS_TRACES}  # all that a failed start of the engine leaves behind


def new_folder(command: str) -> Path:
    """A name under perwatt-results/ that is not taken. The folder is not made."""
    stem = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("perwatt-results", name)).exists())


@contextmanager
def locked_folder(folder: Path) -> Iterator[Path]:
    """Create the folder and lock it. If we created it and nothing was written, it is removed again."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        descriptor = os.open(make_folder(folder), os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Can't open {folder}: {error.strerror}.") from None
    with held(descriptor, f"Another perwatt is writing to {folder}. Wait for it, or choose another --out."):
        try:
            yield folder
        finally:
            with suppress(OSError):
                for path in made:
                    path.rmdir()


@contextmanager
def unused_folder(folder: Path) -> Iterator[Path]:
    with locked_folder(folder):
        if found := sorted({path.name for path in folder.iterdir()} - BEFORE_ANY_RESULT):
            raise InputError(f"{folder} already holds {found[0]}, and nothing is overwritten. Choose another --out.")
        yield folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For the logs of a command that keeps no result. It stays where an error names a file in it."""
    folder, is_named = tempfile.mkdtemp(prefix="perwatt-"), False
    try:
        yield Path(folder)
    except PerwattError as error:
        is_named = folder in str(error)
        raise
    finally:
        if not is_named:
            shutil.rmtree(folder, ignore_errors=True)
