"""Tips that hold for every engine, each under its own flag: the size of a step, the size of the batch, priority."""

from collections.abc import Iterator
from typing import Any

from perwatt.knobs.families import CLIENT
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import LONG_PROMPT, Advice, Move, Situation, Tip, power_of_two, within

SMALLEST_STEP = 256  # below it, a GPU spends a step on reading the weights, not on the prompt
LARGEST_STEP = 16384  # above it, a step is all compute already
BUSY_FRONTEND = 256  # streams; with fewer, one API server keeps up
BURSTS = "With many streams: fewer, larger chunks spare the API server. Text arrives in bursts."


def small_step(s: Situation, step: int) -> int:
    """A step that is short beside both the present one and a long prompt."""
    return max(SMALLEST_STEP, min(512, power_of_two(min(step, s.long) / 4)))


def step_size(s: Situation, knob: str, step: int) -> Iterator[Advice]:
    crowded = s.streams * s.long > 2 * step
    if s.long < LONG_PROMPT and not crowded:
        yield LeftOut(knob, f"The prefill chunk matters only with long prompts, and these have about {s.long} tokens.")
        return
    base = power_of_two(step)
    smaller = within([small_step(s, step), base // 2, base // 4, base // 8], SMALLEST_STEP, step - 1)
    larger = within([base * 2, base * 4], step + 1, min(LARGEST_STEP, 2 * s.streams * s.long))
    if s.one_at_a_time:
        smaller = []
    if not s.goal.is_latency or (s.goal.quantity == "ttft" and not s.mixed):
        values = [*larger, *sorted(smaller[:2], reverse=True)]
    else:
        values = [*smaller[:3], *larger[:1]]
    premise = "Only with long or many prompts: small chunks keep decoding smooth, large ones make prefill cheaper."
    yield from Tip(knob, values, premise, s.promise(energy=45, throughput=55, ttft=60, tpot=85)).as_first_guess()


def batch_size(s: Situation, knob: str, slots: int, *, most: int, engines: int = 1) -> Iterator[Advice]:
    """`slots` is the most requests that each of so many `engines` runs at once."""
    streams = -(-s.streams // engines)
    open_loop = not all(kind.closed for kind in s.classes)
    if not s.one_at_a_time:
        yield LeftOut(f"{knob}=4", "That is advice for one user at a time. Here it would make the others queue.")
    if streams > slots or (open_loop and slots < 64):
        enough = max(2 * slots, 2 ** (streams - 1).bit_length())
        values = within([min(enough, 8 * slots, most), 2 * slots, 4 * slots], slots + 1, min(most, 2 * enough))
        premise = f"More requests may be in flight than the {slots} that can run; a fuller batch shares each step."
        promise = s.promise(energy=85, throughput=95, ttft=80, tpot=5) if streams > slots else 30
        yield from Tip(knob, values, premise, promise).as_first_guess()
    elif s.goal.quantity == "tpot" and streams >= 8:
        base = power_of_two(min(streams, slots))
        premise = "A smaller batch makes each token faster, and the requests that it leaves out wait longer."
        yield Tip(knob, [base // 2, base // 4], premise, 50)


def priority(s: Situation, switch: dict[str, Any], small_steps: dict[str, Any]) -> Iterator[Advice]:
    """`switch` makes the engine heed priority. It reorders only the queue, so it also wants `small_steps`."""
    ((knob, value),) = switch.items()
    if len(s.classes) == 1 and not s.mixed:
        yield LeftOut(knob, "Priority needs two kinds of request, and this workload has one.")
        return
    sent: int | str
    if len(s.classes) > 1:
        sender, sent, effect = CLIENT.knob(f"{s.urgent.name}.priority"), "high", f"Lets {s.urgent.name} jump the queue."
    else:
        sender, sent = "router.priority-below", power_of_two(s.urgent.typical)
        effect = "The router gives short prompts priority."
    promise = s.promise(energy=15, throughput=10, ttft=90 if len(s.classes) > 1 else 35, tpot=10)
    yield Tip(knob, [value], "Only with clients that send priority, and best with small prefill chunks.", promise)
    yield Tip(sender, [sent], f"{effect} Only where the engine schedules by priority.", promise)
    if s.long >= LONG_PROMPT:
        yield Move(switch | {sender: sent} | small_steps, promise)
    yield Move(switch | {sender: sent}, promise - 30)
