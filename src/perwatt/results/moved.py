"""A project folder may be moved or renamed together with the results in it, which hold absolute paths."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perwatt.results.migrate import equal_but_for_secrets


def equal_after_move(stored: Any, now: Any, old_file: str | None, new_file: str | None) -> bool:
    """Whether a stored value equals today's, given that the deployment file has moved from `old_file` to `new_file`.

    A command that was read from that file holds the paths of its neighbours, such as volumes, and those moved with it.
    """
    roots = _moved_roots(old_file, new_file) if old_file and new_file else []
    return equal_but_for_secrets(_without_roots(stored, roots), _without_roots(now, roots))


def places_near(folder: Path, missing: Path) -> Iterator[Path]:
    """The files that may be `missing` after it moved with the result folder, nearest first. Check their contents."""
    endings = [Path(*missing.parts[-count:]) for count in range(1, len(missing.parts))]
    for parent in folder.resolve().parents:
        yield from (path for ending in endings if os.path.isfile(path := parent / ending))  # noqa: PTH113


def _moved_roots(old_file: str, new_file: str) -> list[str]:
    """The folder that moved, before and after: what is left of both paths without their common ending."""
    old, new = Path(old_file).parent, Path(new_file).parent
    while old.name and old.name == new.name and old.parent.name and new.parent.name:
        old, new = old.parent, new.parent
    return [] if old == new else sorted({str(root) for root in (old, new) if root.name}, key=len, reverse=True)


def _without_roots(value: Any, roots: list[str]) -> Any:
    if isinstance(value, list | tuple):
        return [_without_roots(item, roots) for item in value]
    if isinstance(value, str) and roots:
        return re.sub(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, roots))})(?![^/:,\s])", "<moved>", value)
    return value
