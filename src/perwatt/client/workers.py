"""A sender in a process of its own, for loads that one core can't read.

The driver keeps the one schedule and hands each request to a worker, so the window's rules hold across processes.
A worker ends when its socket closes, which a killed parent does too.
"""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, cast

import msgspec

from perwatt.client.compose import Plan
from perwatt.client.outcome import Outcome
from perwatt.client.sender import Glance, Remains, Sender
from perwatt.records.errors import PerwattError
from perwatt.system.loop import run_to_end
from perwatt.workload.request import Request

GLANCE_EVERY_S = 0.5
_KINDS: dict[str, Any] = {
    "plan": Plan,
    "window": tuple[float, float],
    "request": Request,
    "finish": None,
    "glance": Glance,
    "outcome": Outcome,
    "remains": Remains,
}
_DECODERS = {name: msgspec.msgpack.Decoder(kind) for name, kind in _KINDS.items()}


class _Channel(asyncio.Protocol):
    """Named messages, each behind its length. The end of the socket arrives as the message `closed`."""

    def __init__(self, receive: Callable[[str, Any], None]) -> None:
        self._receive, self._buffer = receive, bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, name: str, value: Any = None) -> None:
        data = b"%b %b" % (name.encode(), msgspec.msgpack.encode(value))
        if not self.transport.is_closing():
            self.transport.write(len(data).to_bytes(4) + data)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            name, _, value = buffer[4:end].partition(b" ")
            del buffer[:end]
            self._receive(name.decode(), _DECODERS[name.decode()].decode(value))

    def connection_lost(self, error: Exception | None) -> None:
        self._receive("closed", None)


class Worker:
    """It stands in for a Sender."""

    def __init__(self, plan: Plan, report: Callable[[Outcome], None]) -> None:
        self._plan, self._report = plan, report
        self._channel, self._glance = _Channel(self._receive), Glance()
        self._ready = asyncio.Event()
        self._remains: asyncio.Future[Remains] = asyncio.get_running_loop().create_future()
        self._socket, theirs = socket.socketpair()
        with theirs:  # in a session of its own, Ctrl-C reaches only us
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )

    async def start(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, sock=self._socket)
        self._channel.send("plan", self._plan)
        await self._ready.wait()

    def set_window(self, start_s: float, end_s: float) -> None:
        self._channel.send("window", (start_s, end_s))

    def send(self, request: Request) -> None:
        self._channel.send("request", request)

    def glance(self) -> Glance:
        return self._glance

    async def finish(self) -> Remains:
        self._channel.send("finish")
        return await self._remains

    def close(self) -> None:
        self._remains.cancel()
        self._process.kill()
        self._process.wait()
        if hasattr(self._channel, "transport"):
            self._channel.transport.abort()
        else:
            self._socket.close()

    def _receive(self, name: str, value: Any) -> None:
        if self._remains.done():
            return
        if name == "outcome":
            self._report(value)
        elif name == "glance":
            self._glance = value
            self._ready.set()
        elif name == "remains":
            self._remains.set_result(value)
        else:
            raise PerwattError("A client process died, perhaps for want of memory. Try a smaller load.")


async def _serve() -> None:
    inbox: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
    channel = _Channel(lambda name, value: inbox.put_nowait((name, value)))
    loop = asyncio.get_running_loop()
    await loop.create_unix_connection(lambda: channel, sock=socket.socket(fileno=sys.stdin.fileno()))
    name, plan = await inbox.get()
    if name == "closed":
        return
    sender = Sender(plan, lambda outcome: channel.send("outcome", outcome))

    def glance() -> None:
        channel.send("glance", sender.glance())
        loop.call_later(GLANCE_EVERY_S, glance)

    glance()
    while (message := await inbox.get())[0] != "closed":
        name, value = message
        if name == "request":
            sender.send(value)
        elif name == "window":
            sender.set_window(*value)
        else:
            channel.send("remains", await sender.finish())
    sender.close()


if __name__ == "__main__":
    run_to_end(_serve())
