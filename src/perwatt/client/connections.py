"""HTTP/1.1 connections, as many as are asked for, each feeding one reply at a time.

A bare protocol reads and times a chunk in the very callback that receives it, with no task to wake and no queue.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import cast

import httptools

from perwatt.client.http import Address, tls
from perwatt.client.reply import Reply
from perwatt.records.run import CLIENT_LIMIT
from perwatt.system.open_files import allow_many_open_files

# Servers close idle connections after 2 s or more, and llama.cpp holds a thread for each.
IDLE_S = 1.0
_OUR_LIMITS = {errno.EMFILE: "open files", errno.ENFILE: "open files", errno.EADDRNOTAVAIL: "local ports"}


@dataclass(slots=True, eq=False)
class Exchange:
    data: bytes
    reply: Reply
    ended: Callable[[float], None]  # called once, with the time
    connection: "Connection | None" = None


class Connections:
    def __init__(self, address: Address, origin: float = 0.0) -> None:
        self.address, self.origin = address, origin
        self.idle: dict[Connection, None] = {}
        self.all: set[Connection] = set()
        self._dialling: set[asyncio.Task[None]] = set()
        self._host = _resolved(address)
        allow_many_open_files()

    def start(self, exchange: Exchange, *, reuse: bool = True) -> None:
        if reuse and self.idle:
            self.idle.popitem()[0].begin(exchange)
        else:
            task = asyncio.get_running_loop().create_task(self._dial(exchange))
            self._dialling.add(task)
            task.add_done_callback(self._dialling.discard)

    def fail(self, exchange: Exchange, cause: str) -> None:
        if not exchange.reply.ended:
            exchange.reply.fail(cause)
            if exchange.connection:
                exchange.connection.drop()
            exchange.ended(monotonic() - self.origin)

    def sweep(self) -> None:
        oldest_s = monotonic() - self.origin - IDLE_S
        for connection in [each for each in self.all if not each.exchange and each.free_s < oldest_s]:
            connection.drop()

    def close(self) -> None:
        for task in self._dialling:
            task.cancel()
        for connection in list(self.all):
            connection.drop()

    async def _dial(self, exchange: Exchange) -> None:
        address = self.address
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self),
                self._host,
                address.port,
                ssl=tls() if address.secure else None,
                server_hostname=address.host if address.secure else None,
            )
        except OSError as error:
            if error.errno in _OUR_LIMITS:
                self.fail(exchange, f"{CLIENT_LIMIT} {_OUR_LIMITS[error.errno]}")
            else:
                self.fail(exchange, f"can't connect: {error.strerror or str(error) or type(error).__name__}")
        else:
            if exchange.reply.ended:
                connection.drop()
            elif connection not in self.all:
                self.fail(exchange, "the connection was closed without a reply")
            else:
                connection.begin(exchange)


class Connection(asyncio.Protocol):
    def __init__(self, owner: Connections) -> None:
        self.exchange: Exchange | None = None
        self.free_s = monotonic() - owner.origin
        self._owner, self._origin = owner, owner.origin
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._requests = 0
        self._heard = self._has_length = self._complete = self._keep_alive = False
        self._status = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._owner.all.add(self)

    def begin(self, exchange: Exchange) -> None:
        self.exchange, exchange.connection = exchange, self
        self._requests += 1
        self._heard = self._has_length = self._complete = False
        self._status = 0
        if not self._transport.is_closing():  # else connection_lost is on its way
            self._transport.write(exchange.data)

    def drop(self) -> None:
        self.exchange = None
        self._forget()
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        now_s, exchange, parts = monotonic() - self._origin, self.exchange, self._parts
        self._heard = True
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # Ctrl-C, most likely
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self._owner.fail(exchange, f"the reply is not HTTP: {error}") if exchange else self.drop()
        if exchange and parts:
            exchange.reply.feed(b"".join(parts), now_s)
        parts.clear()
        if self._complete or (exchange and exchange.reply.ended):
            self._release(exchange, now_s)
        return None

    def _release(self, exchange: Exchange | None, now_s: float) -> None:
        """A reply ends at [DONE]. The connection is free a little later, at the end of the HTTP message."""
        self.exchange, self.free_s = None, now_s
        if exchange and self._complete:
            exchange.reply.close(now_s)
        if self._complete and self._keep_alive and self._status == 200:
            self._owner.idle[self] = None
        elif self._complete or (exchange and exchange.reply.error):
            self.drop()
        if exchange:
            exchange.ended(now_s)

    def on_header(self, name: bytes, _: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        if self.exchange:
            self.exchange.reply.status = self._status
        elif self._complete:
            self._status = 0  # nobody asked: a server saying goodbye with a 408

    def on_message_complete(self) -> None:
        self._complete, self._keep_alive = not 100 <= self._status < 200, self._parser.should_keep_alive()

    def connection_lost(self, error: Exception | None) -> None:
        exchange, self.exchange = self.exchange, None
        self._forget()
        if exchange is None:
            return
        exchange.connection = None
        if not self._heard and self._requests > 1:
            self._owner.start(exchange, reuse=False)  # the server closed a kept connection just as we took it
        elif not self._status:
            self._owner.fail(exchange, "the connection was closed without a reply")
        else:
            now_s = monotonic() - self._origin
            exchange.reply.close(now_s, whole=error is None and not self._has_length)
            exchange.ended(now_s)

    def _forget(self) -> None:
        self._owner.all.discard(self)
        self._owner.idle.pop(self, None)


def _resolved(address: Address) -> str:
    """A look-up for each connection would go through a small pool of threads, and be timed as the server's delay."""
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        if len(found) == 1:
            return str(found[0][4][0])
        with socket.create_connection((address.host, address.port), timeout=2) as trial:
            return str(trial.getpeername()[0])
    return address.host
