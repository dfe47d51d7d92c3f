"""A vLLM command that loads the pacing file."""

import os
from pathlib import PurePath

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.flags import Flag
from perwatt.pace.file import MODULE, NAME
from perwatt.pace.in_vllm import (
    ANY_VERSION_VARIABLE,
    FIXED_VARIABLE,
    KNOWN_VERSIONS,
    PACE_VARIABLE,
    UNSTREAMED_VARIABLE,
    known_version,
)

SCHEDULER, MIDDLEWARE = f"{MODULE}.scheduler", f"{MODULE}.Announce"
CONTAINER_FOLDER = "/opt/perwatt"
RECIPE_FOLDER = "$recipe"  # the variable in which serve.sh holds its own folder


def is_paced(command: Command) -> bool:
    """It loads the file, or runs under `perwatt pace`."""
    return command.flags.get("scheduler-cls") == SCHEDULER or _under_perwatt_pace(command)


def _under_perwatt_pace(command: Command) -> bool:
    words = [PurePath(word).name for word in command.words]
    return "--" in words and "perwatt" in words[: words.index("--")] and "pace" in words[: words.index("--")]


def only_vllm(kind: str) -> str:
    return f"Pacing works only with vLLM, and this is {kind}."


def why_not_paceable(command: Command) -> str | None:
    """What the command itself shows. The file checks the rest, such as an installed version, once it is loaded."""
    flags = command.flags
    if command.spec.kind != "vllm":
        return only_vllm(command.spec.kind)
    if _under_perwatt_pace(command):
        return "The command already runs under `perwatt pace`. Give vLLM's own command."
    if flags.get("scheduler-cls", SCHEDULER) != SCHEDULER:
        return f"Pacing needs --scheduler-cls, which the command already sets to {flags['scheduler-cls']}."
    tag = command.docker.engine_version if command.docker else None
    if tag and command.variable(ANY_VERSION_VARIABLE) != "1" and not known_version(tag):
        return f"The image is of vLLM {tag}, and pacing knows {KNOWN_VERSIONS}."
    if (stages := str(flags.get("pipeline-parallel-size"))).isdecimal() and int(stages) > 1:
        return "Pacing does not work with pipeline parallelism, which keeps several steps in flight."
    if flags.get("data-parallel-backend") == "ray":
        return "With --data-parallel-backend ray the engines run on other nodes, which lack the pacing file."
    return None


def with_pace(
    command: Command, period_s: float, folder: str, *, fixed: bool = False, unstreamed: bool = False
) -> Command:
    """`folder` holds the file on the host. Given a command that is paced already, it changes the pace."""
    if command.flags.get("scheduler-cls") != SCHEDULER:
        command = _with_file(command, folder).with_flag("scheduler-cls", SCHEDULER)
        if command.variable("VLLM_USE_RUST_FRONTEND") in (None, "", "0"):  # That front end runs no Python.
            # The flag may be given many times, so the user's own stay.
            command = replace(command, args=(*command.args, Flag("middleware", ("--middleware", MIDDLEWARE))))
    command = command.with_env(PACE_VARIABLE, f"{period_s * 1000:.3f}".rstrip("0").rstrip("."))
    for name, wanted in ((FIXED_VARIABLE, fixed), (UNSTREAMED_VARIABLE, unstreamed)):
        if wanted:
            command = command.with_env(name, "1")
    return command


def _with_file(command: Command, folder: str) -> Command:
    if command.docker:
        mount = f"{folder}/{NAME}:{CONTAINER_FOLDER}/{NAME}:ro"
        command, folder = replace(command, docker=command.docker.with_option("volume", mount)), CONTAINER_FOLDER
    # A script adds the path of the shell that runs it, so that of the shell that wrote it must stay out.
    own = command.env.get("PYTHONPATH") if folder == RECIPE_FOLDER else command.variable("PYTHONPATH")
    return command.with_env("PYTHONPATH", os.pathsep.join(filter(None, [folder, own])))
