"""What the catalogue knows about a study, and the advice that it can give.

A tip is a knob with the values that are worth trying. Its payoff, from 0 to 100, says how much it is expected to
help, and decides the order in which the search tries the knobs.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from perwatt.engines.defaults import in_force
from perwatt.records.metric import Metric
from perwatt.records.plan import LeftOut, Lever, Proposal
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
    peak_concurrency: int  # a closed loop's streams, or the most arrivals within one second
    closed: bool
    limited: tuple[str, ...] = ()  # the latencies that it has an SLO on: ttft, tpot or e2e
    shares_prefix: bool = False
    real_text: bool = False


class Model(Struct, frozen=True, kw_only=True):
    weight_bytes: float
    kv_bytes_per_token: float
    widths: tuple[int, ...]  # the degrees of tensor parallelism that its heads allow
    has_mtp: bool = False
    quantized: bool = False
    state_block_bytes: float = 0.0  # of a hybrid model: vLLM starts only if its cache has one for each of max-num-seqs


class Situation(Struct, frozen=True, kw_only=True):
    facts: RigFacts
    goal: Metric
    classes: list[Traffic]
    gpus: int = 0  # how many a layout may use
    model: Model | None = None  # None where its shape is not known
    published_head: str | None = None
    draft: str | None = None  # the head that may be used: the user's, or the published one if it is at hand
    quantize: bool = False
    resting_share: float = 0.0  # of the time, in which the GPU has had no work for seconds

    @property
    def streams(self) -> int:
        """About how many requests are in flight at once."""
        return sum(request_class.peak_concurrency for request_class in self.classes)

    @property
    def one_at_a_time(self) -> bool:
        return self.streams == 1 and all(request_class.closed for request_class in self.classes)

    @property
    def long_prompt(self) -> int:
        """The 95th percentile of the prompt length, in the class where that is highest."""
        return max(request_class.long for request_class in self.classes)

    @property
    def has_mixed_lengths(self) -> bool:
        """Whether short prompts can be stuck behind long ones."""
        return self.long_prompt >= max(
            LONG_PROMPT, MIXED_RATIO * min(request_class.short for request_class in self.classes)
        )

    @property
    def urgent_class(self) -> Traffic:
        """The class that the goal names, or else one with an SLO on TTFT, or else the one with the shortest prompts."""
        named = [request_class for request_class in self.classes if request_class.name == self.goal.request_class]
        return (
            named[0]
            if named
            else min(
                self.classes, key=lambda request_class: ("ttft" not in request_class.limited, request_class.typical)
            )
        )

    def flag(self, name: str) -> Any:
        return in_force(name, {}, self.facts)

    def flag_number(self, name: str, guess: int) -> int:
        """A flag's number in the baseline, or the guess where that can't be told."""
        value = self.flag(name)
        return value if isinstance(value, int) and value > 0 else guess

    def payoff(self, *, energy: int, throughput: int, ttft: int, tpot: int) -> int:
        """Pick a tip's payoff for the study's goal, or for an SLO that the tip may be needed to meet."""
        payoffs = {"energy": energy, "throughput": throughput, "ttft": ttft, "tpot": tpot, "e2e": (ttft + tpot) // 2}
        return max(
            [
                payoffs[self.goal.quantity],
                *(payoffs[limit] * 3 // 4 for request_class in self.classes for limit in request_class.limited),
            ]
        )


class Tip(Proposal, frozen=True):
    payoff: int = 50  # A knob that the catalogue does not know comes after the strong tips, and before the weak.

    def with_first_trial(self) -> Iterator["Advice"]:
        """The tip, and a trial of its first value."""
        yield self
        if self.values:
            yield Combination({self.knob: self.values[0]}, self.payoff)


class Combination(Struct, frozen=True):
    """Settings that get a trial together, whatever the model expects of them."""

    settings: dict[str, Any]
    payoff: int


Advice = Tip | Combination | Lever | LeftOut


def lever_advice(lever: Lever, premise: str, payoff: int) -> Iterator[Advice]:
    """The lever, a tip for each of its knobs, and a trial of its first step for a study that fits no pace."""
    steps = sorted(lever.steps, key=lambda step: abs(lever.steps.index(step) - lever.first))
    for knob in steps[0]:
        yield Tip(knob, [step[knob] for step in steps], premise, payoff)
    yield Combination(steps[0], payoff)
    yield lever


def power_of_two(number: float) -> int:
    return int(2 ** round(math.log2(max(1, number))))


def within(values: Iterable[int], low: float, high: float) -> list[int]:
    return [value for value in dict.fromkeys(values) if low <= value <= high]
