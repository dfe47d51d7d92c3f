"""Finding a stored study's files again, after they have moved together with its result folder."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from perwatt.host.secrets import without_secrets
from perwatt.records.errors import InputError
from perwatt.records.study import Study, Target
from perwatt.results.moved import equal_after_move, places_near
from perwatt.results.study_folder import file_digest, stored_identity
from perwatt.study.deployment_file import with_command_of_file


def with_moved_files(stored: Study, folder: Path) -> Study:
    """A file that is missing gives way to one near `folder` that has the same name and the same contents."""

    def found(name: str | None, key: str) -> str | None:
        if not name or os.path.lexists(name) or not (digest := stored_identity(folder).get(key)):
            return name
        return next((str(path) for path in places_near(folder, Path(name)) if file_digest(str(path)) == digest), name)

    workload = {
        name: replace(
            request_class,
            trace=found(request_class.trace, f"workload.{name}.trace"),
            prompts=found(request_class.prompts, f"workload.{name}.prompts"),
        )
        for name, request_class in stored.workload.items()
    }
    return replace(stored, workload=workload, engine=_with_moved_deployment_file(stored.engine, folder))


def _with_moved_deployment_file(stored: Target, folder: Path) -> Target:
    if not stored.file:
        return stored
    from perwatt.deploy.read.find import split_name

    missing, service = split_name(stored.file)
    for path in () if os.path.lexists(missing) else places_near(folder, missing):
        moved = replace(stored, file=f"{path}:{service}" if service else str(path))
        with suppress(InputError):
            now = without_secrets(with_command_of_file(moved, ""))
            if equal_after_move(stored.command, now.command, stored.file, moved.file):
                return moved
    return stored
