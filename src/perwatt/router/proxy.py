"""What the connections share: the replicas, the dispatcher and its timer, and the limits."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from perwatt.router.config import RouterConfig
from perwatt.router.downstream import Downstream
from perwatt.router.exchange import Exchange
from perwatt.router.metrics import Metrics
from perwatt.router.policies import Dispatcher
from perwatt.router.requests import runs_the_model
from perwatt.router.upstream import Backend
from perwatt.router.wire import Headers, Refusal, Request

log = logging.getLogger("perwatt.router")


class Proxy:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.backends = [Backend(url, index) for index, url in enumerate(config.backends)]
        self.dispatcher: Dispatcher[Exchange] = Dispatcher(config, len(self.backends))
        self.bypass: Dispatcher[Exchange] = Dispatcher(RouterConfig(), len(self.backends))  # no window and no limit
        self.clients: set[Downstream] = set()
        self.metrics = Metrics()
        self.buffered = 0  # bytes of request bodies
        self.draining = False
        self.via = b"1.1 perwatt-%b" % os.urandom(4).hex().encode()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_s: float | None = None

    @property
    def priorities(self) -> Mapping[str, int]:
        return next((backend.priorities for backend in self.backends if backend.priorities), {})

    def reserve(self, size: int) -> None:
        if self.buffered + size > self.config.max_buffer_mb * (1 << 20):
            raise Refusal(429, "buffer_full", "The router holds too many request bodies. Try again shortly.")
        self.buffered += size

    def handle(self, client: Downstream, request: Request) -> None:
        path = unquote_to_bytes(request.target.partition(b"?")[0])
        try:
            own = self._own_reply(request, path)
        except Refusal as refusal:
            own = refusal.reply()
        if own:
            self.buffered -= len(request.body)
            client.answer(request, *own)
            return
        client.exchange = exchange = Exchange(self, client, request, inference=runs_the_model(request.method, path))
        exchange.dispatcher.submit(exchange.ticket, exchange.arrived_s)
        self.dispatch()

    def _own_reply(self, request: Request, path: bytes) -> tuple[int, Headers, bytes] | None:
        if b".." in path.split(b"/"):
            raise Refusal(400, "bad_request", "A path may not hold `..`.")
        if b"via" in request.named and any(value == self.via for _, value in request.headers):
            raise Refusal(508, "loop", "This router is among its own backends.")
        if request.method not in (b"GET", b"HEAD"):
            return None
        if path == b"/metrics":
            return 200, [(b"Content-Type", b"text/plain; version=0.0.4; charset=utf-8")], self.metrics.scrape(self)
        if path != b"/health":
            return None
        if self.draining:
            raise Refusal(503, "draining", "The router is shutting down.")
        if not any(backend.healthy for backend in self.backends):
            raise Refusal(503, "no_replica", "No replica is healthy.")
        return 200, [], b""

    def dispatch(self, at_least_s: float = 0.0) -> None:
        """Send whatever may go now, and set the timer for what is held."""
        now_s = time.monotonic()
        for ticket in self.dispatcher.release(max(now_s, at_least_s)) + self.bypass.release(now_s):
            assert ticket.replica is not None
            if ticket.item.inference and not ticket.tried:
                self.metrics.wait.observe(now_s - ticket.item.arrived_s)
            ticket.item.send(self.backends[ticket.replica])
        for ticket in self.dispatcher.shed():
            ticket.item.give_up(Refusal(429, "queue_full", "The router's queue is full. Try again shortly."))
        if (due_s := self.dispatcher.due_s) != self._timer_due_s:
            if self._timer:
                self._timer.cancel()
            self._timer_due_s = due_s
            if due_s is not None:
                # The loop's timers count whole milliseconds. Rounded down, the window is never overrun.
                delay_s = math.floor((due_s - now_s) * 1000) / 1000
                self._timer = asyncio.get_running_loop().call_later(delay_s, self.dispatch, due_s)

    def set_health(self, backend: Backend, fault: str | None) -> None:
        if backend.healthy == (healthy := fault is None):
            return
        log.info(f"{backend.url} is back." if healthy else f"{backend.url} is down: {fault}.")
        backend.healthy = healthy
        self.dispatcher.replicas[backend.index].healthy = self.bypass.replicas[backend.index].healthy = healthy
        self.dispatch()

    def rescue_from(self, backend: Backend) -> None:
        """A replica that hangs closes no connection, so what it has not begun would wait for it."""
        if any(other.healthy for other in self.backends):
            for exchange in [client.exchange for client in self.clients]:
                if exchange and exchange.backend is backend and exchange.can_move():
                    exchange.failed("hangs")
