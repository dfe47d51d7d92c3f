"""A scripted OpenAI server whose timings are known, cheap enough to serve the benchmarks.

    with scripted(slots=4, token_s=0.01) as server: ...      in a thread: server.url, server.requests
    python -m tests.standins.server --port 8000 --slots 4     as a process; each field of Options is a flag
    serve(host, port, slots=4)                                blocks

A prompt token is a whitespace-separated word. Output token `i` is `" w{i}"`, and a reply is `max_tokens` long.
"""

import argparse
import asyncio
import heapq
import itertools
import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cache
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
import uvloop

dumps = msgspec.json.encode
GENERATING = ("/v1/chat/completions", "/v1/completions")


@dataclass
class Fault:
    """What `script` may return in place of None: a whole reply, or how a generation goes wrong."""

    status: int | None = None
    body: Any = None  # bytes, or a value to send as JSON
    headers: dict[str, str] = field(default_factory=dict)
    raw: bytes | None = None  # sent as it is, and the connection closed; b"" hangs up without a word
    cut_after: int | None = None  # tokens, then the connection drops
    error_after: int | None = None  # tokens, then an error frame and [DONE], as vLLM does
    stall_after: int | None = None  # tokens, then silence until the client leaves


@dataclass
class Options:
    model: str = "scripted"
    owned_by: str = "vllm"
    max_model_len: int = 32768
    slots: int = 4096
    max_queue: int = 1 << 30  # beyond it: 429 with Retry-After
    retry_after: int = 1
    priority: bool = False  # the queue goes by the `priority` field, lowest first
    ttft_s: float = 0.0  # from getting a slot to the first token
    prompt_token_s: float = 0.0  # added to it for each prompt token
    serial_prefill: bool = False  # prompts are read one at a time
    token_s: float = 0.0
    token_per_running_s: float = 0.0  # added to token_s for each running request
    tokens_per_chunk: int = 1
    default_tokens: int = 16  # where a request has no max_tokens
    text_field: str = "content"  # or "reasoning"
    usage: bool = True
    metrics: bool = True
    tokenize: bool = True
    api_key: str = ""
    record: bool = True
    script: Callable[["Seen"], Fault | None] | None = None  # called for every request, on the server's thread


@dataclass(eq=False, slots=True)
class Seen:
    """One request as it arrived. Times are time.monotonic()."""

    method: str
    path: str  # with its query
    headers: dict[str, str]  # by lower-case name
    raw: bytes
    body: Any  # the decoded JSON, or None
    arrived_s: float
    started_s: float | None = None  # when it got a slot
    ended_s: float | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    cancelled: bool = False  # the client left first


def count_words(value) -> int:
    if isinstance(value, str):
        return len(value.split())
    if isinstance(value, list):
        return sum(map(count_words, value))
    if isinstance(value, dict):
        return count_words(value.get("content") or value.get("text"))
    return int(isinstance(value, int))  # a token id


@cache
def text_of(first: int, last: int) -> str:
    return "".join(f" w{i}" for i in range(first, last))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Server:
    """Tests may read any attribute, and change `options` while it runs."""

    def __init__(self, options: Options):
        self.options = options
        self.requests: list[Seen] = []  # generation requests
        self.others: list[Seen] = []  # every other path
        self.running = self.waiting = self.peak_running = self.peak_in_flight = 0
        self.totals = Counter()
        self.connections = set()
        self.queue, self.order = [], itertools.count()
        self.ticks = {}  # millisecond: generations due then, so that many share one timer
        self.prefill_free_s = 0.0

    async def start(self, host: str, port: int) -> None:
        self.loop = asyncio.get_running_loop()
        listening = socket.create_server((host, port), backlog=8192)
        self.port = listening.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self.listener = await self.loop.create_server(lambda: Connection(self), sock=listening, backlog=8192)

    def kill(self) -> None:
        """Drop the port and every connection, as the death of a process does. Safe from any thread."""

        async def drop():
            self.listener.close()
            await asyncio.sleep(0)
            for connection in list(self.connections):
                connection.transport.abort()
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(drop(), self.loop).result()

    def admit(self) -> None:
        while self.queue and self.running < self.options.slots:
            generation = heapq.heappop(self.queue)[-1]
            if generation.seen.ended_s is None:
                self.waiting -= 1
                self.running += 1
                self.peak_running = max(self.peak_running, self.running)
                generation.start()

    def schedule(self, generation: "Generation") -> None:
        tick = math.ceil(generation.due_s * 1000)
        if (due := self.ticks.get(tick)) is None:
            due = self.ticks[tick] = []
            self.loop.call_later(tick / 1000 - time.monotonic(), self._fire, tick)
        due.append(generation)

    def _fire(self, tick: int) -> None:
        if time.monotonic() < tick / 1000:  # uvloop rounds timers either way, and no token may come early
            self.loop.call_later(0.001, self._fire, tick)
            return
        for generation in self.ticks.pop(tick):
            generation.step()

    def metrics(self) -> bytes:
        series = {
            "num_requests_running": self.running,
            "num_requests_waiting": self.waiting,
            "kv_cache_usage_perc": 0.5 * self.running / self.options.slots,
            "num_preemptions_total": 0,
            **{
                f"{name}_total": self.totals[name] for name in ("prompt_tokens", "generation_tokens", "request_success")
            },
        }
        labels = f'engine="0",model_name="{self.options.model}"'
        return "".join(f"vllm:{name}{{{labels}}} {float(value)}\n" for name, value in series.items()).encode()


class Generation:
    def __init__(self, connection: "Connection", seen: Seen, fault: Fault):
        self.connection, self.server, self.seen, self.fault = connection, connection.server, seen, fault
        body, options = seen.body, self.server.options
        self.chat, self.stream = "chat" in seen.path, bool(body.get("stream"))
        self.wanted = body.get("max_completion_tokens") or body.get("max_tokens") or options.default_tokens
        stops = [n for n in (fault.cut_after, fault.error_after, fault.stall_after) if n is not None]
        self.last = min([self.wanted, *stops])
        self.usage_asked = (body.get("stream_options") or {}) if options.usage else {}
        kind = "text_completion" if not self.chat else "chat.completion.chunk" if self.stream else "chat.completion"
        self.head = {"id": f"cmpl-{next(self.server.order)}", "object": kind, "created": 1, "model": options.model}
        self.before, self.after = self.frame({options.text_field: "@"}, "@").rsplit(b"@", 1)

    def frame(self, delta: dict, text: str, finish: str | None = None, **more) -> bytes:
        part = {"delta" if self.stream else "message": delta} if self.chat else {"text": text}
        return dumps(self.head | {"choices": [{"index": 0, **part, "logprobs": None, "finish_reason": finish}], **more})

    def usage(self) -> dict:
        prompt, output = self.seen.prompt_tokens, self.seen.output_tokens
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}

    def token_s(self) -> float:
        return self.server.options.token_s + self.server.options.token_per_running_s * self.server.running

    def start(self) -> None:
        server, options = self.server, self.server.options
        now = self.seen.started_s = time.monotonic()
        server.totals["prompt_tokens"] += self.seen.prompt_tokens
        begins_s = max(now, server.prefill_free_s) if options.serial_prefill else now
        server.prefill_free_s = begins_s + options.prompt_token_s * self.seen.prompt_tokens
        self.due_s = server.prefill_free_s + options.ttft_s
        if not self.stream:
            self.due_s += self.token_s() * max(self.last - 1, 0)
        if self.due_s > now:
            server.schedule(self)
        else:
            server.loop.call_soon(self.step)

    def step(self) -> None:
        seen, server = self.seen, self.server
        if seen.ended_s is not None:
            return
        if self.connection.paused:
            self.due_s = time.monotonic() + 0.01
            server.schedule(self)
            return
        first = seen.output_tokens
        seen.output_tokens = min(first + server.options.tokens_per_chunk, self.last) if self.stream else self.last
        server.totals["generation_tokens"] += seen.output_tokens - first
        if self.stream and seen.output_tokens > first:
            self.send_tokens(first)
        if seen.output_tokens == self.last:
            self.finish()
        elif gap_s := self.token_s():
            self.due_s += gap_s * min(server.options.tokens_per_chunk, self.last - seen.output_tokens)
            server.schedule(self)
        else:
            server.loop.call_soon(self.step)

    def send_tokens(self, first: int) -> None:
        text, write = text_of(first, self.seen.output_tokens), self.connection.transport.write
        finish = "length" if self.seen.output_tokens == self.wanted else None
        more = {"usage": self.usage()} if self.usage_asked.get("continuous_usage_stats") else {}
        if first == 0 and self.chat:
            write(_chunk(self.frame({"role": "assistant", "content": ""}, "")))
        if finish or more:
            write(_chunk(self.frame({self.server.options.text_field: text}, text, finish, **more)))
        else:
            write(_chunk(self.before + text.encode() + self.after))

    def finish(self) -> None:
        connection, fault = self.connection, self.fault
        if fault.stall_after is not None:
            return None
        self.release()
        if fault.cut_after is not None:
            return connection.transport.close()
        error = {"error": {"message": "scripted failure", "type": "InternalServerError", "param": None, "code": 500}}
        failed = fault.error_after is not None
        self.server.totals["request_success"] += not failed
        if not self.stream:
            text, more = text_of(0, self.last), {"usage": self.usage()} if self.server.options.usage else {}
            body = self.frame({"role": "assistant", self.server.options.text_field: text}, text, "length", **more)
            return connection.reply(500, error) if failed else connection.reply(200, body)
        last = _chunk(dumps(error)) if failed else b""
        if self.usage_asked.get("include_usage") and not failed:
            last = _chunk(dumps(self.head | {"choices": [], "usage": self.usage()}))
        connection.transport.write(last + _chunk(b"[DONE]") + b"0\r\n\r\n")
        return connection.replied()

    def release(self) -> None:
        self.seen.ended_s, self.connection.generation = time.monotonic(), None
        if self.seen.started_s is None:
            self.server.waiting -= 1
        else:
            self.server.running -= 1
        self.server.admit()


class Connection(asyncio.Protocol):
    def __init__(self, server: Server):
        self.server, self.generation, self.paused = server, None, False
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections.add(self)
        self.server.totals["connections"] += 1

    def connection_lost(self, error):
        self.server.connections.discard(self)
        if self.generation:
            self.generation.seen.cancelled = True
            self.generation.release()

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.close()

    def on_message_begin(self):
        self.path, self.headers, self.parts = "", {}, []

    def on_url(self, url):
        self.path += url.decode("latin-1")

    def on_header(self, name, value):
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self):
        if self.headers.get("expect") == "100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part):
        self.parts.append(part)

    def on_message_complete(self):
        raw, options = b"".join(self.parts), self.server.options
        try:
            body = msgspec.json.decode(raw)
        except (ValueError, RecursionError):
            body = None
        seen = Seen(self.parser.get_method().decode(), self.path, self.headers, raw, body, time.monotonic())
        self.keep_alive, path = self.parser.should_keep_alive(), self.path.partition("?")[0]
        if isinstance(body, dict):
            seen.prompt_tokens = count_words(body.get("messages") or body.get("prompt") or body.get("input"))
        if options.record:
            (self.server.requests if path in GENERATING else self.server.others).append(seen)
        fault = (options.script and options.script(seen)) or Fault()
        if fault.raw is not None:
            self.transport.write(fault.raw)
            self.transport.close()
        elif fault.status:
            self.reply(fault.status, "scripted failure" if fault.body is None else fault.body, fault.headers)
        elif options.api_key and path[:3] == "/v1" and self.headers.get("authorization") != f"Bearer {options.api_key}":
            self.reply(401, {"error": "Unauthorized"})
        elif path in GENERATING:
            self.generate(seen, fault)
        else:
            self.answer(path, seen)

    def answer(self, path: str, seen: Seen) -> None:
        options, count = self.server.options, seen.prompt_tokens
        if path == "/health":
            self.reply(200, b"")
        elif path == "/version" and options.owned_by == "vllm":
            self.reply(200, {"version": "0.30.0"})
        elif path == "/v1/models":
            model = {"id": options.model, "object": "model", "created": 1, "owned_by": options.owned_by}
            self.reply(200, {"object": "list", "data": [model | {"max_model_len": options.max_model_len}]})
        elif path == "/v1/embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [float(count), 1.0]}]
            usage = {"prompt_tokens": count, "total_tokens": count}
            self.reply(200, {"object": "list", "model": options.model, "data": data, "usage": usage})
        elif path == "/metrics" and options.metrics:
            self.reply(200, self.server.metrics(), {"Content-Type": "text/plain; version=0.0.4"})
        elif path == "/tokenize" and options.tokenize:
            self.reply(200, {"count": count, "tokens": list(range(count)), "max_model_len": options.max_model_len})
        else:
            self.reply(404, {"detail": "Not Found"})

    def generate(self, seen: Seen, fault: Fault) -> None:
        server, options, body = self.server, self.server.options, seen.body
        if not isinstance(body, dict) or ("messages" if "chat" in seen.path else "prompt") not in body:
            return self.reply(400, "The body is not a request.")
        if body.get("model") not in (None, options.model):
            return self.reply(404, f"The model `{body['model']}` does not exist.")
        generation = Generation(self, seen, fault)
        if not isinstance(generation.wanted, int) or not isinstance(priority := body.get("priority") or 0, int):
            return self.reply(400, "max_tokens and priority must be integers.")
        if seen.prompt_tokens + generation.wanted > options.max_model_len:
            return self.reply(400, f"This model's maximum context length is {options.max_model_len} tokens.")
        if server.running >= options.slots and server.waiting >= options.max_queue:
            server.totals["refused"] += 1
            return self.reply(429, "The queue is full.", {"Retry-After": str(options.retry_after)})
        if generation.stream:
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
            self.transport.write(head + b"Transfer-Encoding: chunked\r\n\r\n")
        self.generation = generation
        server.waiting += 1
        server.peak_in_flight = max(server.peak_in_flight, server.running + server.waiting)
        heapq.heappush(server.queue, (priority if options.priority else 0, next(server.order), generation))
        return server.admit()

    def reply(self, status: int, body: Any, headers: dict[str, str] | None = None) -> None:
        if isinstance(body, str):
            body = {"error": {"message": body, "type": HTTPStatus(status).phrase, "param": None, "code": status}}
        data = body if isinstance(body, bytes) else dumps(body)
        named = {"Content-Type": "application/json", "Content-Length": len(data)} | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in named.items())
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}\r\n".encode()
        self.transport.write(head if self.parser.get_method() == b"HEAD" else head + data)
        self.replied()

    def replied(self) -> None:
        if not self.keep_alive:
            self.transport.close()


@contextmanager
def scripted(port: int = 0, **options):
    server, loop = Server(Options(**options)), uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(server.start("127.0.0.1", port), loop).result()
        try:
            yield server
        finally:
            server.kill()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def serve(host: str = "127.0.0.1", port: int = 0, **options) -> None:
    """Print the URL once it listens, and serve until a signal ends the process."""

    async def run():
        server = Server(Options(**{"record": False} | options))
        await server.start(host, port)
        print(server.url, flush=True)
        await asyncio.Event().wait()

    uvloop.run(run())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    for option in fields(Options)[:-1]:
        how = {"action": argparse.BooleanOptionalAction} if option.type is bool else {"type": option.type}
        parser.add_argument(f"--{option.name.replace('_', '-')}", **how)
    serve(**vars(parser.parse_args()))
