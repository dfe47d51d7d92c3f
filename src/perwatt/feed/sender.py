"""Sending a row's request, and reading its whole reply."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from perwatt.client.reply import cause_in
from perwatt.host.secrets import redactor
from perwatt.net.http import WholeCall
from perwatt.router.health import Backend

MAX_RETRY_AFTER_S = 3600.0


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
    def __init__(self, backends: Sequence[Backend], timeout_s: float, on_answer: Callable[[Answer], None]) -> None:
        self._backends, self._timeout_s, self._on_answer = backends, timeout_s, on_answer
        self._calls: dict[int, WholeCall] = {}  # oldest first

    def send(self, number: int, replica: int, path: str, body: bytes) -> None:
        def ended(call: WholeCall) -> None:
            del self._calls[number]
            self._on_answer(_answer(number, call))

        backend = self._backends[replica]
        self._calls[number] = WholeCall(backend, backend.address.head(path, body), body, ended)

    def abandon(self, replica: int) -> None:
        for call in [call for call in self._calls.values() if call.pool is self._backends[replica]]:
            call.broke("hangs")

    async def keep_sweeping(self) -> None:
        try:
            while True:
                await asyncio.sleep(min(1.0, self._timeout_s / 4))
                now_s = time.monotonic()
                while self._calls and now_s - (oldest := next(iter(self._calls.values()))).began_s > self._timeout_s:
                    oldest.broke(f"gave no reply within {self._timeout_s:g} s (--timeout)")
                for backend in self._backends:
                    backend.sweep(now_s)
        finally:
            for call in self._calls.values():
                call.close()
            for backend in self._backends:
                backend.close()


def _answer(number: int, call: WholeCall) -> Answer:
    if call.fault:
        return Answer(number, call.status, error=call.fault)
    body = bytes(call.body) if call.body.isascii() else call.body.decode(errors="replace").encode()
    answer = Answer(number, call.status, body, request_id=call.headers.get(b"x-request-id", b"").decode("latin-1"))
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
    redact = redactor().quotation
    answer.error = redact(f"HTTP {call.status}{'' if envelope else ', not a JSON object'}: {cause_in(body)}")
    answer.retry_after_s = parse_retry_after(call.headers.get(b"retry-after", b"").decode("latin-1"))
    if (text := answer.body.decode()) != redact(text):  # some servers quote the key that they refuse
        answer.body = msgspec.json.encode({"error": {"message": answer.error}})
    return answer


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 40 else None


def parse_retry_after(text: str) -> float:
    """Seconds, or a date."""
    seconds = 0.0
    with suppress(ValueError):
        seconds = float(text)
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(text).timestamp() - time.time()
    return min(seconds, MAX_RETRY_AFTER_S) if seconds > 0 else 0.0
