"""What the policies know of a replica."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from perwatt.router.breaker import Breaker
from perwatt.router.fair_queue import Ticket
from perwatt.router.prefixes import Recent

TOKENS_PER_PLACE = 128  # so many prompt tokens ahead of a request weigh as much as one running request beside it


@dataclass(slots=True, eq=False)
class Replica:
    healthy: bool = True  # by its health check
    breaker: Breaker = field(default_factory=Breaker)
    in_flight: int = 0
    last_turn: int = 0
    # Prompts that were sent and have no first token yet, by size.
    reading: Counter[int] = field(default_factory=Counter)
    reading_tokens: Counter[int] = field(default_factory=Counter)
    # Those of them that stream, oldest first, and their tokens that its cache should lack.
    unread: dict[Ticket[Any], None] = field(default_factory=dict)
    unread_tokens: int = 0
    prefixes: Recent[None] = field(default_factory=lambda: Recent(0))
    recent_requests: float = 0.0
