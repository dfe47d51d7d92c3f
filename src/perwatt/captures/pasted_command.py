"""An engine's launch command among pasted lines."""

import re
from contextlib import suppress

from perwatt.captures.gathered import Gathered, Reader
from perwatt.captures.launch import launch_of_text
from perwatt.records.errors import InputError

_COMMAND = re.compile(
    r"(?:[^$#%❯]{0,100}[$%❯] +|\S{1,100}# +)?"
    r"((?:(?:\w+=\S*|sudo|exec|nohup) +){0,30}(?:\S{0,200}/)?"
    r"(?:vllm serve|llama-server|(?:docker|podman) run|python[\d.]* -m (?:vllm\.entrypoints|sglang\.launch))\b.*)"
)
MOST_LINES = 500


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
