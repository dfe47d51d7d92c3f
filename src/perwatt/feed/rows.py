"""The input: lines of OpenAI's Batch format, or plain prompts or messages, each turned into a request."""

import codecs
import io
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from perwatt.records.errors import InputError
from perwatt.router.requests import runs_the_model

MAX_LINE_BYTES = 32 << 20
READ_BYTES = 1 << 17
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NULL = msgspec.Raw(b"null")
_PATH = re.compile(r"(/[\w-]+)+/?", re.ASCII)

Line = tuple[int, bytes | None]  # its number, and its text unless that is beyond the limit


@dataclass(frozen=True, slots=True)
class Defaults:
    """For what a row leaves out."""

    model: str | None = None
    max_tokens: int | None = None
    chat: bool = False  # a plain prompt goes as a user's message
    text: bool = False  # each line is a prompt, not JSON


@dataclass(slots=True)
class Row:
    number: int
    custom_id: str
    checksum: int  # of its line
    path: str = ""
    body: bytes = b""
    model: str | None = None  # where it names one itself
    fault: str | None = None


def read_lines(descriptor: int, name: str) -> Iterator[list[Line]]:
    """The lines that are not blank, a few at a time, and from a pipe as soon as they are whole."""
    number, size = 0, 0
    begun: list[bytes] = []
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        try:
            data = os.read(descriptor, READ_BYTES)
        except OSError as error:
            raise InputError(f"Can't read {name}: {error.strerror}.") from None
        # Latin-1 keeps every byte as it is, so that a line which is not UTF-8 spoils only itself.
        *ends, rest = newlines.decode((data or b"\n").decode("latin-1")).encode("latin-1").split(b"\n")
        lines: list[Line] = []
        for end in ends:
            number += 1
            text = b"".join([*begun, end]).removeprefix(codecs.BOM_UTF8).strip()
            if size + len(end) > MAX_LINE_BYTES:
                lines.append((number, None))
            elif text:
                lines.append((number, text))
            begun, size = [], 0
        size += len(rest)
        begun = [*begun, rest] if size <= MAX_LINE_BYTES else []
        if lines:
            yield lines
        if not data:
            return


def row_of(line: Line, defaults: Defaults) -> Row:
    number, text = line
    row = Row(number, f"line-{number}", zlib.crc32(text or b""))
    try:
        if text is None:
            raise ValueError(f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        fields = _fields_of(text, defaults)
        row.custom_id = _take_id(fields) or row.custom_id
        row.path, body = _batch_request(fields) if "body" in fields else _plain_request(fields, defaults)
        row.model = _model_in(body)
        row.body = _completed(row.path, body, defaults)
    except UnicodeDecodeError:
        row.fault = f"Line {number}: it is not UTF-8."
    except RecursionError:
        row.fault = f"Line {number}: it nests too deeply."
    except ValueError as error:
        row.fault = f"Line {number}: {error}."
    return row


def _fields_of(text: bytes, defaults: Defaults) -> dict[str, Any]:
    decoded = text.decode()
    if "\0" in decoded:  # as in UTF-16
        raise ValueError("it is not UTF-8")
    if defaults.text:
        return {"prompt": decoded}
    if text.startswith(b'"'):
        return {"prompt": msgspec.json.decode(text, type=str)}
    if not text.startswith(b"{"):
        raise ValueError("it is no JSON object. Write one on each line, with no list, comment or fence around them")
    # A table saved as JSON Lines has every column in every row.
    return {name: value for name, value in decode_fields(text).items() if value != _NULL}


def _take_id(fields: dict[str, Any]) -> str | None:
    for name in ("custom_id", "id"):
        if name in fields and (value := msgspec.json.decode(fields.pop(name))) != "":
            value = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            if type(value) not in (str, int):
                raise ValueError(f'"{name}" must be text or a whole number')
            return str(value)
    return None


def _batch_request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if not bytes(fields["body"]).startswith(b"{"):
        raise ValueError('"body" must be an object')
    body = decode_fields(fields["body"])
    if "method" in fields and (method := str(msgspec.json.decode(fields["method"]))).strip().upper() != "POST":
        raise ValueError(f'"method" must be POST, not {method[:20]!r}')
    path = msgspec.json.decode(fields["url"]) if "url" in fields else _path_for(body)
    # A file of data must not be able to reach another host, nor /sleep or the like on this one.
    if not (isinstance(path, str) and _PATH.fullmatch(path) and runs_the_model(b"POST", path.encode())):
        raise ValueError(f'"url" must be the path of a model\'s endpoint, such as {CHAT}')
    return path, body


def _plain_request(fields: dict[str, Any], defaults: Defaults) -> tuple[str, dict[str, Any]]:
    if defaults.chat and "prompt" in fields and "messages" not in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    return _path_for(fields), fields


def _model_in(body: dict[str, Any]) -> str | None:
    model = msgspec.json.decode(body.get("model", _NULL))
    return model if isinstance(model, str) else None


def _path_for(body: dict[str, Any]) -> str:
    for name, path in (("messages", CHAT), ("prompt", COMPLETIONS), ("input", EMBEDDINGS)):
        if name in body:
            return path
    raise ValueError('it needs a value for one of "body", "messages", "prompt" and "input"')


def _completed(path: str, body: dict[str, Any], defaults: Defaults) -> bytes:
    body.pop("stream", None)  # a row of the output holds one whole reply
    body.pop("stream_options", None)
    if defaults.model:
        body.setdefault("model", defaults.model)
    if defaults.max_tokens and path in (CHAT, COMPLETIONS) and "max_completion_tokens" not in body:
        body.setdefault("max_tokens", defaults.max_tokens)
    return msgspec.json.encode(body)
