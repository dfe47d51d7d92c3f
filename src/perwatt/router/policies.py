"""When a request leaves the router, and for which replica. No I/O and no clock: the proxy and the simulator drive it.

`submit` an arrival; report its `first_token` and its `finish`. After each of those, and when the time reaches
`due_s`, call `release` for the tickets to send, then `shed` for those to refuse.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from perwatt.router.affinity import Affinity
from perwatt.router.config import RouterConfig
from perwatt.router.fair_queue import FairQueue, Ticket
from perwatt.router.gather import Gather
from perwatt.router.replica import TOKENS_PER_PLACE, Replica

__all__ = ["Dispatcher", "Ticket"]

T = TypeVar("T")

TOGETHER = 4  # how many similar-sized prompts share a replica before load decides instead
GIVE_WAY_S_PER_TOKEN = 0.001  # how long a queued prompt lets shorter ones pass, per token of its length
MOST_PASSED = 16  # how often a queued request may be passed by one whose cache is on a free replica
RECENT = 64  # how many recent requests decide whether prompt sizes are mixed


def size_of(prompt_tokens: int) -> int:
    """Prompts of one size are within a factor of two of each other, or all under 128 tokens."""
    return (prompt_tokens >> 7).bit_length()


@dataclass(slots=True)
class _Group(Generic[T]):
    due_s: float
    tickets: dict[Ticket[T], None] = field(default_factory=dict)


class Dispatcher(Generic[T]):
    def __init__(self, config: RouterConfig, replicas: int) -> None:
        self.replicas = [Replica() for _ in range(replicas)]
        self.listed = list(range(replicas))  # in the file's order; the others only finish what they have
        self.gather: Gather | None = None
        self._affinity = Affinity(self.replicas)
        self._held: dict[int, _Group[T]] = {}
        self._turns: FairQueue[T] = FairQueue()
        self._recent_sizes: deque[int] = deque(maxlen=RECENT)
        self._sent = 0
        self.configure(config)

    def configure(self, config: RouterConfig) -> None:
        """At any time. What was learnt is kept where it still holds."""
        if config.chosen_policy != "gather":
            self.gather = None
        elif not self.gather or config.slo != self.config.slo:
            self.gather = Gather(self.replicas, config.slo)
        self.config: RouterConfig = config
        self.policy = config.chosen_policy

    @property
    def waiting(self) -> int:
        return self._turns.waiting + sum(len(group.tickets) for group in self._held.values())

    @property
    def due_s(self) -> float | None:
        """When the next held request must go."""
        return min(group.due_s for group in self._held.values()) if self._held else None

    def submit(self, ticket: Ticket[T], now_s: float) -> None:
        ticket.place_s = now_s
        if self.config.follows_prefixes and self.config.max_in_flight:
            ticket.home = self._affinity.home_of(ticket, self.usable())
        if self.policy != "length":
            self._turns.add(ticket)
            return
        size, due_s = size_of(ticket.prompt_tokens), now_s + self.config.window_for(ticket.tenant)
        ticket.place_s += ticket.prompt_tokens * GIVE_WAY_S_PER_TOKEN
        self._recent_sizes.append(size)
        group = self._held.setdefault(size, _Group(due_s))
        group.due_s = min(group.due_s, due_s)  # an arrival can bring its group's time forward, never put it off
        group.tickets[ticket] = None

    def release(self, now_s: float) -> list[Ticket[T]]:
        """The tickets to send now, in order, each with its `replica` set."""
        for size in [size for size, group in self._held.items() if group.due_s <= now_s]:
            for ticket in self._held.pop(size).tickets:
                self._turns.add(ticket)
        released = []
        while self._turns.waiting and (free := self._free()):
            ticket = self._turns.take(partial(_pick, free) if self.config.follows_prefixes else None)
            if (index := self._choose_for_trial(ticket, now_s)) is None:
                index = self._choose(ticket, [i for i in free if i not in ticket.tried] or free, now_s)
            self._place(ticket, index, now_s)
            released.append(ticket)
        return released

    def shed(self) -> list[Ticket[T]]:
        """The tickets beyond the queue's limit. They are the last of whichever tenant has most waiting."""
        return [self._turns.drop_one() for _ in range(self._turns.waiting - self.config.max_queue)]

    def first_token(self, ticket: Ticket[T], now_s: float | None = None) -> None:
        """Without a time, it was no token but an error."""
        if ticket.reading and ticket.replica is not None:
            replica, size = self.replicas[ticket.replica], size_of(ticket.prompt_tokens)
            replica.reading[size] -= 1
            replica.reading_tokens[size] -= ticket.prompt_tokens
            if ticket.streams:
                del replica.unread[ticket]
                replica.unread_tokens -= ticket.new_tokens
            ticket.reading, ticket.first_s = False, now_s
            if self.gather:
                self.gather.first_token(ticket)

    def finish(self, ticket: Ticket[T], now_s: float | None = None, output_tokens: int = 0) -> None:
        """It got its whole reply, or without a time it failed or left, at any stage. A second call does nothing."""
        size = size_of(ticket.prompt_tokens)
        if ticket.replica is not None:
            self.first_token(ticket)
            if self.gather and now_s is not None:
                self.gather.finished(ticket, self.replicas[ticket.replica].in_flight, now_s, output_tokens)
            self.replicas[ticket.replica].in_flight -= 1
            self._turns.done(ticket)
            ticket.replica = None
        elif (group := self._held.get(size)) and ticket in group.tickets:
            del group.tickets[ticket]
            if not group.tickets:
                del self._held[size]
        else:
            self._turns.withdraw(ticket)

    def retry(self, ticket: Ticket[T]) -> None:
        """Its replica failed it. It keeps its place in the queue, is not held again, and prefers another replica."""
        if ticket.replica is not None:
            ticket.tried |= {ticket.replica}
        self.finish(ticket)
        self._turns.add(ticket)

    def usable(self) -> list[int]:
        """The healthy replicas whose breaker is closed. Neither test rules out all, since trying loses nothing."""
        healthy = [i for i in self.listed if self.replicas[i].healthy] or self.listed
        return [i for i in healthy if not self.replicas[i].breaker.is_open] or healthy

    def _free(self) -> list[int]:
        limit = self.config.max_in_flight
        return [i for i in self.usable() if limit is None or self.replicas[i].in_flight < limit]

    def _choose_for_trial(self, ticket: Ticket[T], now_s: float) -> int | None:
        """A replica whose open breaker is due for a trial. A request that has failed once is not used for that."""
        limit = self.config.max_in_flight or math.inf
        for index in () if ticket.tried else self.listed:
            replica = self.replicas[index]
            if replica.breaker.trial_is_due(now_s) and replica.healthy and replica.in_flight < limit:
                replica.breaker.begin_trial(now_s)
                return self._affinity.choose(ticket, [index]) if self.config.follows_prefixes else index
        return None

    def _choose(self, ticket: Ticket[T], free: list[int], now_s: float) -> int:
        replicas = self.replicas
        if self.gather:
            free = self.gather.open_to(ticket, self.usable(), free, now_s)
        if self.config.follows_prefixes:
            return self._affinity.choose(ticket, free)
        if self.policy == "round-robin":
            return min(free, key=lambda i: replicas[i].last_turn)
        if self.policy == "least-load":
            return min(free, key=lambda i: (replicas[i].in_flight, replicas[i].last_turn))
        # Gathering prompts of one size keeps a replica clear for the others. With no others, it only leaves one idle.
        mixed = max(self._recent_sizes, default=0) - min(self._recent_sizes, default=0) >= 2
        size = size_of(ticket.prompt_tokens)

        def cost(i: int) -> tuple[float, int, int]:
            longer = sum(tokens for other, tokens in replicas[i].reading_tokens.items() if other > size)
            alike = replicas[i].reading[size] % TOGETHER if mixed else 0
            return replicas[i].in_flight - alike + longer / TOKENS_PER_PLACE, -alike, replicas[i].last_turn

        return min(free, key=cost)

    def _place(self, ticket: Ticket[T], index: int, now_s: float) -> None:
        replica, size = self.replicas[index], size_of(ticket.prompt_tokens)
        self._sent += 1
        replica.in_flight += 1
        replica.last_turn = self._sent
        replica.reading[size] += 1
        replica.reading_tokens[size] += ticket.prompt_tokens
        ticket.replica, ticket.reading = index, True
        ticket.sent_s, ticket.crowd, ticket.backlog_tokens = now_s, replica.in_flight, replica.unread_tokens
        if ticket.streams:
            replica.unread[ticket] = None
            replica.unread_tokens += ticket.new_tokens


def _pick(free: list[int], queue: list[Ticket[T]]) -> int:
    """With every replica full, places come free one at a time, and the first in line would take any."""
    first = queue[0]
    for place, ticket in enumerate(queue[:MOST_PASSED]):
        if first.passed >= MOST_PASSED or ticket.rank != first.rank:
            break
        if ticket.home is None or ticket.home in free:
            for earlier in queue[:place]:
                earlier.passed += 1
            return place
    return 0
