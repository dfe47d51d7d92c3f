"""`serve.sh`, and the `router.yaml` that it starts: the user's own command with the winning settings."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from perwatt.engines.address import LOOPBACK, on_loopback, public_address
from perwatt.engines.command import Command, parse_command
from perwatt.engines.layout import needs_router, replica_commands
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, family, format_settings, restart_part
from perwatt.records.study import Study
from perwatt.router.config import router_yaml
from perwatt.system.secrets import REDACTED, redact, secrets_in

_ROUTER_PORT = 8100  # in front of a server that keeps its own port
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


def serving_files(study: Study, facts: RigFacts, settings: Settings) -> dict[str, str]:
    changes = " ".join(redact(format_settings(restart_part(settings)) if restart_part(settings) else "none").split())
    lines = [
        "#!/bin/sh",
        f"# Written by perwatt{', from a simulated study' * facts.simulated}. Changes to the command: {changes}",
    ]
    if facts.simulated and not study.engine.command:
        lines.append("# The model is named as the simulator was given it. vLLM needs its hub id or its folder.")
    lines += ["# The GPU settings are in gpu.sh. Run that first, as root."] * bool(family(settings, "gpu"))
    lines += ["set -eu", *['recipe=$(cd "$(dirname "$0")" && pwd)'] * needs_router(settings)]
    if study.engine.url:
        body, files = _running_server(study.engine.url, facts, settings)
    else:
        body, files = _own_engine(_baseline_command(study, facts), facts, settings)
    return {"serve.sh": "\n".join([*lines, *body]) + "\n", **files}


def _baseline_command(study: Study, facts: RigFacts) -> Command:
    if words := facts.command or study.engine.command:
        return parse_command(words, study.engine.kind)
    simulated = parse_command(("vllm", "serve", study.engine.model or "MODEL"))
    return simulated.with_settings({f"engine.{flag}": value for flag, value in facts.flags.items()})


def _running_server(url: str, facts: RigFacts, settings: Settings) -> tuple[list[str], dict[str, str]]:
    if not needs_router(settings):
        return [f"echo {shlex.quote(f'The server at {redact(url)} keeps its own command.')}"], {}
    config = router_yaml(settings, [re.sub(r"//[^/]*@", "//", url)], LOOPBACK, _ROUTER_PORT, engine=facts.engine)
    return [f"exec {_router()}"], {"router.yaml": config}


def _own_engine(command: Command, facts: RigFacts, settings: Settings) -> tuple[list[str], dict[str, str]]:
    # Cards that only a dcgm-exporter shows come after this host's own.
    own = [card for card in facts.cards if facts.simulated or card.host == facts.cards[0].host]
    replicas = replica_commands(command, settings, own)
    lines = [f"cd {shlex.quote(str(Path.cwd()))}"] if _names_relative_path(replicas[0]) else []
    if not needs_router(settings):
        return [*lines, f"exec {_shell_line(replicas[0])}"], {}
    host, named = public_address(command)
    port = named or command.spec.port
    ports = range(port + 1, port + 1 + len(replicas))
    lines.append(_SUPERVISE)
    for replica, own_port in zip(replicas, ports, strict=True):
        lines += [f"{_shell_line(_attached(on_loopback(replica, own_port)))} &", f"ready {own_port}", ""]
    config = router_yaml(settings, [f"http://{LOOPBACK}:{p}" for p in ports], host, port, engine=facts.engine)
    return [*lines, f"{_router()} &", _RUN_ROUTER], {"router.yaml": config}


def _router() -> str:
    return f'"${{PERWATT_PYTHON:-{_in_quotes(sys.executable)}}}" -m perwatt route "$recipe/router.yaml"'


def _in_quotes(text: str) -> str:
    return re.sub(r'([$`"\\}])', r"\\\1", text)


def _attached(command: Command) -> Command:
    """A container that ends with the script."""
    if command.docker is None:
        return command
    docker = command.docker.without("name", "restart", "rm", "detach", "interactive", "tty", "cidfile")
    return replace(command, docker=docker.with_option("rm"))


def _names_relative_path(command: Command) -> bool:
    words = [*command.words, *filter(None, command.env.values())]
    parts = [part for word in words for part in re.split("[=:]", word) if 0 < len(part) < 250]
    return any(not part.startswith("/") and Path(part).exists() for part in parts)


def _shell_line(command: Command) -> str:
    removed = [word for name, value in command.env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in command.env.items() if value is not None]
    words = _quoted([*["env"] * bool(command.env), *removed, *assigned, *command.words])
    return "".join(f" \\\n    {word}" if re.match("--?[a-zA-Z]", word) else f" {word}" for word in words).lstrip()


def _quoted(words: Sequence[str]) -> list[str]:
    """Each word for the shell, with a variable in place of each secret."""
    secrets = {position: (name, value) for position, name, value in secrets_in(words)}
    variables: dict[str, str] = {}
    quoted = []
    for position, word in enumerate(words):
        name, value = secrets.get(position, ("", ""))
        if not value and REDACTED not in redact(word):
            quoted.append(shlex.quote(word))
            continue
        # A secret inside a longer word, such as a URL with a password, takes the word with it.
        value = value or word
        variable = _variable_for(name)
        if variables.setdefault(variable, value) != value:
            variable = f"{variable}_{len(variables) + 1}"
            variables[variable] = value
        before = word.removesuffix(value)
        quoted.append(f'{shlex.quote(before) if before else ""}"${{{variable}:?}}"')
    return quoted


def _variable_for(name: str) -> str:
    plain = re.sub(r"\W", "_", name.lstrip("-")).upper()
    return {"API_KEY": "OPENAI_API_KEY", "HFT": "HF_TOKEN", "": "PERWATT_SECRET"}.get(plain, plain)
