"""Opening a trace or a file of prompts, within limits."""

import functools
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from perwatt.records.errors import InputError

T = TypeVar("T")
MAX_ROWS = 2_000_000


def once_per_version(read: Callable[[str], T]) -> Callable[[str], T]:
    """Every run of a study asks for the same file, so it is read again only when it has changed."""
    cached = functools.lru_cache(maxsize=32)(lambda path, _: read(path))

    def read_once(path: str) -> T:
        try:
            facts = Path(path).stat()
            if not stat.S_ISREG(facts.st_mode):
                raise InputError(f"{path} is not a plain file. Each run reads it anew, so save it as one.")
            return cached(path, (facts.st_ino, facts.st_mtime_ns, facts.st_size))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from None

    return read_once


def read_text(path: str, max_mb: int) -> str:
    if Path(path).stat().st_size > max_mb << 20:
        raise InputError(f"{path} is larger than the limit of {max_mb} MB. Keep a part of it, as with `head`.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as plain text in UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save the file as plain text in UTF-8.")
    if text.count("\n") > MAX_ROWS * 10:
        raise too_many_rows(path)
    return text


def too_many_rows(path: str) -> InputError:
    return InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Keep a part of it, as with `head`.")


def lines_of(text: str) -> Iterator[str]:
    """Unlike `splitlines`, this makes no second copy, and leaves U+2028 and form feeds inside their line."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\["\]])', text))


def json_rows(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """The place and value of each line of JSON Lines, or of each item of a JSON list."""
    try:
        whole = msgspec.json.decode(text)
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be a trace or prompts.") from None
    except msgspec.DecodeError as error:
        first = next(line for line in lines_of(text) if line.strip()).strip()
        if first in ("[", "{") or not first.endswith(("}", "]", '"')):
            raise InputError(f"{path}{_line_of(error, text)}: {error}.") from None
        yield from _json_lines(text, path)
    else:
        yield from ((f"item {n}", row) for n, row in enumerate(whole if isinstance(whole, list) else [whole], 1))


def _json_lines(text: str, path: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines_of(text), 1):
        if line.strip():
            try:
                yield f"line {number}", msgspec.json.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: {error}. Each line must be one whole JSON value.") from None


def _line_of(error: Exception, text: str) -> str:
    at = re.search(r"byte (\d+)", str(error))
    return f", line {text.encode()[: int(at[1])].count(10) + 1}" if at else ""


def plain_name(name: object) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[^a-z0-9]", "", str(name).lower().replace("µ", "u"))
