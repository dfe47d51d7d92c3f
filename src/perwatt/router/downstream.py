"""One client's connection: it reads whole requests within the limits, and writes their replies in order."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

import httptools

from perwatt.net.connection import MAX_HEAD_BYTES, Headers
from perwatt.router.config import RouterConfig
from perwatt.router.health import Backend
from perwatt.router.metrics import Metrics
from perwatt.router.wire import LAST_CHUNK, Refusal, Request, head, status_line

MAX_PIPELINED = 32
LINGER_S = 10.0


class InProgress(Protocol):
    """A request that a replica is to answer, as its client and the dispatcher see it."""

    def send(self, backend: Backend) -> None: ...
    def leave(self, backend: Backend) -> None: ...
    def set_reading(self, on: bool) -> None: ...
    def give_up(self, refusal: Refusal) -> None: ...
    def time_out(self) -> None: ...
    def cancel(self) -> None: ...


@dataclass(slots=True)
class Clients:
    config: RouterConfig
    metrics: Metrics
    open: set["Downstream"] = field(default_factory=set)
    buffered: int = 0  # bytes of request bodies
    draining: bool = False


class Downstream(asyncio.Protocol):
    def __init__(self, clients: Clients, handle: Callable[["Downstream", Request], None]) -> None:
        self.clients, self._handle = clients, handle
        self.exchange: InProgress | None = None
        self.paused = False  # the client is behind with its reading
        self.moved = True  # since the last `sweep`; a flag, so that no chunk pays for a look at the clock
        self._moved_s = 0.0
        self._unsent = 0
        self._parser = httptools.HttpRequestParser(self)
        self._pending: deque[Request | Refusal] = deque()
        self._receiving = self._deaf = self._chunked = self._keep_alive = False
        self._request: Request | None = None  # from the end of its head to the end of its body
        self._body = bytearray()
        self._unparsed = 0
        self._closes_s: float | None = None

    @property
    def idle(self) -> bool:
        return not (self.exchange or self._pending or self._receiving)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peer = (transport.get_extra_info("peername") or [""])[0].encode()
        self.clients.open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.clients.open.discard(self)
        self._stop_reading()
        self._drop_pending()
        if self.exchange:
            self.exchange.cancel()

    def pause_writing(self) -> None:
        self.paused = True
        if self.exchange:
            self.exchange.set_reading(False)

    def resume_writing(self) -> None:
        self.paused = False
        if self.exchange:
            self.exchange.set_reading(True)
        self._serve_pending()

    def sweep(self, now_s: float) -> None:
        config, unsent = self.clients.config, self.transport.get_write_buffer_size()
        if self.moved or unsent != self._unsent:
            self.moved, self._moved_s, self._unsent = False, now_s, unsent
        if self.exchange and not self.paused:
            if now_s - self._moved_s > config.stall_timeout_s:
                self.exchange.time_out()
        elif now_s - self._moved_s > config.idle_timeout_s:
            self.transport.abort()
        elif self._closes_s and now_s > self._closes_s:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._unparsed += len(data)
        try:
            self._feed(data)
            if self._unparsed > MAX_HEAD_BYTES:
                raise _head_too_large()
        except Refusal as refusal:
            if not self._deaf:
                self._stop_reading()
                self._pending.append(refusal)
        self._serve_pending()

    def _feed(self, data: bytes) -> None:
        while not self._deaf:
            try:
                return self._parser.feed_data(data)  # type: ignore[no-any-return, unused-ignore]
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client offers h2c on every request, and the parser then skips the body: read it again without.
                kept = [header for header in self._headers if header[0].lower() not in (b"upgrade", b"expect")]
                first_line = b"%b %b HTTP/%b" % (self._parser.get_method(), self._target, self._version)
                data = head(first_line, kept) + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:
                raise Refusal(400, "bad_request", f"This is not valid HTTP/1.1: {error}.") from None
        return None

    def on_message_begin(self) -> None:
        if self._deaf:
            raise Refusal(400, "bad_request", "The connection is closing.")
        self._receiving, self._target = True, b""
        self._headers: Headers = []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:  # a trailer never becomes a header
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._unparsed, self.moved = 0, True
        parser, named = self._parser, {name.lower(): value for name, value in self._headers}
        self._version = parser.get_http_version().encode()
        if len(self._target) + sum(len(name) + len(value) + 4 for name, value in self._headers) > MAX_HEAD_BYTES:
            raise _head_too_large()
        if not self._target.startswith(b"/") or parser.get_method() == b"CONNECT":
            raise Refusal(400, "bad_request", "The router is no forward proxy. Use its URL as the API's base URL.")
        codings = [value.strip().lower() for name, value in self._headers if name.lower() == b"transfer-encoding"]
        if codings not in ([], [b"chunked"]):
            raise Refusal(400, "bad_request", "The only Transfer-Encoding that the router reads is chunked.")
        self._check_size(int(named.get(b"content-length", 0)))
        modern = self._version == b"1.1"
        if modern and named.get(b"expect", b"").lower() == b"100-continue" and not (self.exchange or self._pending):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        keep_alive = modern and parser.should_keep_alive()
        self._request = Request(parser.get_method(), self._target, self._headers, named, b"", modern, keep_alive)

    def on_body(self, part: bytes) -> None:
        self._unparsed, self.moved = 0, True
        self._check_size(len(self._body) + len(part))
        if self.clients.buffered + len(part) > self.clients.config.max_buffer_mb * (1 << 20):
            raise Refusal(429, "buffer_full", "The router holds too many request bodies. Try again shortly.")
        self.clients.buffered += len(part)
        self._body += part

    def on_message_complete(self) -> None:
        request, self._request = self._request, None
        if request is None or self._parser.should_upgrade():
            return
        request.body, request.peer = self._body, self._peer
        self._body, self._receiving, self._unparsed = bytearray(), False, 0
        self._pending.append(request)
        if len(self._pending) >= MAX_PIPELINED or not request.keep_alive:
            request.keep_alive = False
            self._stop_reading()

    def _check_size(self, size: int) -> None:
        if size > (limit_mb := self.clients.config.max_body_mb) * (1 << 20):
            raise Refusal(413, "body_too_large", f"The request is larger than the router's limit of {limit_mb:g} MB.")

    def _stop_reading(self) -> None:
        self.clients.buffered -= len(self._body)
        self._deaf, self._receiving, self._body = True, False, bytearray()

    def _drop_pending(self) -> None:
        self.clients.buffered -= sum(len(request.body) for request in self._pending if isinstance(request, Request))
        self._pending.clear()

    def _serve_pending(self) -> None:
        while self._pending and not (self.exchange or self.paused or self.transport.is_closing()):
            if isinstance(request := self._pending.popleft(), Refusal):
                self.refuse(None, request)
            else:
                self._handle(self, request)

    def refuse(self, request: Request | None, refusal: Refusal) -> None:
        self.clients.metrics.refused.labels(refusal.code).inc()
        self.answer(request, *refusal.reply())

    def answer(self, request: Request | None, status: int, headers: Headers, body: bytes) -> None:
        """A whole reply of the router's own."""
        self.begin(request, status_line(status), [*headers, (b"Content-Length", b"%d" % len(body))], sized=True)
        self.end(b"" if request and request.method == b"HEAD" else body)

    def begin(self, request: Request | None, first_line: bytes, headers: Headers, *, sized: bool) -> None:
        self._keep_alive = request is not None and request.keep_alive and not self.clients.draining
        self._chunked = request is not None and request.takes_chunks and not sized
        framing = [(b"Transfer-Encoding", b"chunked")] if self._chunked else []
        closing = [] if self._keep_alive else [(b"Connection", b"close")]
        self._write(head(first_line, headers + framing + closing))

    def send(self, data: bytes) -> None:
        self.moved = True
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self, data: bytes = b"") -> None:
        if data:
            self.send(data)
        if self._chunked:
            self._write(LAST_CHUNK)
        self.exchange = None
        if not self._keep_alive:
            self._linger()
        elif self._pending:
            asyncio.get_running_loop().call_soon(self._serve_pending)

    def cut(self) -> None:
        """End a reply without its last chunk, so that the client knows that it is not whole."""
        self.exchange = None
        self.transport.close()

    def _write(self, data: bytes) -> None:
        self.moved = True
        if not self.transport.is_closing():
            self.transport.write(data)

    def _linger(self) -> None:
        """Closing on unread input would reset the connection, and a client that still sends would lose its reply."""
        self._stop_reading()
        self._drop_pending()
        self._closes_s = time.monotonic() + LINGER_S
        if not self.transport.is_closing():
            self.transport.write_eof()


def _head_too_large() -> Refusal:
    return Refusal(431, "headers_too_large", f"The headers are larger than the limit of {MAX_HEAD_BYTES >> 10} kB.")
