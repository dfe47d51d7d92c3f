"""The one HTTP/1.1 client, under the load client, the router, feed and every small call.

A bare protocol hands a chunk on in the very callback that receives it, with no task to wake and no queue.
"""

import asyncio
import math
import ssl
from functools import cache
from time import monotonic
from typing import Protocol, cast

import httptools

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 << 10
CLOSED, NOT_HTTP = "closed the connection", "sent a reply that is not HTTP"

tls = cache(ssl.create_default_context)  # SSL_CERT_FILE names a private authority


class Listener(Protocol):
    """The receiver of a reply."""

    def relay(self, connection: "Connection", data: bytes, *, complete: bool) -> None:
        """Called once the headers have arrived, with each part of the body. A part may be empty."""

    def failed(self, how: str, *, stale: bool = False) -> None:
        """`stale` means that a keep-alive connection closed before any reply, which a healthy server may do."""


class Pool:
    """The connections to one server. There is no limit on their number."""

    reuse_s = 3.0  # vLLM and llama.cpp close a connection that was idle for 5 s
    connect_timeout_s: float | None = 5.0

    def __init__(self, host: str, port: int, *, secure: bool) -> None:
        self.host, self._port, self._certified_name = host, port, host if secure else None
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}

    def reuse(self) -> "Connection | None":
        while self.idle:
            connection = self.idle.popitem()[0]
            if monotonic() - connection.free_s < self.reuse_s and not connection.transport.is_closing():
                return connection
            connection.drop()
        return None

    async def connect(self) -> "Connection":
        name = self._certified_name
        async with asyncio.timeout(self.connect_timeout_s):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self), self.host, self._port, ssl=tls() if name else None, server_hostname=name
            )
        return connection

    def sweep(self, now_s: float) -> None:
        for connection in [each for each in self.open if now_s - each.free_s > self.reuse_s]:
            connection.drop()

    def close(self) -> None:
        for connection in list(self.open):
            connection.drop()


class Connection(asyncio.Protocol):
    """The parser's callbacks only collect. `data_received` acts once a read, so many chunks cost one relay."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.free_s = math.inf  # when it became idle
        self.status = self._head_bytes = 0
        self._listener: Listener | None = None
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # before the parser, which looks its callbacks up once
        self._parser = httptools.HttpResponseParser(self)
        self._reused = self._complete = self._until_close = self._only_head = self._reusable = False

    def send(self, listener: Listener, head: bytes, body: bytes | bytearray = b"") -> None:
        self._listener, self._only_head, self.free_s = listener, head.startswith(b"HEAD "), math.inf
        self.status = self._head_bytes = 0
        self._complete = self._until_close = False
        self.transport.writelines((head, body))

    def drop(self) -> None:
        """Closing the connection is what tells an engine to stop generating."""
        self._listener = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.pool.open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.pool.open.discard(self)
        self.pool.idle.pop(self, None)
        listener, self._listener = self._listener, None
        if listener and self._until_close and error is None:
            listener.relay(self, b"", complete=True)
        elif listener:
            listener.failed(CLOSED, stale=self._reused and not (self.status or self._head_bytes))

    def data_received(self, data: bytes) -> None:
        if (listener := self._listener) is None:
            self.transport.abort()  # unrequested data must not be read as the next request's reply
            return
        broken = False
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
            listener.failed(NOT_HTTP)
        elif self._complete:
            self._come_free()
            listener.relay(self, b"" if self._only_head else body, complete=True)
        elif self.status:
            listener.relay(self, body, complete=False)

    def _come_free(self) -> None:
        self._listener, self._reused, self.free_s = None, True, monotonic()
        if self._reusable and not self.transport.get_write_buffer_size():
            self.pool.idle[self] = None
        else:
            self.transport.abort()

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("two replies to one request")
        self.reason = b""
        self.headers: Headers = []

    def on_status(self, part: bytes) -> None:
        self.reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # a trailer never becomes a header
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return
        self.status, self.named = status, {name.lower(): value for name, value in self.headers}
        self.sized = b"content-length" in self.named or self._only_head or status in (204, 304)
        self._until_close = not self.sized and b"chunked" not in self.named.get(b"transfer-encoding", b"").lower()
        # The parser can't be told that a reply to HEAD has no body, so that connection is not used again.
        self._complete = self._only_head
        self._reusable = self._parser.should_keep_alive() and not self._only_head

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)


class Call:
    """One request, on a keep-alive connection if one is idle. A subclass handles the reply."""

    def __init__(self, pool: Pool, head: bytes, body: bytes = b"") -> None:
        self.pool, self._request = pool, (head, body)
        self.connection = pool.reuse()
        self._pending: asyncio.Task[None] | asyncio.Handle | None = None
        if self.connection:
            self.connection.send(self, head, body)
        else:
            self._pending = asyncio.create_task(self._connect())

    def relay(self, connection: Connection, data: bytes, *, complete: bool) -> None:
        raise NotImplementedError

    def unreachable(self, error: OSError) -> None:
        """The request was never sent."""
        raise NotImplementedError

    def broke(self, how: str) -> None:
        """The request was sent, but its reply did not complete."""
        raise NotImplementedError

    def failed(self, how: str, *, stale: bool = False) -> None:
        if stale:  # the server closed a keep-alive connection just as we took it
            self.connection, self._pending = None, asyncio.create_task(self._connect())
        else:
            self.broke(how)

    def close(self) -> None:
        """Cancel the request. No callback is called afterwards."""
        if self._pending:
            self._pending.cancel()
        if self.connection:
            self.connection.drop()
        self._pending = self.connection = None

    async def _connect(self) -> None:
        # Ending through the loop, not in this task, lets an error in what follows stop the program.
        soon = asyncio.get_running_loop().call_soon
        try:
            connection = await self.pool.connect()
        except OSError as error:
            self._pending = soon(self.unreachable, error)
        else:
            if connection.transport.is_closing():
                self._pending = soon(self.broke, CLOSED)
            else:
                self.connection = connection
                connection.send(self, *self._request)
