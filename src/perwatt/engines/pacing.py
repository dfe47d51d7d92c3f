"""Adding a pace to a command. Each engine's own part is in its spec, as `EngineSpec.pacing`."""

import os
from pathlib import Path, PurePath

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.known import ENGINES
from perwatt.engines.spec import EngineSpec
from perwatt.pace.file import MODULE, MOUNTED
from perwatt.pace.options import CONTROL_VARIABLE, FIXED_VARIABLE, PACE_VARIABLE, UNSTREAMED_VARIABLE
from perwatt.pace.support import Obstacle, Setup, obstacle
from perwatt.records.errors import InputError
from perwatt.records.study import EngineKind

CONTAINER_FOLDER = "/opt/perwatt"
CONTROL_FOLDER = "/opt/perwatt-control"  # in a container
RECIPE_FOLDER = "$recipe"  # the variable in which serve.sh holds its own folder
ENVIRONMENT_DROPPERS = {"sudo", "su", "doas", "runuser", "ssh", "systemd-run"}


def is_paced(command: Command) -> bool:
    """Whether the command loads the pacing file, or runs under `perwatt pace`."""
    has_old_flags = _without_old_flags(command).args != command.args
    return PACE_VARIABLE in command.variables or has_old_flags or _under_perwatt_pace(command)


def paces_all(command: Command) -> bool:
    """Whether the server's pace extends to unstreamed requests and tool calls."""
    return command.variable(UNSTREAMED_VARIABLE) == "1" or "--unstreamed" in command.program


def _without_old_flags(command: Command) -> Command:
    """perwatt 0.1 loaded its file with --scheduler-cls and --middleware, which today's file does not answer to."""
    kept = (flag for flag in command.args if not any(value.startswith(f"{MODULE}.") for value in flag.values))
    return replace(command, args=tuple(kept))


def _under_perwatt_pace(command: Command) -> bool:
    words = [PurePath(word).name for word in command.words]
    return "--" in words and "perwatt" in words[: words.index("--")] and "pace" in words[: words.index("--")]


def unsupported_engine(spec: EngineSpec) -> str:
    """The message for an engine whose spec has no `pacing`."""
    supported = " and ".join(other.name for other in ENGINES.values() if other.pacing)
    return f"Pacing works only with {supported}, and this is {spec.kind}."


def pace_field_of(kind: EngineKind | None) -> str:
    """The object in a request's body that carries its pace. A server of an unknown make is taken for vLLM."""
    pacing = ENGINES[kind or "vllm"].pacing or ENGINES["vllm"].pacing
    assert pacing
    return pacing.request_field


def setup_of(
    command: Command, *, version: str | None = None, has_experts: bool = False, streams_only: bool = True
) -> Setup:
    """What the command, the version and the model show of a server whose engine can be paced."""
    assert command.spec.pacing
    setup = command.spec.pacing.setup(_without_old_flags(command), has_experts, streams_only and not paces_all(command))
    return setup._replace(version=version or (command.docker.engine_version if command.docker else None))


def server_obstacle(
    command: Command, *, version: str | None = None, has_experts: bool = False, streams_only: bool = True
) -> Obstacle | None:
    """Why this server can't be paced. The engine asks the same of its real configuration when it starts."""
    if command.spec.pacing is None:
        return Obstacle("engine", unsupported_engine(command.spec))
    return obstacle(setup_of(command, version=version, has_experts=has_experts, streams_only=streams_only))


def pacing_obstacle(
    command: Command, *, version: str | None = None, has_experts: bool = False, streams_only: bool = True
) -> Obstacle | None:
    """Why perwatt can't add a pace to this command: the server's own obstacle, or the way in which it is started."""
    if command.spec.pacing and _under_perwatt_pace(command):
        text = f"The command already runs under `perwatt pace`. Give {command.spec.name}'s own command."
        return Obstacle("already-paced", text)
    if command.spec.pacing and (wrapper := _environment_dropper(command)):
        text = f"`{wrapper}` drops the variables that load pacing. Run perwatt itself under it, not the engine alone."
        return Obstacle("wrapper", text)
    return server_obstacle(command, version=version, has_experts=has_experts, streams_only=streams_only)


def why_not_paceable(command: Command | None, *, version: str | None = None, has_experts: bool = False) -> str | None:
    found = command and pacing_obstacle(command, version=version, has_experts=has_experts)
    return found.text if found else None


def _environment_dropper(command: Command) -> str | None:
    names = [PurePath(word).name for word in command.program]
    if "env" in names and {"-i", "-", "--ignore-environment"}.intersection(names):
        return "env -i"
    return next((name for name in names if name in ENVIRONMENT_DROPPERS), None)


def with_pace(
    command: Command,
    period_s: float,
    folder: str,
    *,
    fixed: bool = False,
    unstreamed: bool = False,
    control: Path | None = None,
) -> Command:
    """`folder` holds the pacing files on the host. A command that is paced already gets these files and this pace."""
    if (pacing := command.spec.pacing) is None:
        raise InputError(unsupported_engine(command.spec))
    command = _with_files(_without_old_flags(command), folder)
    if (allowed := command.variable(pacing.plugins_variable)) is not None and MODULE not in allowed.split(","):
        command = command.with_env(pacing.plugins_variable, ",".join(filter(None, [allowed, MODULE])))
    command = command.with_env(PACE_VARIABLE, f"{period_s * 1000:.3f}".rstrip("0").rstrip("."))
    for name, wanted in ((FIXED_VARIABLE, fixed), (UNSTREAMED_VARIABLE, unstreamed)):
        if wanted:
            command = command.with_env(name, "1")
    return _with_control(command, control.absolute()) if control else command


def _with_files(command: Command, folder: str) -> Command:
    if command.docker:
        command = _without_mount(command, CONTAINER_FOLDER)  # A pod that is paced already mounts the whole folder.
        for name in MOUNTED:
            command = _with_mount(command, f"{folder}/{name}", f"{CONTAINER_FOLDER}/{name}")
        folder = CONTAINER_FOLDER
    # serve.sh adds the PYTHONPATH of the shell that runs it, so the current shell's must not be written into it.
    own = command.env.get("PYTHONPATH") if folder == RECIPE_FOLDER else command.variable("PYTHONPATH")
    folders = dict.fromkeys(filter(None, [folder, *(own or "").split(os.pathsep)]))
    return command.with_env("PYTHONPATH", os.pathsep.join(folders))


def _with_control(command: Command, path: Path) -> Command:
    if command.docker:  # The file is replaced, not rewritten, and a mount of the file itself would keep the old one.
        command, path = _with_mount(command, str(path.parent), CONTROL_FOLDER), Path(CONTROL_FOLDER, path.name)
    return command.with_env(CONTROL_VARIABLE, str(path))


def _with_mount(command: Command, source: str, target: str) -> Command:
    """It replaces any other mount at that place."""
    docker = _without_mount(command, target).docker
    assert docker
    return replace(command, docker=docker.with_option("volume", f"{source}:{target}:ro"))


def _without_mount(command: Command, target: str) -> Command:
    assert command.docker
    kept = (o for o in command.docker.options if o.name != "volume" or (o.value or "").split(":")[1:2] != [target])
    return replace(command, docker=replace(command.docker, options=tuple(kept)))
