"""The secrets that are written out in a user's file, whichever service they belong to."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from perwatt.host.secret_shapes import is_secret_name, secret_spans
from perwatt.host.secrets import Secret, is_safe, split_secrets

_REFERENCE = re.compile(r"\$+(?:\w+|\(\w+\)|\{\w+(?::?\?[^{}]*|:?-)?\})")
_DEFAULT = re.compile(r"\$+\{\w+:?[-=]([^{}]+)\}")
_PAIR = re.compile(r"""([A-Za-z_][\w.-]*)["']?(?:=|: +)["']?([^\s"',]+)""")
_NAMES_A_SECRET = re.compile(r"secrets?|secret(Name|Key|Ref|KeyRef)|\w*Secrets?(Name)?|automountServiceAccountToken")


def secrets_in_yaml(data: Any, key: str = "") -> Iterator[str]:
    if isinstance(data, list) and key in ("command", "entrypoint", "args", "extraArgs", "test"):
        yield from secrets_in_words([word for item in data for word in _words(str(item))])
    elif isinstance(data, list):
        for item in data:
            yield from secrets_in_yaml(item, key)
    elif isinstance(data, dict):
        yield from _secrets_in_mapping(data, key)
    elif isinstance(data, str) and key in ("command", "entrypoint"):
        yield from secrets_in_words(_words(data))
    elif isinstance(data, str) and key == "environment":
        yield from secrets_in_variable(*data.partition("=")[::2])
    elif isinstance(data, str) and is_secret_name(key):
        yield from secrets_in_variable(key, data)


def _secrets_in_mapping(data: dict[str, Any], key: str) -> Iterator[str]:
    if data.get("kind") == "Secret":
        values = (str(value) for part in ("data", "stringData") for value in (data.get(part) or {}).values() if value)
        yield from (line.strip() for value in values for line in value.splitlines() if line.strip())
    elif key == "env" and "name" in data:
        yield from secrets_in_variable(data["name"], data.get("value"))
    else:
        for name, item in data.items():
            if key in ("environment", "configs") and isinstance(item, str):
                yield from secrets_in_variable(name, item)
            elif not _NAMES_A_SECRET.fullmatch(name):
                yield from secrets_in_yaml(item, name)


def secrets_in_variable(name: str, value: str | None) -> Iterator[str]:
    """A reference to a variable is no secret, but its default can be."""
    defaults = _DEFAULT.findall(value or "")
    for text in [*defaults, _DEFAULT.sub("$X", value or "")]:
        if not _REFERENCE.search(text) and not is_safe(name, text):
            yield from filter(None, map(str.strip, text.splitlines()))


def secrets_in_words(words: Sequence[str]) -> Iterator[str]:
    spelt = [_DEFAULT.sub(r"\1", word) for word in words]
    found = (piece.value for word in split_secrets(spelt) for piece in word if isinstance(piece, Secret))
    return (value for value in found if not _REFERENCE.search(value))


def secrets_in_lines(text: str) -> Iterator[str]:
    """Wherever they stand: in comments, in a ConfigMap's files and in keys that we don't know."""
    for line in _REFERENCE.sub("$X", _DEFAULT.sub(r"\1", text)).splitlines():
        found = [line[span.start : span.end] for span in secret_spans(line)]
        for name, value in _PAIR.findall(line):
            if is_secret_name(name) and not _NAMES_A_SECRET.fullmatch(name) and value[0] not in "|>{[&*#":
                found += secrets_in_variable(name, value)
        is_prose = line.lstrip().startswith("#")
        yield from (value for value in found if "$" not in value and not (is_prose and value.isalpha()))


def _words(text: str, depth: int = 2) -> list[str]:
    """Those within an `sh -c` block too."""
    if depth and " " in text.strip() and not text.lstrip().startswith("{"):
        with suppress(ValueError):
            return [part for word in shlex.split(text.replace("\\\n", " ")) for part in _words(word, depth - 1)]
        return text.split()
    return [text]
