"""HTTP/1.1 messages as bytes. httptools parses each one and the router frames it anew, so no framing is passed on."""

from dataclasses import dataclass
from http import HTTPStatus

import msgspec

from perwatt.net.connection import Headers

LAST_CHUNK = b"0\r\n\r\n"
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    headers: Headers
    named: dict[bytes, bytes]  # the same headers, by lower-case name
    body: bytes | bytearray
    takes_chunks: bool  # HTTP/1.0 does not
    keep_alive: bool
    peer: bytes = b""


class Refusal(Exception):
    """A reply of the router's own, in the shape of OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message

    def reply(self) -> tuple[int, Headers, bytes]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        error = {"message": self.message, "type": "server_error" if self.status >= 500 else kind, "param": None}
        wait = [(b"Retry-After", b"1")] if self.status in (429, 503) else []
        body = msgspec.json.encode({"error": error | {"code": self.code}})
        return self.status, [(b"Content-Type", b"application/json"), *wait], body


def end_to_end(headers: Headers, without: tuple[bytes, ...] = ()) -> Headers:
    """The headers that a proxy passes on: all but those that describe one connection."""
    named = {
        word.strip() for name, value in headers if name.lower() == b"connection" for word in value.lower().split(b",")
    }
    dropped = _HOP_BY_HOP.union(named, without)
    return [header for header in headers if header[0].lower() not in dropped]


def head(first_line: bytes, headers: Headers) -> bytes:
    return b"%b\r\n%b\r\n" % (first_line, b"".join([b"%b: %b\r\n" % header for header in headers]))


def status_line(status: int, reason: bytes | None = None) -> bytes:
    return b"HTTP/1.1 %d %b" % (status, HTTPStatus(status).phrase.encode() if reason is None else reason)
