"""Sending one request and reading its whole reply, over the router's connections."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from perwatt.client.reply import cause_in
from perwatt.router.upstream import Backend, Upstream, why_unreachable
from perwatt.system.secrets import redact

MAX_REPLY_BYTES = 64 << 20
MAX_RETRY_AFTER_S = 3600.0
UNREACHABLE, NO_REPLY = -1, 0  # in place of a status: it was never sent, or was sent and not answered


class Answer(msgspec.Struct, array_like=True, gc=False):
    number: int
    status: int
    body: bytes = b""  # valid JSON in UTF-8, or empty
    error: str | None = None  # None for a success
    request_id: str = ""
    retry_after_s: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class _Envelope(msgspec.Struct, gc=False):
    id: Any = None
    usage: Any = None
    error: Any = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Sender:
    def __init__(self, urls: Sequence[str], key: str, timeout_s: float, on_answer: Callable[[Answer], None]) -> None:
        self.backends = [Backend(url, index) for index, url in enumerate(urls)]
        self._on_answer, self._timeout_s = on_answer, timeout_s
        self._headers = b"User-Agent: perwatt\r\n" + (f"Authorization: Bearer {key}\r\n".encode() if key else b"")
        self._calls: dict[int, _Call] = {}  # oldest first

    def send(self, number: int, replica: int, path: str, body: bytes) -> None:
        def ended(call: _Call) -> None:
            del self._calls[number]
            self._on_answer(_answer(number, call))

        self._calls[number] = self._call(replica, b"POST", path, body, ended)

    async def get(self, replica: int, path: str, timeout_s: float) -> tuple[int, bytes]:
        """The status and the body, or UNREACHABLE or NO_REPLY and the cause. Raises TimeoutError."""
        ended = asyncio.Event()
        call = self._call(replica, b"GET", path, b"", lambda _: ended.set())
        try:
            async with asyncio.timeout(timeout_s):
                await ended.wait()
        finally:
            call.close()
        return call.status, call.fault.encode() or bytes(call.reply)

    def abandon(self, replica: int) -> None:
        for call in [call for call in self._calls.values() if call.backend.index == replica]:
            call.failed("hangs")

    async def keep_sweeping(self) -> None:
        try:
            while True:
                await asyncio.sleep(min(1.0, self._timeout_s / 4))
                now_s = time.monotonic()
                while self._calls and now_s - (oldest := next(iter(self._calls.values()))).began_s > self._timeout_s:
                    oldest.failed(f"gave no reply within {self._timeout_s:g} s (--timeout)")
                for backend in self.backends:
                    backend.sweep(now_s)
        finally:
            for call in self._calls.values():
                call.close()
            for connection in [connection for backend in self.backends for connection in backend.idle]:
                connection.drop()

    def _call(self, replica: int, method: bytes, path: str, body: bytes, ended: Callable[["_Call"], None]) -> "_Call":
        backend = self.backends[replica]
        sized = b"Content-Type: application/json\r\nContent-Length: %d\r\n" % len(body) if body else b""
        parts = (method, backend.prefix, path.encode(), backend.authority, self._headers, sized)
        return _Call(backend, b"%b %b%b HTTP/1.1\r\nHost: %b\r\n%b%b\r\n" % parts, body, ended)


class _Call:
    def __init__(self, backend: Backend, head: bytes, body: bytes, ended: Callable[["_Call"], None]) -> None:
        self.backend, self._request, self._ended = backend, (head, body), ended
        self.began_s = time.monotonic()
        self.status, self.fault, self.reply = NO_REPLY, "", bytearray()
        self._upstream = backend.reuse()
        self._connecting = None if self._upstream else asyncio.create_task(self._connect())
        if self._upstream:
            self._upstream.send(self, head, body)

    async def _connect(self) -> None:
        # Ending through the loop, not in this task, lets an error in what follows stop the job.
        soon = asyncio.get_running_loop().call_soon
        try:
            upstream = await self.backend.connect()
        except OSError as error:
            self.status, self.fault = UNREACHABLE, why_unreachable(error)
            soon(self._end)
        else:
            if upstream.transport.is_closing():
                soon(self.failed, "closed the connection")
            else:
                self._upstream = upstream
                upstream.send(self, *self._request)

    def relay(self, upstream: Upstream, data: bytes, *, complete: bool) -> None:
        self.reply += data
        if complete:
            self.status, self.headers, self._upstream = upstream.status, upstream.headers, None
            self._end()
        elif len(self.reply) > MAX_REPLY_BYTES:
            self.failed(f"sent more than the limit of {MAX_REPLY_BYTES >> 20} MB")

    def failed(self, how: str, *, stale: bool = False) -> None:
        if stale:
            self._upstream, self._connecting = None, asyncio.create_task(self._connect())
        else:
            self.fault = f"the server {how}"
            self._end()

    def close(self) -> None:
        self._ended = _ignore
        if self._connecting:
            self._connecting.cancel()
        if self._upstream:
            self._upstream.drop()
        self._connecting = self._upstream = None

    def _end(self) -> None:
        ended = self._ended
        self.close()
        ended(self)


def _ignore(call: _Call) -> None:
    pass


def _answer(number: int, call: _Call) -> Answer:
    if call.fault:
        return Answer(number, call.status, error=call.fault)
    body = bytes(call.reply) if call.reply.isascii() else call.reply.decode(errors="replace").encode()
    named = {name.lower(): value for name, value in call.headers}
    answer = Answer(number, call.status, body, request_id=named.get(b"x-request-id", b"").decode("latin-1"))
    try:
        envelope = _decode_envelope(body)
    except (ValueError, RecursionError):
        envelope, answer.body = None, b""
    if envelope and 200 <= call.status < 300 and not envelope.error:
        usage = envelope.usage if isinstance(envelope.usage, dict) else {}
        answer.request_id = answer.request_id or str(envelope.id or "")
        answer.prompt_tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
        answer.output_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
        return answer
    answer.error = redact(f"HTTP {call.status}{'' if envelope else ', not a JSON object'}: {cause_in(body)}")
    answer.retry_after_s = _retry_after_s(named.get(b"retry-after", b"").decode("latin-1"))
    if (text := answer.body.decode()) != redact(text):  # some servers quote the key that they refuse
        answer.body = msgspec.json.encode({"error": {"message": answer.error}})
    return answer


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 40 else None


def _retry_after_s(text: str) -> float:
    """Seconds, or a date."""
    seconds = 0.0
    with suppress(ValueError):
        seconds = float(text)
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(text).timestamp() - time.time()
    return min(seconds, MAX_RETRY_AFTER_S) if seconds > 0 else 0.0
