"""Single requests outside a run: is the server ready, which fields does it take, and what does it write?"""

import asyncio
import secrets
from collections.abc import Sequence
from time import monotonic
from typing import Any, Literal

from perwatt.client.compose import Messages, body_for, head_for, packed, whole_text
from perwatt.client.connections import Connections, Stream
from perwatt.client.filler import words
from perwatt.client.reply import Reply
from perwatt.client.server import Dialect, Server
from perwatt.net.loop import run_to_end
from perwatt.records.errors import Crashed, OutOfTime
from perwatt.records.failure import Failure
from perwatt.records.load import DEFAULT_OUTPUT_TOKENS, RequestClass

STREAMS = 8
_REFUSALS = (400, 422)
_DIALECTS = (
    Dialect(),
    Dialect(running_usage=False),
    Dialect(running_usage=False, ignore_eos=False),
    Dialect(running_usage=False, ignore_eos=False, limit_field="max_completion_tokens"),
    Dialect(usage=False),
    Dialect(usage=False, ignore_eos=False),
)


def try_request(
    server: Server, api: Literal["chat", "completions"] = "chat", timeout_s: float = 120.0
) -> Failure | None:
    """Send one small real request. Returns why it failed, or None."""
    # The second token comes from a decode step, where some settings first fail.
    return negotiate(server, RequestClass(api=api), filler(8), 2, timeout_s).failure


def generate(
    server: Server,
    conversations: Sequence[Messages],
    fields: dict[str, Any],
    timeout_s: float = 1800.0,
    api: Literal["chat", "completions"] = "chat",
) -> list[str]:
    """Greedy replies, reasoning included. Raises Crashed if one fails, and OutOfTime."""
    dialect, head = server.dialects.get(api, Dialect(usage=False)), head_for(server, RequestClass(api=api))
    fields = {"temperature": 0} | fields
    tokens = fields.pop("max_tokens", None) or DEFAULT_OUTPUT_TOKENS
    bodies = [body_for(server.model, api, dialect, messages, tokens, hold=False) for messages in conversations]
    replies = exchange_all(server, [packed(head, body, fields) for body in bodies], timeout_s)
    for reply in replies:
        if reply.failure and reply.failure.kind == "timeout":
            raise OutOfTime(f"The server gave {reply.failure}.")
        if reply.failure and reply.failure.kind != "no-tokens":
            raise Crashed(f"A request for sample text failed: {reply.failure}")
    return [whole_text(reply.texts) for reply in replies]


def filler(count: int) -> Messages:
    return [{"role": "user", "content": " ".join(words(secrets.token_hex(), count))}]


def negotiate(server: Server, request_class: RequestClass, messages: Messages, tokens: int, timeout_s: float) -> Reply:
    """Send a request, with fewer optional fields each time that it is refused, and remember what was taken."""
    deadline, head, refusals = monotonic() + timeout_s, head_for(server, request_class), []
    for dialect in [server.dialects[request_class.api]] if request_class.api in server.dialects else _DIALECTS:
        body = body_for(server.model, request_class.api, dialect, messages, tokens, hold=True)
        (reply,) = exchange_all(server, [packed(head, body, request_class.fields)], deadline - monotonic())
        if not reply.failure:
            server.dialects[request_class.api] = dialect
        if reply.status not in _REFUSALS:
            return reply
        refusals.append(reply)
    return refusals[-1]


def exchange_all(server: Server, requests: Sequence[bytes], timeout_s: float) -> list[Reply]:
    redactor = server.redactor
    replies = [Reply(redactor=redactor) for _ in requests]
    connections = Connections(server.address)

    async def one(data: bytes, reply: Reply, turn: asyncio.Semaphore) -> None:
        async with turn:
            ended = asyncio.Event()
            Stream(connections, data, reply, lambda _: ended.set())
            await ended.wait()

    async def every() -> None:
        turn = asyncio.Semaphore(STREAMS)
        try:
            async with asyncio.timeout(max(timeout_s, 0)):
                await asyncio.gather(*(one(data, reply, turn) for data, reply in zip(requests, replies, strict=True)))
        except TimeoutError:
            for reply in replies:
                reply.fail("timeout", f"no whole reply within {max(timeout_s, 0):.3g} s")
        finally:
            connections.close()

    run_to_end(every())
    return replies
