"""More processes for the HTTP work, where one core is not enough. They hold no state, and end when the job does."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from perwatt.feed.sender import Answer, Sender
from perwatt.records.errors import PerwattError
from perwatt.router.health import Backend
from perwatt.system.loop import run_to_end
from perwatt.system.open_files import allow_many_open_files


class _Channel:
    """Messages over a socket. Those of one turn of the loop go as one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._unsent: list[Any] = []

    def put(self, message: Any) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(message)

    def flush(self) -> None:
        data, self._unsent = msgspec.msgpack.encode(self._unsent), []
        if not self.writer.is_closing():
            self.writer.writelines((len(data).to_bytes(8), data))

    async def batches(self, kind: Any) -> AsyncIterator[list[Any]]:
        decode = msgspec.msgpack.Decoder(list[kind]).decode
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                yield decode(await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(8))))


class Worker:
    """A Sender in another process."""

    def __init__(self, urls: Sequence[str], key: str, timeout_s: float, on_answer: Callable[[Answer], None]) -> None:
        self._settings, self._on_answer = (urls, key, timeout_s), on_answer

    def send(self, number: int, replica: int, path: str, body: bytes) -> None:
        self._channel.put(("send", number, replica, path, body))

    def abandon(self, replica: int) -> None:
        self._channel.put(("abandon", replica))

    async def run(self, on_ready: Callable[["Worker"], None]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:  # a session of its own keeps Ctrl-C for the job
            command = [sys.executable, "-P", "-m", __name__]
            process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        try:
            self._channel = _Channel(*await asyncio.open_unix_connection(sock=ours, limit=1 << 22))
            self._channel.put(("start", *self._settings))
            async for answers in self._channel.batches(Answer):
                if not answers:
                    on_ready(self)
                for answer in answers:
                    self._on_answer(answer)
            raise PerwattError("A worker process of the job died. The same command resumes.")
        finally:
            process.kill()
            process.wait()


async def _work() -> None:
    channel = _Channel(*await asyncio.open_unix_connection(sock=socket.socket(fileno=0), limit=1 << 22))
    async for batch in channel.batches(list):
        for verb, *given in batch:
            if verb == "start":
                sender = Sender(
                    [Backend(url, index, given[1]) for index, url in enumerate(given[0])], given[2], channel.put
                )
                _sweeping = asyncio.create_task(sender.keep_sweeping())  # noqa: RUF006
                channel.flush()  # an empty batch says that it is ready
            else:
                (sender.send if verb == "send" else sender.abandon)(*given)


if __name__ == "__main__":
    allow_many_open_files()
    run_to_end(_work())
