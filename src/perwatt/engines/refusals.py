"""Commands that the engine would refuse, as far as their words show it."""

import re

from perwatt.engines.command import Command
from perwatt.records.errors import InputError
from perwatt.records.note import Note


def repeated_entry_point(command: Command) -> str | None:
    """vLLM's own serving image starts the server itself, and takes whatever follows it for the server's arguments."""
    docker = command.docker
    if docker and re.search(r"(?:^|/)vllm/vllm-openai(?:[:@]|$)", docker.image) and not docker.values("entrypoint"):
        return " ".join(command.program)[:100] or None
    return None


def check_starts(command: Command) -> list[Note]:
    """For a simulation, where no engine will complain. Only an image's tag makes a removed flag a certain failure."""
    if repeated_entry_point(command):
        raise InputError(
            "This command will not start: the image's entry point already starts the server. Remove the words "
            "before the model or the first flag, such as `vllm serve`."
        )
    version, notes = command.docker and command.docker.engine_version, []
    for flag, removed in command.spec.removed.items():
        text = f"--{flag} was removed in {command.spec.name} {removed}"
        if flag in command.flags and version and _numbers(version) >= _numbers(removed):
            raise InputError(f"This command will not start on {version}: {text}. Remove it.")
        if flag in command.flags and not version:
            advice = "and the latest release, which is simulated here, will not start with it. Remove it."
            notes.append(Note("removed-flag", "warning", f"{text}, {advice}"))
    return notes


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
