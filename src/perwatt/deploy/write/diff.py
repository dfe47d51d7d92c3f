"""`changes.diff`, for `patch -p1` in the folder of the user's file."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

from perwatt.host.secret_shapes import REDACTED, Span, apart

CONTEXT_LINES = 3


def masked_lines(text: str, spans: Iterable[tuple[int, int]]) -> dict[str, str]:
    """Each line that has a part of a secret, and what may be shown of it."""
    pieces, at = [], 0
    for start, end, _ in apart([Span(*span, "") for span in spans]):
        pieces += [text[at:start], re.sub(r"\S.*", REDACTED, text[start:end])]
        at = end
    shown = "".join([*pieces, text[at:]])
    return {line: masked for line, masked in zip(text.split("\n"), shown.split("\n"), strict=True) if line != masked}


def diff_of(
    name: str, old: str, new: str, beside: Mapping[str, tuple[str | None, str]], masked: Mapping[str, str]
) -> tuple[str, bool]:
    """The diff with the most context that shows no secret, and whether it applies.

    It does not apply if a changed line holds a secret. `masked` comes from `masked_lines`. `beside` has the text of
    each other file before and after, and None for one that is new.
    """

    def shown(line: str) -> str:
        return line[0] + re.sub(r"[^\r\n\ufeff]+", lambda part: masked.get(part[0], part[0]), line[1:])

    added = [
        line
        for file, (before, after) in beside.items()
        for line in _lines("/dev/null" if before is None else f"a/{file}", f"b/{file}", before or "", after, 0)
    ]
    for context in reversed(range(CONTEXT_LINES + 1)):
        lines = [*_lines(f"a/{name}", f"b/{name}", old, new, context), *added]
        if (safe := list(map(shown, lines))) == lines:
            break
    return "".join(safe), safe == lines


def _lines(before: str, after: str, old: str, new: str, context: int) -> Iterator[str]:
    old_lines, new_lines = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    before, after = (f"{name}\t" if " " in name else name for name in (before, after))  # as git marks a name's end
    for line in difflib.unified_diff(old_lines, new_lines, before, after, n=context):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
