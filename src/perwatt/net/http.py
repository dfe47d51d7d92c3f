"""Addresses, and requests whose reply is read whole. No redirect is followed and no proxy is used."""

import asyncio
import base64
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from time import monotonic
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from perwatt.host.secrets import redact
from perwatt.net.connection import Call, Connection, Pool
from perwatt.net.loop import run_to_end
from perwatt.net.url import parse_url
from perwatt.records.errors import InputError, PerwattError

MAX_BODY_BYTES = 64 << 20
UNREACHABLE, NO_REPLY = -1, 0  # stand in for a status: the request was never sent, or got no reply


class Unreachable(PerwattError):
    """Nothing answers at the address, or not yet."""


class Address(Struct, frozen=True, kw_only=True):
    secure: bool
    host: str
    port: int
    root: str  # the path above /v1
    query: str
    headers: dict[str, str]  # sent with every request

    def target(self, path: str) -> str:
        return f"{self.root}{path}{self.query}"

    def head(self, path: str, body: bytes) -> bytes:
        """The request line and headers of a GET, or of a POST if there is a body."""
        sized = {"Content-Type": "application/json", "Content-Length": str(len(body))} if body else {}
        lines = "".join([f"{name}: {value}\r\n" for name, value in (self.headers | sized).items()])
        return f"{'POST' if body else 'GET'} {self.target(path)} HTTP/1.1\r\n{lines}\r\n".encode()


def server_root(path: str) -> str:
    """A URL's path without the `/v1` or the endpoint that people paste with it."""
    return re.sub(r"(/v1(/chat/completions|/completions|/models)?|/metrics)?/*$", "", path, count=1)


def address_of(url: str, api_key: str | None = None) -> Address:
    """The URL may lack its scheme, and may end in /v1 or in an endpoint."""
    if (parsed := parse_url(url)) is None:
        raise InputError(f'"{redact(url)}" is not the URL of a server. Write it like http://localhost:8000.')
    parts, headers = parsed.parts, {"Host": parsed.authority, "User-Agent": "perwatt"}
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    elif api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("The API key holds a character that no header can carry. Check OPENAI_API_KEY.")
        headers["Authorization"] = f"Bearer {api_key}"
    return Address(
        secure=parsed.secure,
        host=parsed.host,
        port=parsed.port,
        root=quote(server_root(parts.path), safe="/%:@"),
        query=f"?{quote(parts.query, safe='=&%+')}" if parts.query else "",
        headers=headers,
    )


class WholeCall(Call):
    """A request that is sent on creation. When `ended` is called, it holds a status and a body, or a fault."""

    def __init__(self, pool: Pool, head: bytes, body: bytes, ended: Callable[["WholeCall"], None]) -> None:
        self.began_s, self._ended = monotonic(), ended
        self.status, self.fault, self.body = NO_REPLY, "", bytearray()
        self.error: OSError | None = None
        super().__init__(pool, head, body)

    def relay(self, connection: Connection, data: bytes, *, complete: bool) -> None:
        self.body += data
        if complete:
            self.status, self.headers, self.connection = connection.status, connection.named, None
            self._end()
        elif len(self.body) > MAX_BODY_BYTES:
            self.broke(f"sent more than the limit of {MAX_BODY_BYTES >> 20} MB")

    def unreachable(self, error: OSError) -> None:
        self.status, self.fault, self.error = UNREACHABLE, why_unreachable(error), error
        self._end()

    def broke(self, how: str) -> None:
        self.fault = f"the server {how}"
        self._end()

    def _end(self) -> None:
        self.close()
        self._ended(self)


def why_unreachable(error: OSError) -> str:
    return "nothing listens there" if isinstance(error, ConnectionRefusedError) else str(error) or "it does not answer"


def is_server_error(status: int) -> bool:
    """501 only says that the server has no such endpoint."""
    return status >= 500 and status != 501


async def fetch(
    address: Address, path: str, body: bytes = b"", *, timeout_s: float, pool: Pool | None = None
) -> WholeCall:
    """Raises TimeoutError. Without a pool, the request opens its own connection."""
    ended = asyncio.Event()
    with ExitStack() as stack:
        if pool is None:
            pool = stack.enter_context(closing(Pool(address.host, address.port, secure=address.secure)))
            pool.connect_timeout_s = None
        request = stack.enter_context(closing(WholeCall(pool, address.head(path, body), body, lambda _: ended.set())))
        async with asyncio.timeout(timeout_s):
            await ended.wait()
    return request


def call(address: Address, path: str, body: Any = None, *, timeout_s: float = 10.0) -> tuple[int, bytes]:
    """GET, or POST where there is a body, and wait. Returns the status and the reply."""
    try:
        reply = run_to_end(
            fetch(address, path, b"" if body is None else msgspec.json.encode(body), timeout_s=timeout_s)
        )
        if not reply.fault:
            return reply.status, bytes(reply.body)
        cause = (reply.error and reply.error.strerror) or reply.fault
    except OSError as error:
        cause = error.strerror or "timed out"
    raise Unreachable(f"No answer from {address.headers['Host']}: {cause}.")


def as_object(data: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object."""
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def ask(address: Address, path: str, body: Any = None, *, timeout_s: float = 10.0) -> dict[str, Any]:
    """For optional endpoints: returns the JSON object, or an empty one on any failure."""
    try:
        status, data = call(address, path, body, timeout_s=timeout_s)
    except Unreachable:
        return {}
    return as_object(data) if status == 200 else {}
