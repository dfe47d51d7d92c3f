"""What the connections share: the replicas, and the dispatcher with its timer."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Collection, Mapping, Sequence

from prometheus_client import generate_latest

from perwatt.router.breaker import FAILURES_TO_OPEN
from perwatt.router.config import RouterConfig
from perwatt.router.downstream import Clients, InProgress
from perwatt.router.health import Backend
from perwatt.router.metrics import Metrics
from perwatt.router.policies import Dispatcher
from perwatt.router.record import Recorder
from perwatt.router.replica import Replica
from perwatt.router.wire import Refusal

log = logging.getLogger("perwatt.router")


class Proxy:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.backends = [Backend(url, index) for index, url in enumerate(config.backends)]
        self.dispatcher: Dispatcher[InProgress] = Dispatcher(config, len(self.backends))
        self.bypass: Dispatcher[InProgress] = Dispatcher(RouterConfig(), len(self.backends))  # no window and no limit
        self.metrics = Metrics()
        self.recorder: Recorder | None = None
        self.clients = Clients(config, self.metrics)
        self.via = b"1.1 perwatt-%b" % os.urandom(4).hex().encode()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_s: float | None = None

    @property
    def listed(self) -> list[Backend]:
        """Those of the file in force. The others only finish what they have."""
        return [self.backends[index] for index in self.dispatcher.listed]

    @property
    def priorities(self) -> Mapping[str, int]:
        return next((backend.priorities for backend in self.backends if backend.priorities), {})

    def backend_for(self, url: str, keep: Collection[Backend]) -> Backend:
        """The one that there is, or a new one in the place of one that is gone. It gets no request yet."""
        if found := next((backend for backend in self.backends if backend.url == url), None):
            return found
        gone = [b for b in self.backends if b not in keep and b not in self.listed and not self._in_flight(b)]
        backend = Backend(url, gone[0].index if gone else len(self.backends))
        if gone:
            gone[0].close()
            self.metrics.forget(gone[0].url)
        place = slice(backend.index, backend.index + 1)
        self.backends[place] = [backend]
        self.dispatcher.replicas[place], self.bypass.replicas[place] = [Replica()], [Replica()]
        return backend

    def configure(self, config: RouterConfig, listed: Sequence[Backend]) -> None:
        if config.slo and config.chosen_policy != "gather":
            log.warning(f"`slo` is ignored: it applies only to the policy gather, not to {config.chosen_policy}.")
        self.config = self.clients.config = config
        self.dispatcher.configure(config)
        self.dispatcher.listed = self.bypass.listed = [backend.index for backend in listed]
        self.dispatch()

    def _in_flight(self, backend: Backend) -> int:
        return sum(each.replicas[backend.index].in_flight for each in (self.dispatcher, self.bypass))

    def dispatch(self, at_least_s: float = 0.0) -> None:
        """Send whatever may go now, and set the timer for what is held."""
        now_s = time.monotonic()
        for ticket in self.dispatcher.release(max(now_s, at_least_s)) + self.bypass.release(now_s):
            assert ticket.replica is not None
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
        was_healthy, healthy, backend.fault = backend.fault is None, fault is None, fault
        if healthy == was_healthy:
            return
        log.info(f"{backend.url} is back." if healthy else f"{backend.url} is down: {fault}.")
        self.dispatcher.replicas[backend.index].healthy = self.bypass.replicas[backend.index].healthy = healthy
        self.dispatch()

    def request_failed(self, backend: Backend, how: str) -> None:
        breaker = self.dispatcher.replicas[backend.index].breaker
        was_open = breaker.is_open
        breaker.failed(time.monotonic())
        if breaker.is_open and not was_open:
            self.metrics.breaker_trips.inc()
            log.info(f"{backend.url} failed {FAILURES_TO_OPEN} requests in a row (it {how}). Others take its place.")

    def request_succeeded(self, backend: Backend, sent_s: float) -> None:
        breaker = self.dispatcher.replicas[backend.index].breaker
        was_open = breaker.is_open
        breaker.succeeded(sent_s)
        if was_open and not breaker.is_open:
            log.info(f"{backend.url} serves requests again.")
            asyncio.get_running_loop().call_soon(self.dispatch)  # Its places are free for the queue.

    def rescue_from(self, backend: Backend) -> None:
        """A replica that hangs closes no connection, so what it has not begun would wait for it."""
        if not all(other.fault for other in self.listed):
            for exchange in [client.exchange for client in self.clients.open if client.exchange]:
                exchange.leave(backend)

    def scrape(self) -> bytes:
        metrics, dispatcher, listed = self.metrics, self.dispatcher, self.listed
        metrics.healthy.clear()
        metrics.breaker_open.clear()
        metrics.in_flight.clear()
        for backend, replica in zip(self.backends, dispatcher.replicas, strict=True):
            if backend in listed:
                metrics.healthy.labels(backend.url).set(replica.healthy and not replica.breaker.is_open)
                metrics.breaker_open.labels(backend.url).set(replica.breaker.is_open)
            if backend in listed or replica.in_flight:
                metrics.in_flight.labels(backend.url).set(replica.in_flight)
        gather = dispatcher.gather
        metrics.needed.set(gather.needed(time.monotonic(), len(listed), dispatcher.waiting) if gather else math.nan)
        metrics.waiting.set(self.dispatcher.waiting)
        metrics.connections.set(len(self.clients.open))
        metrics.buffered.set(self.clients.buffered)
        return generate_latest(metrics.registry)
