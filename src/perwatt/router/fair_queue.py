"""The router's queue, in which tenants take fair turns. It keeps nothing of a tenant that has no request in it."""

import bisect
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from perwatt.router.prefixes import NO_PREFIX, Prefix

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Ticket(Generic[T]):
    """One request. The caller gives the fields down to `pace_s`, and reads `replica`."""

    item: T
    prompt_tokens: int = 0
    tenant: str = ""
    rank: int = 0  # its priority among its own tenant's requests, lowest first
    prefix: Prefix = NO_PREFIX
    session: int | None = None
    streams: bool = True  # else its first token comes with its last
    pace_s: float = 0.0
    replica: int | None = None
    tried: frozenset[int] = frozenset()
    reading: bool = False
    place_s: float = 0.0
    number: int = 0  # while it is queued
    home: int | None = None  # the replica that it would rather wait for
    passed: int = 0  # how many later requests have overtaken it
    # As it was sent.
    sent_s: float = 0.0
    first_s: float | None = None
    new_tokens: int = 0  # prompt tokens that are probably not in its replica's cache
    backlog_tokens: int = 0  # other requests' prompt tokens that were ahead of it
    crowd: int = 0  # requests on its replica


def _place(ticket: Ticket[T]) -> tuple[int, float, int]:
    return ticket.rank, ticket.place_s, ticket.number


@dataclass(slots=True)
class _Tenant(Generic[T]):
    last_turn: float
    in_flight: int = 0
    queue: list[Ticket[T]] = field(default_factory=list)
    entry: int = 0  # the number of its one valid entry in the heap


class FairQueue(Generic[T]):
    """The next place goes to the tenant with the fewest in flight, and among those to the one served longest ago."""

    def __init__(self) -> None:
        self.waiting = 0
        self._tenants: dict[str, _Tenant[T]] = {}
        self._heap: list[tuple[int, float, int, str]] = []
        self._numbers = itertools.count(1)
        self._turn = 0

    def add(self, ticket: Ticket[T]) -> None:
        # A newcomer goes ahead of the tenant served last and of no other: ahead of all, newcomers could starve them.
        tenant = self._tenants.setdefault(ticket.tenant, _Tenant(self._turn - 0.5))
        ticket.number = next(self._numbers)
        bisect.insort(tenant.queue, ticket, key=_place)
        self.waiting += 1
        if len(tenant.queue) == 1:
            self._line_up(ticket.tenant)

    def take(self, pick: Callable[[list[Ticket[T]]], int] | None = None) -> Ticket[T]:
        """`pick` may choose another place than the first in the queue of the tenant whose turn it is."""
        while not self._valid(entry := heapq.heappop(self._heap)):
            pass
        tenant = self._tenants[entry[-1]]
        self._turn += 1
        tenant.last_turn = self._turn
        tenant.in_flight += 1
        ticket = self._remove(tenant, pick(tenant.queue) if pick else 0)
        self._line_up(ticket.tenant)
        return ticket

    def done(self, ticket: Ticket[T]) -> None:
        self._tenants[ticket.tenant].in_flight -= 1
        self._line_up(ticket.tenant)

    def withdraw(self, ticket: Ticket[T]) -> None:
        if ticket.number:
            tenant = self._tenants[ticket.tenant]
            self._remove(tenant, bisect.bisect_left(tenant.queue, _place(ticket), key=_place))
            if not tenant.queue:
                self._line_up(ticket.tenant)

    def drop_one(self) -> Ticket[T]:
        queues = (tenant.queue for tenant in self._tenants.values() if tenant.queue)
        ticket = max(queues, key=lambda queue: (len(queue), queue[-1].number))[-1]
        self.withdraw(ticket)
        return ticket

    def _remove(self, tenant: _Tenant[T], position: int) -> Ticket[T]:
        ticket = tenant.queue.pop(position)
        ticket.number = 0
        self.waiting -= 1
        return ticket

    def _line_up(self, name: str) -> None:
        tenant = self._tenants[name]
        tenant.entry = next(self._numbers)
        if tenant.queue:
            heapq.heappush(self._heap, (tenant.in_flight, tenant.last_turn, tenant.entry, name))
        elif not tenant.in_flight:
            del self._tenants[name]
        if len(self._heap) > 2 * len(self._tenants) + 16:
            self._heap = sorted(filter(self._valid, self._heap))

    def _valid(self, entry: tuple[int, float, int, str]) -> bool:
        return entry[-1] in self._tenants and self._tenants[entry[-1]].entry == entry[2]
