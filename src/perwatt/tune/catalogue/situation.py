"""The facts that a tip's premise is judged on, and the forms in which a tip answers."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from perwatt.engines.defaults import in_force
from perwatt.records.metric import Metric
from perwatt.records.plan import LeftOut, Proposal
from perwatt.records.rig_facts import RigFacts

LONG_PROMPT = 512  # tokens; below it, a prefill is over within about one step
MIXED_RATIO = 3  # prompts that differ less in length take about as long as each other


class Traffic(Struct, frozen=True, kw_only=True):
    """One class. Lengths are in tokens: `short` and `long` are the prompts' 10th and 95th percentiles."""

    name: str
    short: int
    typical: int
    long: int
    longest: int  # prompt and output together
    output: int
    at_once: int  # a closed loop's streams, or the most arrivals within one second
    closed: bool
    limited: tuple[str, ...] = ()  # the latencies that it has an SLO on: ttft, tpot or e2e
    shares_prefix: bool = False
    real_text: bool = False


class Model(Struct, frozen=True, kw_only=True):
    weight_bytes: float
    kv_bytes_per_token: float
    widths: tuple[int, ...]  # the degrees of tensor parallelism that its heads allow
    has_mtp: bool = False


class Situation(Struct, frozen=True, kw_only=True):
    facts: RigFacts
    goal: Metric
    classes: list[Traffic]
    gpus: int = 0  # how many a layout may use
    model: Model | None = None  # None where its shape is not known

    @property
    def streams(self) -> int:
        return sum(kind.at_once for kind in self.classes)

    @property
    def one_at_a_time(self) -> bool:
        return self.streams == 1 and all(kind.closed for kind in self.classes)

    @property
    def long(self) -> int:
        return max(kind.long for kind in self.classes)

    @property
    def mixed(self) -> bool:
        """Short prompts can be stuck behind long ones."""
        return self.long >= max(LONG_PROMPT, MIXED_RATIO * min(kind.short for kind in self.classes))

    @property
    def urgent(self) -> Traffic:
        """The class that the goal names, or else one with an SLO on TTFT, or else the one with the shortest prompts."""
        named = [kind for kind in self.classes if kind.name == self.goal.request_class]
        return named[0] if named else min(self.classes, key=lambda kind: ("ttft" not in kind.limited, kind.typical))

    def flag(self, name: str) -> Any:
        return in_force(name, {}, self.facts)

    def count(self, name: str, guess: int) -> int:
        """A flag's number in the baseline, or the guess where that can't be told."""
        value = self.flag(name)
        return value if isinstance(value, int) and value > 0 else guess

    def promise(self, *, energy: int, throughput: int, ttft: int, tpot: int) -> int:
        """Picks a tip's promise, from 0 to 100, for the goal in force, or for an SLO that may need it first."""
        promises = {"energy": energy, "throughput": throughput, "ttft": ttft, "tpot": tpot, "e2e": (ttft + tpot) // 2}
        return max(
            [
                promises[self.goal.quantity],
                *(promises[limit] * 3 // 4 for kind in self.classes for limit in kind.limited),
            ]
        )


class Tip(Proposal, frozen=True):
    promise: int = 50  # of 100. A knob that only the user knows comes after the strong tips, and before the weak.

    def as_first_guess(self) -> Iterator["Advice"]:
        """The tip, and its first value as a move."""
        yield self
        if self.values:
            yield Move({self.knob: self.values[0]}, self.promise)


class Move(Struct, frozen=True):
    """A first guess: settings to try as one."""

    settings: dict[str, Any]
    promise: int


Advice = Tip | Move | LeftOut


def power_of_two(number: float) -> int:
    return int(2 ** round(math.log2(max(1, number))))


def within(values: Iterable[int], low: float, high: float) -> list[int]:
    return [value for value in dict.fromkeys(values) if low <= value <= high]
