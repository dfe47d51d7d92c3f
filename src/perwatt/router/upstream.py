"""A replica, and the connections to it."""

import asyncio
import ssl
import time
from collections.abc import Mapping
from functools import cache
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from perwatt.router.wire import MAX_HEAD_BYTES, Headers, end_to_end, status_line

CONNECT_TIMEOUT_S = 5.0
REUSE_S = 3.0  # vLLM and llama.cpp close a connection that was idle for 5 s

_tls = cache(ssl.create_default_context)


def why_unreachable(error: OSError) -> str:
    return "nothing listens there" if isinstance(error, ConnectionRefusedError) else str(error) or "it does not answer"


class Listener(Protocol):
    """Whoever waits for a reply: a client's request in the router, or a row of `perwatt feed`."""

    def relay(self, upstream: "Upstream", data: bytes, *, complete: bool) -> None:
        """The head is in, and this is the next part of the body, which may be empty."""

    def failed(self, how: str, *, stale: bool = False) -> None:
        """`stale`: it was a kept connection that gave no byte, which says little about the replica."""


class Backend:
    def __init__(self, url: str, index: int) -> None:
        parts = urlsplit(url)
        self.url, self.index = url, index
        self.authority, self.prefix = parts.netloc.encode(), parts.path.encode()
        self._secure = parts.scheme == "https"
        self._address = parts.hostname or "", parts.port or (443 if self._secure else 80)
        self.healthy = True
        self.priorities: Mapping[str, int] = {}  # the engine's own `high` and `low`, once it is known
        self.check_now = asyncio.Event()
        self.idle: dict[Upstream, float] = {}  # with the time that each came free

    def reuse(self) -> "Upstream | None":
        while self.idle:
            connection, since_s = self.idle.popitem()
            if time.monotonic() - since_s < REUSE_S and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self) -> "Upstream":
        loop, tls = asyncio.get_running_loop(), _tls() if self._secure else None
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            return (await loop.create_connection(lambda: Upstream(self), *self._address, ssl=tls))[1]

    def sweep(self, now_s: float) -> None:
        for connection in [connection for connection, since_s in self.idle.items() if now_s - since_s > REUSE_S]:
            connection.transport.close()


class Upstream(asyncio.Protocol):
    """The parser's callbacks only collect. `data_received` acts once a read, so many chunks cost one write."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.exchange: Listener | None = None
        self.reused = self.heard = False
        self.status = 0
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # before the parser, which looks its callbacks up once
        self._parser = httptools.HttpResponseParser(self)
        self._complete = self._until_close = self._only_head = self._reusable = False
        self._head_bytes = 0

    def send(self, exchange: Listener, head: bytes, body: bytes | bytearray) -> None:
        self.exchange, self._only_head = exchange, head.startswith(b"HEAD ")
        self.status = self._head_bytes = 0
        self.heard = self._complete = self._until_close = False
        self.transport.writelines((head, body))

    def drop(self) -> None:
        """Closing the connection is what tells an engine to stop generating."""
        self.exchange = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.backend.idle.pop(self, None)
        exchange, self.exchange = self.exchange, None
        if exchange and self._until_close and error is None:
            exchange.relay(self, b"", complete=True)
        elif exchange:
            exchange.failed("closed the connection", stale=self.reused and not self.heard)

    def data_received(self, data: bytes) -> None:
        if (exchange := self.exchange) is None:
            self.transport.abort()  # nothing was asked, so it must not pass for the next client's reply
            return
        self.heard, broken = True, False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # it landed in one of the parser's callbacks
                raise error.__context__ from None
            broken, self._reusable = not self._complete, False
        if not self.status:
            self._head_bytes += len(data)
            broken |= self._head_bytes > MAX_HEAD_BYTES
        body = b"".join(self._parts)
        self._parts.clear()
        if broken:
            exchange.failed("sent a reply that is not HTTP")
        elif self._complete:
            self._come_free()
            exchange.relay(self, b"" if self._only_head else body, complete=True)
        elif self.status:
            exchange.relay(self, body, complete=False)

    def _come_free(self) -> None:
        self.exchange, self.reused = None, True
        if self._reusable and not self.transport.get_write_buffer_size():
            self.backend.idle[self] = time.monotonic()
        else:
            self.transport.abort()

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("two replies to one request")
        self._reason = b""
        self._headers: Headers = []

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # a trailer never becomes a header
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return
        named = {name.lower(): value for name, value in self._headers}
        self.status, self.first_line = status, status_line(status, self._reason)
        self.headers = end_to_end(self._headers, (b"content-length",))
        if length := named.get(b"content-length"):
            self.headers.append((b"Content-Length", length))
        self.sized = bool(length) or self._only_head or status in (204, 304)
        self._until_close = not self.sized and b"chunked" not in named.get(b"transfer-encoding", b"").lower()
        # The parser can't be told that a reply to HEAD has no body, so that connection is not used again.
        self._complete = self._only_head
        self._reusable = self._parser.should_keep_alive() and not self._only_head

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
