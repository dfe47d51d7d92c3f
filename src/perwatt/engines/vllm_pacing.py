"""How vLLM loads the pacing file, and which of its commands can't be paced."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from perwatt.engines.flags import Flag
from perwatt.engines.spec import Pacing
from perwatt.pace.file import MODULE
from perwatt.pace.in_vllm import ANY_VERSION_VARIABLE, KNOWN_VERSIONS, known_version

if TYPE_CHECKING:
    from perwatt.engines.command import Command

SCHEDULER, MIDDLEWARE = f"{MODULE}.scheduler", f"{MODULE}.Announce"


def _install(command: "Command") -> "Command":
    command = command.with_flag("scheduler-cls", SCHEDULER)
    if command.variable("VLLM_USE_RUST_FRONTEND") not in (None, "", "0"):
        return command  # The Rust front end can't run Python middleware.
    # --middleware may be repeated, so ours is appended and the user's own stay.
    return replace(command, args=(*command.args, Flag("middleware", ("--middleware", MIDDLEWARE))))


def _is_installed(command: "Command") -> bool:
    return command.flags.get("scheduler-cls") == SCHEDULER


def _why_not(command: "Command") -> str | None:
    flags = command.flags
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


PACING = Pacing(request_field="vllm_xargs", install=_install, is_installed=_is_installed, why_not=_why_not)
