"""Finding secrets in commands, text and records, so that none is written."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

REDACTED = "<redacted>"
# A shorter value, such as the customary key `EMPTY` or `x`, is hidden only beside its name: it may be a common word.
MIN_LENGTH = 6

_NAME = r"(?:api[-_]?keys?|(?<![a-z])token|secret(?:[-_](?:access[-_])?key)?|password|authorization|cookie)"
_SECRET_NAME = re.compile(rf"{_NAME}$", re.I)
_NOT_SECRET = re.compile(r"(per|output|total|first|last|eos|bos|pad|unk|sep|eot|eom|eog|lf|mask|stop)[-_ ]token$", re.I)
_IN_TEXT = [
    re.compile(r"(?P<keep>\bBearer\s+)(?!\$)[\w.~+/=-]{6,}", re.I),
    re.compile(r"(?P<keep>://)[^/\s:@]+:[^/\s@]+(?=@)"),
    re.compile(r"""(?P<keep>[?&](?:[\w-]{0,30}[-_])?(?:key|token|secret|sig|signature)=)(?!\$)[^\s&#'"]+""", re.I),
    re.compile(
        r"""(?P<keep>(?:api[-_]?keys?|hf[-_]token|password)['"]?\s*[=:]\s*\[?['"]?)(?!None\b|\$)[^\s'",&\])]+""", re.I
    ),
    re.compile(r"(?P<keep>--(?:api[-_]key|hf[-_]token)\s+)(?![-$\"'])[^\s]+"),
    re.compile(r"(?P<keep>\b)(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,})"),
]
_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    """For a flag, a variable or a header: `--api-key` and `HF_TOKEN` are secret, `--max-num-batched-tokens` is not."""
    return name == "-hft" or (bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.search(name))


def secrets_in(command: Sequence[str]) -> list[tuple[int, str, str]]:
    """The position, name and value of each secret in `--api-key A B`, `--api-key=A` or `HF_TOKEN=A`."""
    found, flag = [], None
    for position, word in enumerate(command):
        name, equals, value = re.sub(r"^(--env=|-e=?)(?=\w+=)", "", word).partition("=")
        if flag and not word.startswith("-"):
            found.append((position, flag, word))
            flag = flag if "api" in flag.lower() else None  # After any other, the next word is the model or the image.
        elif equals and value and is_secret_name(name):
            found.append((position, name, value))
        if word.startswith("-"):
            flag = word if is_secret_name(word) and not equals else None
    return found


def remember(values: Iterable[str]) -> None:
    """Hide these wherever they turn up from now on."""
    _known.update(part for value in values for part in (value, *value.split(",")) if len(part) >= MIN_LENGTH)


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\g<keep>{REDACTED}", text)
    return text


def redact_command(command: Sequence[str]) -> tuple[str, ...]:
    words = list(command)
    for position, _, value in secrets_in(command):
        words[position] = words[position].removesuffix(value) + REDACTED
    return tuple(map(redact, words))


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of a record, or of plain data, that is safe to write."""
    match value:
        case str():
            return REDACTED if is_secret_name(name) else redact(value)
        case msgspec.Struct():
            # Bulk samples are marked gc=False and hold numbers, and at most an error's text.
            names = value.__struct_fields__ if value.__struct_config__.gc else ("error",)
            changed = {n: without_secrets(v, n) for n in names if (v := getattr(value, n, None))}
            return replace(value, **changed) if changed else value
        case dict():
            return {key: without_secrets(item, str(key)) for key, item in value.items()}
        case list() | tuple():
            items = redact_command(value) if name == "command" else (without_secrets(item, name) for item in value)
            return type(value)(items)
    return value


remember(value for name, value in os.environ.items() if is_secret_name(name))
