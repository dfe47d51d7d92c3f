"""One request, from the queue to the last byte of its reply."""

import asyncio
import re
import time
from http import HTTPStatus

from perwatt.net.connection import CLOSED, Connection, Headers
from perwatt.net.http import why_unreachable
from perwatt.router.downstream import Downstream, InProgress
from perwatt.router.health import Backend
from perwatt.router.policies import Ticket
from perwatt.router.proxy import Proxy
from perwatt.router.record import Row
from perwatt.router.requests import (
    PRIORITY_HEADERS,
    Reading,
    generates,
    priority_number,
    read_request,
    runs_the_model,
    with_pace,
    with_priority,
)
from perwatt.router.usage import Usage
from perwatt.router.wire import Refusal, Request, end_to_end, head, status_line

MAX_DELIVERIES = 3  # a request that crashes its engine must not be shown to every replica
NOT_TAKEN = (502, 503)  # loading, shutting down or full: another replica may have room
_ERROR_EVENT = re.compile(rb'data: ?\{"error": ?\{.{0,2000}"code": ?(\d{3})')


def status_of(http_status: int, first_data: bytes) -> int:
    """An engine that has already sent its head reports an error as the stream's first event, with a code."""
    return int(error[1]) if http_status == 200 and (error := _ERROR_EVENT.match(first_data)) else http_status


class Exchange:
    def __init__(self, proxy: Proxy, client: Downstream, request: Request, path: bytes) -> None:
        self.proxy, self.client, self.request = proxy, client, request
        self.inference = inference = runs_the_model(request.method, path)
        self._generates = inference and generates(path)
        recording = self._generates and proxy.recorder is not None
        self.reading = read = read_request(request, proxy.config, recording=recording) if inference else Reading()
        self._usage = Usage() if recording or (inference and proxy.dispatcher.gather) else None
        self.dispatcher = proxy.dispatcher if inference else proxy.bypass
        self.ticket: Ticket[InProgress] = Ticket(
            self,
            read.prompt_tokens,
            read.tenant,
            read.rank(proxy.priorities),
            read.prefix,
            read.session,
            read.streams,
            read.pace_s,
        )
        self.arrived_s = time.monotonic()
        self.backend: Backend | None = None
        self.begun = False  # the client has had a byte
        self._upstream: Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._repeatable = inference or request.method in (b"GET", b"HEAD", b"OPTIONS")
        self._may_reuse = self._repeatable  # a kept connection can close under a request, which must then be repeated
        self._deliveries = 0

    def send(self, backend: Backend) -> None:
        self.backend, self.client.moved = backend, True
        if self.inference and not self.ticket.tried:
            self.proxy.metrics.wait.observe(time.monotonic() - self.arrived_s)
        if self._may_reuse and (upstream := backend.reuse()):
            self._deliver(backend, upstream)
        else:
            self._connecting = asyncio.create_task(self._connect(backend))

    async def _connect(self, backend: Backend) -> None:
        try:
            upstream = await backend.connect()
        except OSError as error:
            self._connecting = None
            self.proxy.set_health(backend, why_unreachable(error))
            self._retry_or(Refusal(503, "no_replica", "No replica can be reached. Try again shortly."))
        else:
            self._connecting = None
            if upstream.transport.is_closing():
                self._deliveries += 1
                self.failed(CLOSED)
            else:
                self._deliver(backend, upstream)

    def _deliver(self, backend: Backend, upstream: Connection) -> None:
        request, address, body, reading = self.request, backend.address, self.request.body, self.reading
        own: tuple[bytes, ...] = (b"host", b"content-length", b"expect", b"x-forwarded-for")
        added: Headers = []
        if reading.rewrite:
            own += PRIORITY_HEADERS
            body = with_priority(body, reading.given_priority, backend.priorities)
            header = backend.engine.priority_header if backend.engine else None
            if header and (number := priority_number(reading.given_priority, backend.priorities)):
                added.append((header, b"%d" % number))
        if reading.given_pace and self._generates and backend.engine and backend.engine.pacing:
            body = with_pace(body, reading.pace_s, backend.engine.pacing.request_field)
        earlier = [value for name, value in request.headers if name.lower() == b"x-forwarded-for"]
        headers = [(b"Host", address.headers["Host"].encode()), *end_to_end(request.headers, own), *added]
        headers += [(b"Via", self.proxy.via), (b"X-Forwarded-For", b", ".join([*earlier, request.peer]))]
        if body or request.method in (b"POST", b"PUT", b"PATCH"):
            headers.append((b"Content-Length", b"%d" % len(body)))
        self._upstream = upstream
        self._deliveries += 1
        first_line = b"%b %b%b HTTP/1.1" % (request.method, address.root.encode(), request.target)
        upstream.send(self, head(first_line, headers), body)

    def relay(self, upstream: Connection, data: bytes, *, complete: bool) -> None:
        if complete:
            self._upstream = None
        if not self.begun and not self._begin(upstream, data, complete):
            return
        if self._usage:
            self._usage.feed(data)
        if complete:
            self.client.end(data)
            self._finish(str(upstream.status))
        elif data:
            self.client.send(data)

    def _begin(self, upstream: Connection, data: bytes, complete: bool) -> bool:
        if upstream.status >= 500 and self.backend:
            self.backend.check_now.set()
        not_taken = upstream.status in NOT_TAKEN and self.can_move()
        # vLLM sends its head while a request still waits. Kept until the first token, that request can still move.
        if self.inference and not (data or complete or not_taken):
            return False
        if self._judge(status_of(upstream.status, data)) or not_taken:
            self._retry()
            return False
        self.begun = True
        self._free_body()
        self.dispatcher.first_token(self.ticket, time.monotonic() if upstream.status == 200 else None)
        headers = end_to_end(upstream.headers, (b"content-length",))
        if length := upstream.named.get(b"content-length"):
            headers.append((b"Content-Length", length))
        self.client.begin(self.request, status_line(upstream.status, upstream.reason), headers, sized=upstream.sized)
        if self.inference:
            self.proxy.metrics.first_byte.observe(time.monotonic() - self.arrived_s)
        return True

    def _judge(self, status: int) -> bool:
        """Tell the replica's breaker how the reply began. Returns whether the request should go to another replica."""
        if not (self.inference and self.backend):
            return False
        if status == 200:
            self.proxy.request_succeeded(self.backend, self.ticket.sent_s)
        elif status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED:
            self.proxy.request_failed(self.backend, f"gives {status}")
            # One 500 may be the request's own fault. From a replica that is out, as on a trial, it is the replica's.
            return self.backend.index not in self.dispatcher.usable() and self.can_move()
        return False

    def set_reading(self, on: bool) -> None:
        """A slow client slows its own stream at the replica, and costs the router one buffer."""
        if self._upstream and not (transport := self._upstream.transport).is_closing():
            (transport.resume_reading if on else transport.pause_reading)()

    def failed(self, how: str, *, stale: bool = False) -> None:
        if self.backend:
            self.backend.check_now.set()
            if self.inference and not (stale or self.begun):
                self.proxy.request_failed(self.backend, how)
        if stale:
            self._may_reuse = False
            self._deliveries -= 1
            self._retry()
        else:
            self._retry_or(Refusal(502, "replica_failed", f"The replica {how}."))

    def leave(self, backend: Backend) -> None:
        if self.backend is backend and self.can_move():
            self.failed("hangs")

    def time_out(self) -> None:
        if self.backend:  # the wait in the queue is the client's to limit
            self.give_up(Refusal(504, "replica_silent", "The replica was silent for longer than stall_timeout."))

    def cancel(self) -> None:
        self.client.exchange = None
        self._finish("cancelled")

    def give_up(self, refusal: Refusal) -> None:
        if self.begun:
            self.client.cut()
        else:
            self.client.refuse(self.request, refusal)
        self._finish("failed")

    def can_move(self) -> bool:
        safe = self._deliveries == 0 or (self._repeatable and self._deliveries < MAX_DELIVERIES)
        untried = set(self.dispatcher.usable()) - self.ticket.tried - {self.ticket.replica}
        return safe and bool(untried) and not self.begun

    def _retry_or(self, refusal: Refusal) -> None:
        if self.can_move():
            self._retry()
        else:
            self.give_up(refusal)

    def _retry(self) -> None:
        self._leave_backend("retried")
        self.dispatcher.retry(self.ticket)
        self.proxy.dispatch()

    def _finish(self, outcome: str) -> None:
        self._leave_backend(outcome)
        self._free_body()
        now_s, ok, reading = time.monotonic(), outcome == "200", self.reading
        prompt_tokens, output_tokens = self._usage.tokens() if self._usage else (None, 0)
        if self.proxy.recorder and self._generates:
            row = Row(
                timestamp=time.time() - (now_s - self.arrived_s),
                prompt_tokens=prompt_tokens or max(reading.prompt_tokens, 1),
                output_tokens=output_tokens,
                status="ok" if ok else outcome,
                counted=prompt_tokens is not None,
                prefix=reading.prefix,
                estimated_tokens=reading.prompt_tokens,
            )
            self.proxy.recorder.add(row)
        self.dispatcher.finish(self.ticket, now_s if ok else None, output_tokens)
        self.proxy.dispatch()

    def _leave_backend(self, outcome: str) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._upstream:
            self._upstream.drop()
        if self.backend:
            self.proxy.metrics.requests.labels(self.backend.url, outcome).inc()
        self.backend = self._upstream = self._connecting = None

    def _free_body(self) -> None:
        self.proxy.clients.buffered -= len(self.request.body)
        self.request.body = b""
