"""Speculation and lower precision: they make an engine faster, and can change its text. The output gate checks them."""

from collections.abc import Callable, Iterator
from typing import Any

from perwatt.engines.setting_rules import SPECULATION_FLAGS
from perwatt.records.metric import ENERGY
from perwatt.records.plan import LeftOut, Lever
from perwatt.tune.catalogue.draft_heads import method_of
from perwatt.tune.catalogue.situation import Advice, Situation, lever_advice

LONG_CONTEXT = 1024  # tokens; below it, attention reads little beside the weights
# With more streams than this, a batch has no compute to spare for drafts. An open loop's count is that of its bursts.
MAX_CLOSED_STREAMS, MAX_OPEN_STREAMS = 32, 128
DRAFT_LENGTHS = (1, 2, 3, 4, 6)
USUAL_DRAFT_LENGTH = 3
NGRAM_LENGTHS = (2, 4, 8)  # An n-gram's drafts cost nothing to make, and a copied passage is right to its end.
USUAL_NGRAM_LENGTH = 4
NEEDS_CONSENT = "Lower precision changes the model's output a little. Add --quantize to let tune try it."

# An engine's settings for a method (`mtp`, `ngram`, or that of the draft head) and a draft length. They are empty
# where the engine lacks the method.
Spelling = Callable[[str, int], dict[str, Any]]


def speculation(situation: Situation, knob: str, spelling: Spelling) -> Iterator[Advice]:
    """`knob` is the flag that turns it on."""
    if any(flag.startswith(SPECULATION_FLAGS) for flag in situation.facts.flags):
        yield LeftOut(knob, "The command speculates already.")
        return
    closed = any(request_class.closed for request_class in situation.classes)
    if situation.streams > (MAX_CLOSED_STREAMS if closed else MAX_OPEN_STREAMS):
        yield LeftOut(knob, f"Speculation pays with few streams, and this workload has about {situation.streams}.")
        return
    has_mtp = bool(situation.model and situation.model.has_mtp)
    methods = [method_of(situation.draft)] if situation.draft else []
    methods += ["mtp"] if has_mtp else []
    payoff = situation.payoff(energy=70, throughput=70, ttft=10, tpot=90)
    premise = "A step checks several guessed tokens. A head guesses any text; ngram only what copies the prompt."
    heads = [lever for method in methods if (lever := _lever(spelling, method, DRAFT_LENGTHS, USUAL_DRAFT_LENGTH))]
    for lever in heads:
        yield from lever_advice(lever, premise, payoff)
    if not heads:
        yield LeftOut(f"{knob} (draft head)", _why_no_head(situation))
    own_prompts = any(request_class.real_text for request_class in situation.classes)
    # Without the user's prompts it is a long shot, and worth a start only where a pace has no other room.
    last_resort = not heads and not closed and situation.goal == ENERGY and situation.facts.makes_text
    if not own_prompts and not last_resort:
        yield LeftOut(f"{knob} (ngram)", "It helps only where replies copy the prompt. Give yours with --prompts.")
    elif lever := _lever(spelling, "ngram", NGRAM_LENGTHS, USUAL_NGRAM_LENGTH):
        yield from lever_advice(lever, premise, payoff // 2)


def eight_bit_weights(situation: Situation, knob: str, value: str) -> Iterator[Advice]:
    if not situation.facts.on_gpu or "quantization" in situation.facts.flags:
        return
    if situation.model and situation.model.quantized:
        yield LeftOut(knob, "The weights are quantized already.")
    elif not situation.quantize:
        yield LeftOut(knob, NEEDS_CONSENT)
    else:
        premise = "A decode step reads half as many bytes. It must pass the fidelity gate."
        payoff = situation.payoff(energy=72, throughput=75, ttft=60, tpot=80)
        yield from lever_advice(Lever([{knob: value}], speeds_up=True), premise, payoff)


def eight_bit_cache(situation: Situation, settings: dict[str, Any]) -> Iterator[Advice]:
    name = " and ".join(settings)
    context = max(request_class.typical + request_class.output for request_class in situation.classes)
    if not situation.facts.on_gpu:
        yield LeftOut(name, "An 8-bit KV cache pays on a GPU, and none is in use.")
    elif context * situation.streams < 8 * LONG_CONTEXT and context < LONG_CONTEXT:
        yield LeftOut(name, "An 8-bit KV cache pays only with long contexts or many streams.")
    elif not situation.quantize:
        yield LeftOut(name, NEEDS_CONSENT)
    else:
        # It gains little, and is the likeliest to fail the gate, so it is no part of the first trial.
        premise = "With long contexts or many streams, it halves what attention reads. It can make a model loop."
        payoff = situation.payoff(energy=40, throughput=45, ttft=15, tpot=45)
        yield from lever_advice(Lever([settings]), premise, payoff)


def _lever(spelling: Spelling, method: str, lengths: tuple[int, ...], usual: int) -> Lever | None:
    if not (first := spelling(method, usual)):
        return None
    steps = [spelling(method, length) for length in lengths]
    steps = [step for place, step in enumerate(steps) if step not in steps[:place]]
    return Lever(steps, first=steps.index(first), speeds_up=True)


def _why_no_head(situation: Situation) -> str:
    if situation.published_head:
        return f"Its published head is not in the Hugging Face cache. Add --draft {situation.published_head}."
    return "The model is not known to have an MTP head or a published draft head. Name one with --draft."
