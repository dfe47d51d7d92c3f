"""The policy `affinity`: a request goes where its prompt's start was read before, unless that replica is too busy."""

from collections.abc import Sequence
from typing import Any

from perwatt.router.fair_queue import Ticket
from perwatt.router.prefixes import Recent
from perwatt.router.replica import TOKENS_PER_PLACE, Replica

KEYS_IN_ALL, LEAST_KEYS = 1 << 17, 1 << 10  # prefix keys to remember: the total, and the minimum per replica
SESSIONS = 1 << 16
MIN_SAVED_TOKENS = 128  # a shorter shared prefix saves no measurable time
POPULAR_FORKS = 3  # a prefix that this many prompts branch from is a system prompt, not a conversation
# A replica is overloaded if it has far more requests, or far more queued prefill, than another.
BUSIER_TIMES, BUSIER_BY = 1.5, 6
BACKLOG_TIMES, BACKLOG_BY_TOKENS = 2, 4096  # the allowed backlog is this multiple of the cached tokens, plus a constant
# A popular prefix spreads to another replica when its own had so many more of the recent requests.
OVER_MEAN, OVER_LEAST, OVER_BY = 1.25, 2, 2
RECENT_EACH = 128  # the counts of recent requests are halved when one passes this


class Affinity:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._sessions: Recent[int] = Recent(SESSIONS)
        self._forks: Recent[int] = Recent(SESSIONS)

    def home_of(self, ticket: Ticket[Any], among: Sequence[int]) -> int | None:
        """The replica with the best cache hit, ignoring load. None if no single replica is best."""
        if ticket.session is not None and (home := self._sessions.get(ticket.session)) in among:
            return home
        depths = {i: self._replicas[i].prefixes.depth(ticket.prefix.keys) for i in among}
        deepest = max(depths.values())
        homes = [i for i in among if depths[i] == deepest]
        return homes[0] if deepest and len(homes) == 1 else None

    def choose(self, ticket: Ticket[Any], among: Sequence[int]) -> int:
        """Also sets the ticket's `new_tokens`, and remembers where it went."""
        replicas, (keys, ends) = self._replicas, ticket.prefix
        depths = {i: replicas[i].prefixes.depth(keys) for i in among}
        held = {i: ends[depth - 1] if depth else 0 for i, depth in depths.items()}
        forks = self._count_fork(keys[deepest - 1]) if (deepest := max(depths.values())) else 0
        lightest = min(among, key=self._load)
        candidates = [i for i in among if not self._much_busier(i, lightest, held[i] - held[lightest])]
        if ticket.session is not None and (home := self._sessions.get(ticket.session)) in candidates:
            chosen = home
        elif forks < POPULAR_FORKS:
            chosen = min(candidates, key=lambda i: (-depths[i], self._load(i)))
        elif max(held.values()) - held[lightest] < MIN_SAVED_TOKENS:
            chosen = lightest
        else:
            recent = [replicas[i].recent_requests for i in among]
            fair = min(OVER_MEAN * sum(recent) / len(recent), OVER_LEAST * min(recent)) + OVER_BY
            candidates = [i for i in candidates if replicas[i].recent_requests < fair] or candidates
            chosen = min(candidates, key=lambda i: (-depths[i], self._load(i)))
        assert chosen is not None
        ticket.new_tokens = max(ticket.prompt_tokens - held[chosen], 0)
        self._remember(ticket, chosen)
        return chosen

    def _load(self, index: int) -> tuple[float, float, int]:
        replica = self._replicas[index]
        return replica.in_flight + replica.unread_tokens / TOKENS_PER_PLACE, replica.recent_requests, replica.last_turn

    def _much_busier(self, index: int, than: int, saved_tokens: int) -> bool:
        replica, other = self._replicas[index], self._replicas[than]
        backlog = replica.unread_tokens - other.unread_tokens
        crowded = replica.in_flight > BUSIER_TIMES * other.in_flight + BUSIER_BY
        return crowded or backlog > BACKLOG_TIMES * max(saved_tokens, 0) + BACKLOG_BY_TOKENS

    def _count_fork(self, key: int) -> int:
        """Count the prompts that extend this prefix: one for a conversation, many for a system prompt."""
        self._forks.update({key: (forks := (self._forks.get(key) or 0) + 1)})
        return forks

    def _remember(self, ticket: Ticket[Any], index: int) -> None:
        replica = self._replicas[index]
        replica.prefixes.size = max(KEYS_IN_ALL // len(self._replicas), LEAST_KEYS)
        replica.prefixes.update(dict.fromkeys(ticket.prefix.keys))
        if ticket.session is not None:
            self._sessions.update({ticket.session: index})
        replica.recent_requests += 1
        if replica.recent_requests > RECENT_EACH:
            for each in self._replicas:
                each.recent_requests /= 2
