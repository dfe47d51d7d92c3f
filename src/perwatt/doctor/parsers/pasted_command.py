"""An engine's launch command: among pasted lines, or in a Compose file, Kubernetes manifest or systemd unit."""

import re
from contextlib import suppress
from pathlib import Path

from perwatt.doctor.launch import launch_of, launch_of_text
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.records.errors import InputError

_COMMAND = re.compile(
    r"(?:[^$#%❯]{0,100}[$%❯] +|\S{1,100}# +)?"
    r"((?:(?:\w+=\S*|sudo|exec|nohup) +){0,30}(?:perwatt pace (?:\S+ +){1,8}?-- +)?(?:\S{0,200}/)?"
    r"(?:(?:vllm|sglang) serve|llama-server|(?:docker|podman) run"
    r"|python[\d.]* -m (?:vllm\.entrypoints|sglang\.launch))\b.*)"
)
MOST_LINES = 500
_DEPLOYMENT = re.compile(
    r"""[\s{]*["']?(?:services|apiVersion|servingEngineSpec|containers|llm_configs)["']? *:"""
    r"|\[(?:Service|Container)\]|#!.*sh\b|#SBATCH"
)


def read_deployment(lines: list[str], path: Path, gathered: Gathered) -> bool:
    """Whether these lines are a deployment file that starts an engine."""
    if not any(map(_DEPLOYMENT.match, lines)):
        return False
    from perwatt.deploy.read.find import definitions_in

    found = definitions_in("".join(line for line in lines if not line.startswith("```")), path)
    gathered.broken = "it is not valid YAML, or starts no vLLM, SGLang or llama.cpp. `docker compose config` checks one"
    launches = {each.name: launch_of(each.line, here=False, secrets=each.secrets) for each in found}
    if len(launches) == 1:
        gathered.launches += launches.values()
    else:
        gathered.other_launches |= launches
    return bool(launches)


class PastedCommand(Reader):
    kind = "launch command"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._lines: list[str] = []

    def take(self, line: str) -> bool:
        if self._lines:
            self._lines.append(line)
        elif found := _COMMAND.fullmatch(line):
            self._lines.append(found[1])
        else:
            return False
        if not line.endswith("\\") or len(self._lines) > MOST_LINES:
            self.close()
        return True

    def close(self) -> None:
        text, self._lines = "\n".join(self._lines).rstrip("\\"), []
        with suppress(InputError):  # a container of something else, or a command that was cut
            if text:
                self.gathered.launches.append(launch_of_text(text, "The command", here=False))
