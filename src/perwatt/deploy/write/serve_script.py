"""`serve.sh`, and the `router.yaml` that it starts: the user's own command with the winning settings."""

import re
import shlex
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import replica_ports, router_file
from perwatt.engines.address import LOOPBACK, on_loopback
from perwatt.engines.command import Command
from perwatt.engines.pacing import RECIPE_FOLDER
from perwatt.host.secrets import Redactor, redact, redactor, secrets_of_command
from perwatt.pace.file import NAME as PACE_FILE
from perwatt.records.secret import Secret
from perwatt.records.settings import format_settings, format_value
from perwatt.records.study import Target
from perwatt.router.config import router_yaml

_ROUTER_PORT = 8100  # in front of a server that keeps its own port
_PYTHON = re.sub(r'([$`"\\}])', r"\\\1", sys.executable)
_ROUTER = f'"${{PERWATT_PYTHON:-{_PYTHON}}}" -m perwatt route "$recipe/router.yaml"'
_SUPERVISE = """\
command -v curl >/dev/null || { echo "This script needs curl." >&2; exit 1; }
started=
trap 'kill $started 2>/dev/null || true; wait' EXIT
trap 'exit 130' INT TERM HUP

# Replicas start one at a time: each sizes its KV cache by the memory that it finds free.
ready() {
    started="$started $!"
    until curl -fs --noproxy '*' -m 5 -o /dev/null "http://127.0.0.1:$1/health"; do
        kill -0 $! 2>/dev/null || { echo "The replica on port $1 did not start." >&2; exit 1; }
        sleep 0.5
    done
}
"""
_RUN_ROUTER = """\
started="$started $!"
trap 'kill $! 2>/dev/null && wait $!; exit 130' INT TERM HUP # The router drains before the replicas end.
wait $!"""


def serve_sh(deployment: Deployment, target: Target, unset: Collection[str] = ()) -> dict[str, str]:
    """`unset` are the variables of a deployment file that had no value, which its command names as `${NAME}`."""
    unchanged = "none" if deployment.pace_s is None else "the pace"
    changes = " ".join(redact(format_settings(deployment.changes) if deployment.changes else unchanged).split())
    origin = ", from a simulated study" if deployment.simulated else ""
    lines = ["#!/bin/sh", f"# Written by perwatt{origin}. Changes to the command: {changes}"]
    if deployment.simulated and not target.command:
        lines.append("# The model is named as the simulator was given it. vLLM needs its hub id or its folder.")
    if deployment.power_limit_w or deployment.clock_mhz:
        lines.append("# The GPU settings are in gpu.sh. Run that first, as root.")
    if deployment.pace_s is not None:
        pace = f"at {deployment.pace_s * 1000:g} ms a token" if deployment.pace_s else "where a request asks for it"
        lines.append(
            f"# Decoding is paced {pace}, by {PACE_FILE} in this folder. README.md says what else that changes."
        )
    lines.append("set -eu")
    if deployment.router is not None or deployment.files:
        lines.append('recipe=$(cd "$(dirname "$0")" && pwd)')
    secrets = redactor(
        [*target.secrets, *secrets_of_command(target.command)], map(format_value, deployment.changes.values())
    )
    body, files = _running_server(deployment, target.url) if target.url else _own_engine(deployment, unset, secrets)
    return {"serve.sh": "\n".join([*lines, *body]) + "\n", **files, **deployment.files}


def _running_server(deployment: Deployment, url: str) -> tuple[list[str], dict[str, str]]:
    if deployment.router is None:
        return [f"echo {shlex.quote(f'The server at {redact(url)} keeps its own command.')}"], {}
    config = router_yaml(deployment.router, [re.sub(r"//[^/]*@", "//", url)], LOOPBACK, _ROUTER_PORT, deployment.engine)
    return [f"exec {_ROUTER}"], {"router.yaml": config}


def _own_engine(deployment: Deployment, unset: Collection[str], secrets: Redactor) -> tuple[list[str], dict[str, str]]:
    first = deployment.replicas[0]
    lines = [f"cd {shlex.quote(str(Path.cwd()))}"] if names_relative_path(first) else []
    if deployment.router is None:
        return [*lines, f"exec {_shell_line(first, deployment, unset, secrets)}"], {}
    lines.append(_SUPERVISE)
    for port, command in zip(replica_ports(deployment), deployment.replicas, strict=True):
        replica = on_loopback(command, port)
        docker = replica.docker and replica.docker.unnamed().with_option("rm")  # A container ends with the script.
        lines += [f"{_shell_line(replace(replica, docker=docker), deployment, unset, secrets)} &", f"ready {port}", ""]
    return [*lines, f"{_ROUTER} &", _RUN_ROUTER], {"router.yaml": router_file(deployment)}


def names_relative_path(command: Command) -> bool:
    words = [*command.words, *filter(None, command.env.values())]
    parts = [part for word in words for part in re.split("[=:]", word) if 0 < len(part) < 250]
    return any(not part.startswith("/") and Path(part).exists() for part in parts)


def _shell_line(command: Command, deployment: Deployment, unset: Collection[str], secrets: Redactor) -> str:
    removed = [word for name, value in command.env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in command.env.items() if value is not None]
    given = ["env", *removed, *assigned, *command.words] if command.env else list(command.words)
    words = _quoted(given, unset, secrets)
    if deployment.files:
        words = [_in_recipe(word) or quoted for word, quoted in zip(given, words, strict=True)]
    return "".join(f" \\\n    {word}" if re.match("--?[a-zA-Z]", word) else f" {word}" for word in words).lstrip()


def _in_recipe(word: str) -> str | None:
    """A word that names the script's own folder, for the shell."""
    if word == f"PYTHONPATH={RECIPE_FOLDER}":
        return 'PYTHONPATH="$recipe${PYTHONPATH:+:$PYTHONPATH}"'
    match = re.fullmatch(rf"(PYTHONPATH=)?{re.escape(RECIPE_FOLDER)}([/:].*)", word, re.S)
    return match and f'{match[1] or ""}"$recipe"{shlex.quote(match[2])}'


def _quoted(words: Sequence[str], unset: Collection[str], secrets: Redactor) -> list[str]:
    """Each word for the shell, with a variable in place of each secret, and of each that is `unset`."""
    references = {f"${{{name}}}": name for name in unset}

    def quoted(piece: str | Secret) -> str:
        if isinstance(piece, Secret):
            return f'"${{{piece.variable}:?}}"'
        parts = filter(None, re.split(r"(\$\{\w+\})", piece)) if any(each in piece for each in references) else [piece]
        return "".join(f'"${{{references[p]}:?}}"' if p in references else shlex.quote(p) for p in parts)

    return ["".join(map(quoted, pieces)) for pieces in secrets.split(words)]
