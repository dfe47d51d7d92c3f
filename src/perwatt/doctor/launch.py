"""A launch command as evidence, with the version that would run it."""

import re
from collections.abc import Sequence

from perwatt.doctor.evidence import Launch
from perwatt.engines.command import parse_command
from perwatt.engines.pacing import is_paced, server_obstacle
from perwatt.engines.refusals import repeated_entry_point
from perwatt.engines.version import engine_version
from perwatt.host.secrets import Redactor
from perwatt.inputs.quoting import split_command
from perwatt.records.errors import InputError
from perwatt.records.secret import Secret
from perwatt.records.study import EngineKind

MOST_CHARACTERS = 30_000
_PINNED = re.compile(r":(?!latest|nightly|main|dev)[\w.-]+$")  # an image's tag or digest
# What follows the engine's own command in a line of a start script.
_SHELL_TAIL = re.compile(r"""\s(?:[\d&]?>|\||&\s*$)[^'"]*$""")


def launch_of_text(text: str, place: str, *, here: bool) -> Launch:
    """`here` says that the command would run on this machine, so the version installed here counts."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{place} is longer than the limit of {MOST_CHARACTERS:,} characters.")
    words = split_command(re.sub(r"\$\((\w+)[^()]*\)", r"\1", _SHELL_TAIL.sub("", text)), place, expand=False)
    return launch_of(words, here=here)


def launch_of(
    words: Sequence[str], *, here: bool, kind: EngineKind | None = None, secrets: Sequence[Secret] = ()
) -> Launch:
    command = parse_command(words, kind)
    docker = command.docker
    values: dict[str, set[tuple[str, ...]]] = {}
    for flag in command.args[1:]:
        values.setdefault(flag.name.removeprefix("no-"), set()).add((str(flag.name.startswith("no-")), *flag.values))
    version = engine_version(command, runs_here=here)
    found = server_obstacle(command, version=version)
    return Launch(
        engine=command.spec.kind,
        version=version,
        pace_obstacle=found and Redactor(secrets).text(found.text),
        model=command.model and Redactor(secrets).command([command.model])[0],
        flags=Redactor(secrets).data(command.flags, "flags"),
        paced=is_paced(command) or None,
        variables=Launch.telling(command.variables),
        unversioned_image=bool(docker and not docker.engine_version and _PINNED.search(docker.image)),
        repeats_entry_point=repeated_entry_point(command),
        repeated=[name for name, given in values.items() if len(given) > 1 and command.spec.kind == "vllm"],
    )
