"""`changes.diff`, for `patch -p1` in the folder of the user's file."""

import difflib
import re
from collections.abc import Collection, Iterator

from perwatt.host.secret_shapes import REDACTED
from perwatt.pace.file import source

CONTEXT_LINES = 3


def diff_of(name: str, old: str, new: str, beside: dict[str, str], secrets: Collection[str]) -> tuple[str, bool]:
    """It has as much context as shows no secret. It no longer applies if a changed line had to lose one."""
    added = [line for file, text in beside.items() for line in _lines("/dev/null", f"b/{file}", "", text, 0)]
    for context in reversed(range(CONTEXT_LINES + 1)):
        lines = [*_lines(f"a/{name}", f"b/{name}", old, new, context), *added]
        if (safe := list(_hiding(lines, secrets))) == lines:
            break
    return "".join(safe), safe == lines


def shows_any(text: str, secrets: Collection[str]) -> bool:
    lines = [f"+{line}" for line in text.splitlines()]
    return list(_hiding(lines, secrets)) != lines


def _hiding(lines: list[str], secrets: Collection[str]) -> Iterator[str]:
    # A password can be a common word, which the pacing file or a file's name may have by chance.
    ours = {line.strip() for line in source().splitlines()}
    pattern = re.compile("|".join(rf"(?<!\w){re.escape(one)}(?!\w)" for one in sorted(secrets, key=len, reverse=True)))
    for line in lines:
        harmless = not secrets or line.startswith(("--- a/", "+++ b/", "@@ ")) or line[1:].strip() in ours
        yield line if harmless else pattern.sub(REDACTED, line)


def _lines(before: str, after: str, old: str, new: str, context: int) -> Iterator[str]:
    old_lines, new_lines = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    before, after = (f"{name}\t" if " " in name else name for name in (before, after))  # as git marks a name's end
    for line in difflib.unified_diff(old_lines, new_lines, before, after, n=context):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
