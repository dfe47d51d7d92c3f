"""Running one of our modules as a child process. It exits when its socket closes, even if the parent was killed."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import msgspec

READ_AHEAD_BYTES = 4 << 20


class Channel:
    """Messages over a socket. All messages from one iteration of the event loop are sent in one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unsent: list[Any] = []

    def put(self, message: Any) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def messages(self, kind: Any) -> AsyncIterator[Any]:
        """Yields messages until the other side closes."""
        decode, read = msgspec.msgpack.Decoder(list[kind]).decode, self._reader.readexactly
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                for message in decode(await read(int.from_bytes(await read(8)))):
                    yield message

    def close(self) -> None:
        self._writer.transport.abort()

    def _flush(self) -> None:
        data, self._unsent = msgspec.msgpack.encode(self._unsent), []
        if not self._writer.is_closing():
            self._writer.writelines((len(data).to_bytes(8), data))


@asynccontextmanager
async def child(module: str) -> AsyncIterator[Channel]:
    ours, theirs = socket.socketpair()
    with theirs:  # in a session of its own, Ctrl-C reaches only us
        command = [sys.executable, "-P", "-m", module]
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        with closing(await _channel(ours)) as channel:
            yield channel
    finally:
        process.kill()
        process.wait()


async def parent() -> Channel:
    return await _channel(socket.socket(fileno=0))


async def _channel(end: socket.socket) -> Channel:
    return Channel(*await asyncio.open_unix_connection(sock=end, limit=READ_AHEAD_BYTES))
