"""Lines of an engine's log that name a cause: a slow kernel, a hidden limit, a cut prompt or a stalled worker."""

import re

from perwatt.doctor.evidence import Launch, Sign
from perwatt.doctor.parsers.gathered import Gathered, Reader

LONGEST_LINE = 5000
# The first group of each pattern is what a finding quotes.
_SIGNS: dict[Sign, re.Pattern[str]] = {
    "forced-kernel": re.compile(r"can run with \w*marlin, however you specified quantization=(\w{1,20})"),
    "no-native-fp8": re.compile(r"does not have native support for (FP[48]) computation"),
    "mamba-cache": re.compile(r"max_running_requests is capped to (\d{1,9}) by the mamba"),
    "cut-prompt": re.compile(r'truncating input prompt"? limit=(\d{1,9})'),
}
_STALLED = re.compile(r"No available (?:shared memory broadcast )?block found in 60 second")
_MINUTE = re.compile(r"\d\d:\d\d(?=:\d\d)")
_PROGRESS = re.compile(
    r"torch\.compile (?:takes|took)|Graph capturing finished|Loading weights took|Model loading took|KV cache size"
)
_OLLAMA_CONFIG = re.compile(r'msg="server config".*OLLAMA_')


class KnownLines(Reader):
    kind = "engine log"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._stalled_minutes: set[str] = set()  # Every rank reports each minute of waiting.
        self._signs_of_life = 0

    def take(self, line: str) -> bool:
        line = line[:LONGEST_LINE]
        if _STALLED.search(line):
            self._forget_if_alive()
            minute = _MINUTE.search(line)
            self._stalled_minutes.add(minute[0] if minute else str(len(self._stalled_minutes)))
            return True
        if self._stalled_minutes and _PROGRESS.search(line):
            self._stalled_minutes.clear()
        if _OLLAMA_CONFIG.search(line):
            variables = Launch.telling(dict(re.findall(r"\b(OLLAMA_\w+):([^\s\]]*)", line)))
            self.gathered.launches.append(Launch(is_ollama=True, variables=variables, started=True))
            return True
        for sign, pattern in _SIGNS.items():
            if found := pattern.search(line):
                self.gathered.signs[sign] = found[1]
                return True
        return False

    def _forget_if_alive(self) -> None:
        if self._signs_of_life != self.gathered.signs_of_life:
            self._signs_of_life = self.gathered.signs_of_life
            self._stalled_minutes.clear()

    def close(self) -> None:
        self._forget_if_alive()
        if self._stalled_minutes:
            self.gathered.signs["stalled-workers"] = str(len(self._stalled_minutes))
