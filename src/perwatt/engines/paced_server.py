"""`perwatt pace`: it execs the user's server, so signals, output and the exit status are the server's."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from perwatt.engines.command import Command, parse_command
from perwatt.engines.pacing import pacing_obstacle, with_pace
from perwatt.host.files import write_file
from perwatt.host.secrets import redact
from perwatt.knobs.values import pace
from perwatt.pace import file
from perwatt.records.errors import InputError
from perwatt.records.study import EngineKind
from perwatt.records.units import parse_seconds


def paced_command(
    words: Sequence[str], tpot: str, kind: EngineKind | None, *, fixed: bool, unstreamed: bool, control: Path | None
) -> tuple[Command, str | None]:
    """A command that can't be paced is returned unchanged with a warning, because the server must still start."""
    period_s = parse_seconds(pace(tpot, "perwatt pace"), "perwatt pace")
    if not words:
        raise InputError(f"Give the server's command after --: perwatt pace {tpot} -- vllm serve MODEL")
    command = parse_command(words, kind)
    found = pacing_obstacle(command, streams_only=bool(period_s or control) and not unstreamed)
    if found is None:
        folder = str(_installed_folder())
        return with_pace(command, period_s, folder, fixed=fixed, unstreamed=unstreamed, control=control), None
    if found.code in ("engine", "wrapper"):  # The line itself is wrong.
        raise InputError(found.text)
    return command, f"perwatt pace: off, serving at full speed. {found.text}"


def _installed_folder() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser().absolute()
    folder = data / "perwatt" / f"pace-{file.digest()}"
    for name, text in file.plugin_files().items():
        if not (folder / name).is_file():
            write_file(folder / name, text)
    return folder


def shown(command: Command) -> str:
    return redact(shlex.join(["env", *command.line]))


def become(command: Command) -> NoReturn:
    env = {name: value for name, value in (os.environ | command.env).items() if value is not None}
    try:
        os.execvpe(command.words[0], command.words, env)
    except OSError as error:
        raise InputError(f"Can't start `{command.words[0]}`: {error.strerror}.") from None
