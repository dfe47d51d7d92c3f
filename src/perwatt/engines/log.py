"""The log of one start: written without secrets, and searched for the cause of a failure."""

import re
import threading
import time
from collections import deque
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from perwatt.host.files import hand_over, make_folder
from perwatt.host.secrets import Redactor

KEPT_LINES = 2000
_LONGEST_LINE = 1 << 16
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"^(\([\w -]+ pid=\d+\) )?((ERROR|CRITICAL) [\d: -]+\[[^\]]*\] |\[[\d: -]+[\w ]*\] |[\d.]+ E )?(\[rank\d+\]: )?"
)
_HARMLESS = re.compile(r"\b(WARNING|INFO|DEBUG)\b|^[\d.]+ [IWD] ")
# The most specific pattern comes first. The earliest matching line wins, since later errors follow from it.
_CAUSES = [
    re.compile(r"^docker: (Cannot connect to .+)"),
    re.compile(r"^[\w .-]+: error: (.+)"),
    re.compile(r"^\s*Value error, (.+?)(?: \[type=.*)?$"),
    re.compile(r"^(?!.*\b[Ss]ee .*above)((?:\w+\.)*\w*(?:Error|Exception): .+)"),
    re.compile(r"(.*\b(?:out of memory|GGML_ASSERT|Segmentation fault)\b.*)", re.I),
    re.compile(r"(.*\b(?:error|failed|fatal)\b.*)", re.I),
]


class EngineLog:
    def __init__(self, path: Path, redactor: Redactor) -> None:
        self.path, self._redactor = path, redactor
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)
        self.last_output_s = time.monotonic()
        self._readers: list[threading.Thread] = []
        make_folder(path.parent)
        path.touch()
        hand_over(path)

    def follow(self, pipe: BufferedReader) -> None:
        self._readers.append(threading.Thread(target=self._copy, args=(pipe,), daemon=True))
        self._readers[-1].start()

    def _copy(self, pipe: BufferedReader) -> None:
        rest = b""
        with pipe:
            while chunk := pipe.read1():
                self.last_output_s = time.monotonic()
                # A secret is hidden only if it is seen whole, so text is held back to the end of a line or a word.
                rest += chunk
                cut = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
                if len(rest) - cut > _LONGEST_LINE:
                    cut = rest.rfind(b" ") + 1 or len(rest)
                self.write(rest[:cut].decode(errors="replace"))
                rest = rest[cut:]
        self.write(rest.decode(errors="replace"))

    def write(self, text: str) -> None:
        lines = self._redactor.quotation(_COLOUR.sub("", text)).splitlines()
        self.lines.extend(line[:2000] for line in lines)
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:  # A full disk must not block the engine.
            file.writelines(f"{line}\n" for line in lines)

    def wait_for_end(self, timeout_s: float = 2.0) -> None:
        for reader in self._readers:
            reader.join(timeout_s)


def cause_in(lines: list[str]) -> str | None:
    """The line that best explains why the engine failed, or else the last line."""
    suspects = [_PREFIX.sub("", line) for line in lines if not _HARMLESS.search(line[:80])]
    for pattern in _CAUSES:
        for line in suspects:
            if match := pattern.search(line):
                return match[1].strip()[:400]
    return next((f'its last line was "{line.strip()[:200]}"' for line in reversed(lines) if line.strip()), None)
