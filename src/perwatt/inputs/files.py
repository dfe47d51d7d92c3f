"""Opening a large text or JSON file, such as a trace or a file of prompts, within limits."""

import codecs
import csv
import functools
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec

from perwatt.records.errors import InputError

T = TypeVar("T")
MAX_DOCUMENT_MB = 1024  # One JSON value is read whole. The usual ShareGPT file has 640.
MAX_CELL_MB = 64  # a prompt of ten million tokens
_JSON = re.compile(rb'\s*+(?:(?:#|//|```).*+\s*+)*+(\{\s*["}]|\[\s*[{\["\]])')
_WHOLE_JSON = re.compile(r"\s*(\[|\{\s*[\r\n])")
_PAGE_KEYS = frozenset(("data", "rows", "items", "results", "records", "logs", "entries", "requests", "prompts"))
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


@contextmanager
def opened(path: str, max_mb: int, max_rows: int, errors: str = "strict") -> Iterator[tuple[TextIO, bool]]:
    """The file, and whether it holds JSON. Its lines end only at CR and LF, so U+2028 stays inside one."""
    if Path(path).stat().st_size > max_mb << 20:
        raise InputError(f"{path} is larger than the limit of {max_mb:,} MB. Keep a part of it, as with `head`.")
    is_json = bool(_JSON.match(_checked_start(path, max_rows)))
    earlier_limit = csv.field_size_limit(MAX_CELL_MB << 20)  # A column that we don't read may hold whole prompts.
    try:
        with Path(path).open(encoding="utf-8-sig", errors=errors, newline="") as file:
            yield file, is_json
    except UnicodeDecodeError:
        raise InputError(f"{path} {_NOT_TEXT}") from None
    except csv.Error:
        raise InputError(f"{path} has a cell above the limit of {MAX_CELL_MB} MB. Is a quote left open?") from None
    finally:
        csv.field_size_limit(earlier_limit)


def _checked_start(path: str, max_rows: int) -> bytes:
    """Check the limits before any parsing, which is a hundred times slower. Returns the first megabyte."""
    feeds = returns = unbroken = 0
    with Path(path).open("rb") as file:
        block = start = file.read(1 << 20).removeprefix(codecs.BOM_UTF8)
        if not start.strip():
            raise InputError(f"{path} is empty.")
        while block:
            before, feeds, returns = feeds + returns, feeds + block.count(b"\n"), returns + block.count(b"\r")
            unbroken = 0 if feeds + returns > before else unbroken + len(block)
            if b"\0" in block:
                raise InputError(f"{path} {_NOT_TEXT}")
            if max(feeds, returns) - 1 > max_rows and not _WHOLE_JSON.match(start.decode(errors="replace")):
                raise InputError(f"{path} has more than the limit of {max_rows:,} rows. Keep a part, as with `head`.")
            if unbroken > MAX_DOCUMENT_MB << 20:
                raise InputError(f"{path} has a line above the limit of {MAX_DOCUMENT_MB:,} MB.")
            block = file.read(1 << 20)
    return start


def is_remark(line: str) -> bool:
    """An empty line, a comment, or the fence around text that was pasted from a chat."""
    return not (text := line.lstrip()) or text.startswith(("#", "//", "```"))


def json_values(file: TextIO, path: str) -> tuple[str, Iterator[tuple[int, Any]]]:
    """Returns "line" for JSON Lines or "item" for a JSON list, and then each value with its number."""
    is_whole = _WHOLE_JSON.match(file.read(1 << 16))
    file.seek(0)
    if not is_whole:
        return "line", _json_lines(file, path)
    if Path(path).stat().st_size > MAX_DOCUMENT_MB << 20:
        raise InputError(f"{path} is one JSON value, above the limit of {MAX_DOCUMENT_MB:,} MB. Write one row a line.")
    data = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    whole = _decoded(data, path, list[msgspec.Raw] | dict[str, msgspec.Raw])
    items = enumerate(whole if isinstance(whole, list) else [data], 1)
    return "item", ((number, _decoded(item, f"{path}, item {number}")) for number, item in items)


def _json_lines(file: TextIO, path: str) -> Iterator[tuple[int, Any]]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(file, 1):
        try:
            yield number, decode(line)
        except (msgspec.DecodeError, RecursionError):
            if not is_remark(line):
                _decoded(line, f"{path}, line {number}")


def rows_of_page(value: dict[str, Any]) -> list[Any] | None:
    """The rows of an object such as `{"page": 1, "data": [...]}`, or None if it is no such page."""
    if _PAGE_KEYS.isdisjoint(value):
        return None
    inner = (value[key] for key in value if key in _PAGE_KEYS)
    return next(([rows] if isinstance(rows, dict) else rows for rows in inner if isinstance(rows, list | dict)), None)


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


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u"))
