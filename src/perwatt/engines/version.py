"""Which version of its engine a command would run."""

import re
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from perwatt.engines.command import Command


def engine_version(command: Command, *, runs_here: bool = True) -> str | None:
    """From the image's tag, or from what is installed if the command runs on this machine."""
    if command.docker:
        return command.docker.engine_version
    return _installed_version(command) if runs_here else None


def _installed_version(command: Command) -> str | None:
    """Read the package metadata beside the program. `vllm --version` would take ten seconds."""
    for word in command.program:
        if not (found := shutil.which(word)):
            continue
        programs = [Path(found), Path(found).resolve()]
        with suppress(OSError), programs[0].open(errors="replace") as script:  # a wrapper, or a script's first line
            programs += map(Path, re.findall(r"(/[\w./+-]*/bin/(?:python[\d.]*|vllm))\b", script.read(2000)))
        folders = [str(folder) for path in programs for folder in path.parent.parent.glob("lib/python*/*-packages")]
        for package in metadata.distributions(name=command.spec.kind, path=folders):
            return package.version
    return None
