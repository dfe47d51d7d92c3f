"""Opening a trace or a file of prompts, within limits."""

import codecs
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
_NOT_TEXT = "is not UTF-8 text. Save the file as plain text in UTF-8."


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


def read_data(path: str, max_mb: int) -> bytes:
    if Path(path).stat().st_size > max_mb << 20:
        raise InputError(f"{path} is larger than the limit of {max_mb} MB. Keep a part of it, as with `head`.")
    data = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in data:
        raise InputError(f"{path} {_NOT_TEXT}")
    if not data or data.isspace():
        raise InputError(f"{path} is empty.")
    return data


def lines_of(data: bytes, path: str) -> Iterator[str]:
    """Split as bytes, so that U+2028 and form feeds stay inside their line."""
    _check_rows(max(data.count(b"\n"), data.count(b"\r")) - 1, path)
    for number, line in enumerate(data.splitlines(keepends=True), 1):
        try:
            yield line.decode()
        except UnicodeDecodeError:
            raise InputError(f"{path}, line {number} {_NOT_TEXT}") from None


def is_json(data: bytes) -> bool:
    return bool(re.match(rb'\s*+(?:(?:#|//|```).*+\s*+)*+(\{\s*["}]|\[\s*[{\["\]])', data))


def is_remark(line: str) -> bool:
    """An empty line, a comment, or the fence around text that was pasted from a chat."""
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def json_rows(data: bytes, path: str) -> Iterator[tuple[str, Any]]:
    """The place and value of each line of JSON Lines, or of each item of a JSON list."""
    rows: Iterator[tuple[str, Any]]
    if re.match(rb"\s*(\[|\{\s*[\r\n])", data):
        whole = _decoded(data, path, list[msgspec.Raw] | dict[str, msgspec.Raw])
        items = whole if isinstance(whole, list) else [data]
        _check_rows(len(items), path)
        rows = ((f"item {number}", item) for number, item in enumerate(items, 1))
    else:
        lines = enumerate(lines_of(data, path), 1)
        rows = ((f"line {number}", line) for number, line in lines if not is_remark(line))
    return ((place, _decoded(row, f"{path}, {place}")) for place, row in rows)


def _decoded(data: Any, where: str, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise InputError(f"{where} nests too deeply to be a trace or prompts.") from None
    except UnicodeDecodeError:
        raise InputError(f"{where} {_NOT_TEXT}") from None
    except msgspec.DecodeError as error:
        if isinstance(data, bytes) and (at := re.search(r"byte (\d+)", str(error))):
            where += f", line {data.count(10, 0, int(at[1])) + 1}"
        raise InputError(f"{where}: {error}. It must be one JSON list, or one JSON value on each line.") from None


def _check_rows(count: int, path: str) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Keep a part of it, as with `head`.")


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u"))
