"""`perwatt pace`: the user's server takes this process's place, so signals, output and exit status are its own."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from perwatt.engines.command import Command, parse_command
from perwatt.engines.pacing import why_not_paceable, with_pace
from perwatt.host.files import write_file
from perwatt.host.secrets import redact
from perwatt.knobs.values import pace
from perwatt.pace import file
from perwatt.records.errors import InputError
from perwatt.records.study import EngineKind
from perwatt.records.units import parse_seconds


def paced_command(
    words: Sequence[str], tpot: str, kind: EngineKind | None, *, fixed: bool, unstreamed: bool
) -> tuple[Command, str | None]:
    """With a warning where it had to be left as it was: a vLLM that can't be paced must still serve."""
    period_s = parse_seconds(pace(tpot, "perwatt pace"), "perwatt pace")
    if not words:
        raise InputError(f"Give the server's command after --: perwatt pace {tpot} -- vllm serve MODEL")
    command = parse_command(words, kind)
    if (reason := why_not_paceable(command)) is None:
        return with_pace(command, period_s, str(_kept_file().parent), fixed=fixed, unstreamed=unstreamed), None
    if command.spec.pacing is None:
        raise InputError(reason)
    return command, f"perwatt pace: off, serving at full speed. {reason}"


def _kept_file() -> Path:
    """Named for its text, so that a newer perwatt never changes it under a server or a container that restarts."""
    text = file.source()
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser().absolute()
    path = data / "perwatt" / f"pace-{hashlib.sha256(text.encode()).hexdigest()[:12]}" / file.NAME
    if not path.is_file():
        write_file(path, text)
    return path


def shown(command: Command) -> str:
    return redact(shlex.join(["env", *command.line]))


def become(command: Command) -> NoReturn:
    env = {name: value for name, value in (os.environ | command.env).items() if value is not None}
    try:
        os.execvpe(command.words[0], command.words, env)
    except OSError as error:
        raise InputError(f"Can't start `{command.words[0]}`: {error.strerror}.") from None
