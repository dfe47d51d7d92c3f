"""Tips that hold for every engine, each under its own flag: the size of a step, the size of the batch, priority."""

from collections.abc import Iterator
from typing import Any

from perwatt.knobs.families import CLIENT
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import LONG_PROMPT, Advice, Combination, Situation, Tip, power_of_two, within

SMALLEST_STEP = 256  # below it, a GPU spends a step on reading the weights, not on the prompt
LARGEST_STEP = 16384  # above it, a step is all compute already
BUSY_FRONTEND = 256  # streams; with fewer, one API server keeps up
BURSTS = "With many streams: fewer, larger chunks spare the API server. Text arrives in bursts."


def small_step(situation: Situation, step: int) -> int:
    """A token budget per step that is small compared with both the present one and a long prompt."""
    return max(SMALLEST_STEP, min(512, power_of_two(min(step, situation.long_prompt) / 4)))


def step_size(situation: Situation, knob: str, step: int) -> Iterator[Advice]:
    crowded = situation.streams * situation.long_prompt > 2 * step
    if situation.long_prompt < LONG_PROMPT and not crowded:
        yield LeftOut(
            knob,
            f"The prefill chunk matters only with long prompts, and these have about {situation.long_prompt} tokens.",
        )
        return
    base = power_of_two(step)
    smaller = within([small_step(situation, step), base // 2, base // 4, base // 8], SMALLEST_STEP, step - 1)
    larger = within([base * 2, base * 4], step + 1, min(LARGEST_STEP, 2 * situation.streams * situation.long_prompt))
    if situation.one_at_a_time:
        smaller = []
    if not situation.goal.is_latency or (situation.goal.quantity == "ttft" and not situation.has_mixed_lengths):
        values = [*larger, *sorted(smaller[:2], reverse=True)]
    else:
        values = [*smaller[:3], *larger[:1]]
    premise = "Only with long or many prompts: small chunks keep decoding smooth, large ones make prefill cheaper."
    yield from Tip(
        knob, values, premise, situation.payoff(energy=45, throughput=55, ttft=60, tpot=85)
    ).with_first_trial()


def batch_size(situation: Situation, knob: str, slots: int, *, most: int, engines: int = 1) -> Iterator[Advice]:
    """`slots` is the most requests that each of the `engines` runs at once."""
    streams = -(-situation.streams // engines)
    open_loop = not all(request_class.closed for request_class in situation.classes)
    if not situation.one_at_a_time:
        yield LeftOut(f"{knob}=4", "That is advice for one user at a time. Here it would make the others queue.")
    if streams > slots or (open_loop and slots < 64):
        enough = max(2 * slots, 2 ** (streams - 1).bit_length())
        values = within([min(enough, 8 * slots, most), 2 * slots, 4 * slots], slots + 1, min(most, 2 * enough))
        premise = f"More requests may be in flight than the {slots} that can run; a fuller batch shares each step."
        payoff = situation.payoff(energy=85, throughput=95, ttft=80, tpot=5) if streams > slots else 30
        yield from Tip(knob, values, premise, payoff).with_first_trial()
    elif situation.goal.quantity == "tpot" and streams >= 8:
        base = power_of_two(min(streams, slots))
        premise = "A smaller batch makes each token faster, and the requests that it leaves out wait longer."
        yield Tip(knob, [base // 2, base // 4], premise, 50)


def priority(situation: Situation, switch: dict[str, Any], small_steps: dict[str, Any]) -> Iterator[Advice]:
    """`switch` turns priority scheduling on. That only reorders the queue, so it is also tried with `small_steps`."""
    ((knob, value),) = switch.items()
    if len(situation.classes) == 1 and not situation.has_mixed_lengths:
        yield LeftOut(knob, "Priority needs two kinds of request, and this workload has one.")
        return
    sent: int | str
    if len(situation.classes) > 1:
        sender, sent, effect = (
            CLIENT.knob(f"{situation.urgent_class.name}.priority"),
            "high",
            f"Lets {situation.urgent_class.name} jump the queue.",
        )
    else:
        sender, sent = "router.priority-below", power_of_two(situation.urgent_class.typical)
        effect = "The router gives short prompts priority."
    payoff = situation.payoff(energy=15, throughput=10, ttft=90 if len(situation.classes) > 1 else 35, tpot=10)
    yield Tip(knob, [value], "Only with clients that send priority, and best with small prefill chunks.", payoff)
    yield Tip(sender, [sent], f"{effect} Only where the engine schedules by priority.", payoff)
    if situation.long_prompt >= LONG_PROMPT:
        yield Combination(switch | {sender: sent} | small_steps, payoff)
    yield Combination(switch | {sender: sent}, payoff - 30)
