"""The load client's requests, each read and timed as its chunks come."""

import contextlib
import errno
import socket
from collections.abc import Callable
from time import monotonic

from perwatt.client.reply import Reply
from perwatt.host.open_files import allow_many_open_files
from perwatt.net.connection import NOT_HTTP, Call, Connection, Pool
from perwatt.net.http import Address
from perwatt.records.failure import FailureKind

_OUR_LIMITS = {errno.EMFILE: "open files", errno.ENFILE: "open files", errno.EADDRNOTAVAIL: "local ports"}


class Connections(Pool):
    reuse_s = 1.0  # servers close idle connections after 2 s or more, and llama.cpp holds a thread for each
    connect_timeout_s = None  # a full backlog is latency to be measured, up to the stall limit

    def __init__(self, address: Address, origin: float = 0.0) -> None:
        super().__init__(address.host, address.port, secure=address.secure)
        self.host, self.origin = _resolved(address), origin
        self.streams: set[Stream] = set()
        allow_many_open_files()

    def close(self) -> None:
        for stream in self.streams:
            stream.close()
        super().close()


class Stream(Call):
    """It is sent as it is made. `ended` is called once, with the time."""

    def __init__(self, connections: Connections, data: bytes, reply: Reply, ended: Callable[[float], None]) -> None:
        self.reply, self._ended = reply, ended
        self._origin, self._open = connections.origin, connections.streams
        self._open.add(self)
        self._has_head = False
        super().__init__(connections, data)

    def relay(self, connection: Connection, data: bytes, *, complete: bool) -> None:
        now_s, reply = monotonic() - self._origin, self.reply
        if reply.ended:
            return
        reply.status, self._has_head = connection.status, True
        if data:
            reply.feed(data, now_s)
        if complete:
            reply.close(now_s)
        if reply.ended:
            if not reply.failure:  # a reply ends at [DONE]; the connection is free at the end of the HTTP message
                self.connection, connection.free_s = None, monotonic()
            self._end(now_s)

    def unreachable(self, error: OSError) -> None:
        if error.errno in _OUR_LIMITS:
            self.fail("client-limit", f"the client ran out of {_OUR_LIMITS[error.errno]}")
        else:
            self.fail("connect", f"can't connect: {error.strerror or str(error) or type(error).__name__}")

    def broke(self, how: str) -> None:
        if how == NOT_HTTP:
            self.fail("malformed", "the reply is not HTTP")
        elif not self._has_head:
            self.fail("closed", "the connection was closed without a reply")
        elif not self.reply.ended:
            self.reply.close(now_s := monotonic() - self._origin, whole=False)
            self._end(now_s)

    def fail(self, kind: FailureKind, text: str) -> None:
        if not self.reply.ended:
            self.reply.fail(kind, text)
            self._end(monotonic() - self._origin)

    def _end(self, now_s: float) -> None:
        self.close()
        self._open.discard(self)
        self._ended(now_s)


def _resolved(address: Address) -> str:
    """A look-up for each connection would go through a small pool of threads, and be timed as the server's delay."""
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        if len(found) == 1:
            return str(found[0][4][0])
        with socket.create_connection((address.host, address.port), timeout=2) as trial:
            return str(trial.getpeername()[0])
    return address.host
