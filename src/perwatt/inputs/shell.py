"""A command that was pasted as one string, read as a shell would read it."""

import os
import re
import shlex

from perwatt.records.errors import InputError

_QUOTED_OR_VARIABLE = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\$\{?\w+\}?""")
_VARIABLE = re.compile(r"(?<!\\)\$(?:(\w+)|\{(\w+)\})")
_OPERATOR = re.compile(r"[|;&]{1,2}|[\d&]?>.*|<.*")


def split_command(text: str, place: str, *, expand: bool = True) -> tuple[str, ...]:
    """Its words, with line continuations joined and, unless told not to, `~` and `$NAME` expanded."""

    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in os.environ:
            raise InputError(f"{place} uses ${name}, which is not set.")
        return os.environ[name]

    def part(match: re.Match[str]) -> str:
        if match[0].startswith("$"):
            return _VARIABLE.sub(lambda found: shlex.quote(variable(found)), match[0])
        if match[0].startswith('"'):
            return _VARIABLE.sub(lambda found: re.sub(r'(["\\])', r"\\\1", variable(found)), match[0])
        return match[0]

    text = re.sub(r"\\\r?\n|\s\\(?=\s)", " ", text).strip().removeprefix("$ ")
    unquoted = re.sub(r"""'[^']*'|"(?:[^"\\]|\\.)*\"""", "_", text)
    if operator := next(filter(_OPERATOR.fullmatch, unquoted.split()), None) or ("$(" in unquoted and "$("):
        raise InputError(f'{place} holds "{operator}", which needs a shell. Give only the engine\'s own command.')
    try:
        words = shlex.split(_QUOTED_OR_VARIABLE.sub(part, text) if expand else text)
    except ValueError as error:
        raise InputError(f"{place}: {error}.") from None
    return tuple(os.path.expanduser(word) if expand else word for word in words)  # noqa: PTH111 (Path would tidy "a//b")
