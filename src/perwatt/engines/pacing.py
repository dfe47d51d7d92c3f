"""Adding a pace to a command. Each engine's own part is in its spec, as `EngineSpec.pacing`."""

import os
from pathlib import PurePath

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.known import ENGINES
from perwatt.engines.spec import EngineSpec
from perwatt.pace.file import NAME
from perwatt.pace.in_vllm import FIXED_VARIABLE, PACE_VARIABLE, UNSTREAMED_VARIABLE
from perwatt.records.errors import InputError

CONTAINER_FOLDER = "/opt/perwatt"
RECIPE_FOLDER = "$recipe"  # the variable in which serve.sh holds its own folder


def is_paced(command: Command) -> bool:
    """Whether the command loads the pacing file, or runs under `perwatt pace`."""
    pacing = command.spec.pacing
    return bool(pacing and pacing.is_installed(command)) or _under_perwatt_pace(command)


def _under_perwatt_pace(command: Command) -> bool:
    words = [PurePath(word).name for word in command.words]
    return "--" in words and "perwatt" in words[: words.index("--")] and "pace" in words[: words.index("--")]


def unsupported_engine(spec: EngineSpec) -> str:
    """The message for an engine whose spec has no `pacing`."""
    supported = " and ".join(other.name for other in ENGINES.values() if other.pacing)
    return f"Pacing works only with {supported}, and this is {spec.kind}."


def why_not_paceable(command: Command) -> str | None:
    """Judges by the command alone. The pacing file checks the rest, such as the installed version, when it loads."""
    if command.spec.pacing is None:
        return unsupported_engine(command.spec)
    if _under_perwatt_pace(command):
        return f"The command already runs under `perwatt pace`. Give {command.spec.name}'s own command."
    return command.spec.pacing.why_not(command)


def with_pace(
    command: Command, period_s: float, folder: str, *, fixed: bool = False, unstreamed: bool = False
) -> Command:
    """`folder` holds the pacing file on the host. If the command is already paced, only its pace changes."""
    if (pacing := command.spec.pacing) is None:
        raise InputError(unsupported_engine(command.spec))
    if not pacing.is_installed(command):
        command = pacing.install(_with_file(command, folder))
    command = command.with_env(PACE_VARIABLE, f"{period_s * 1000:.3f}".rstrip("0").rstrip("."))
    for name, wanted in ((FIXED_VARIABLE, fixed), (UNSTREAMED_VARIABLE, unstreamed)):
        if wanted:
            command = command.with_env(name, "1")
    return command


def _with_file(command: Command, folder: str) -> Command:
    if command.docker:
        mount = f"{folder}/{NAME}:{CONTAINER_FOLDER}/{NAME}:ro"
        command, folder = replace(command, docker=command.docker.with_option("volume", mount)), CONTAINER_FOLDER
    # serve.sh adds the PYTHONPATH of the shell that runs it, so the current shell's must not be written into it.
    own = command.env.get("PYTHONPATH") if folder == RECIPE_FOLDER else command.variable("PYTHONPATH")
    return command.with_env("PYTHONPATH", os.pathsep.join(filter(None, [folder, own])))
