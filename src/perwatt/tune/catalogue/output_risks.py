"""Tips that can change the text, each under an engine's own flags. The output gate checks them."""

from collections.abc import Iterator
from typing import Any

from perwatt.engines.setting_rules import SPECULATION_FLAGS
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip

LONG_CONTEXT = 1024  # tokens; below it, attention reads little beside the weights
FEW_STREAMS = 32  # a larger batch has no spare compute for drafts


def small_kv_cache(situation: Situation, settings: dict[str, Any]) -> Iterator[Advice]:
    name = " and ".join(settings)
    context = max(request_class.typical + request_class.output for request_class in situation.classes)
    if not situation.facts.gpus:
        yield LeftOut(name, "An 8-bit KV cache pays on a GPU, and none is in use.")
    elif context * situation.streams < 8 * LONG_CONTEXT and context < LONG_CONTEXT:
        yield LeftOut(name, "An 8-bit KV cache pays only with long contexts or many streams.")
    else:
        payoff = situation.payoff(energy=40, throughput=45, ttft=15, tpot=45)
        premise = "With long contexts or many streams, it halves what attention reads. It can make a model loop."
        yield from (Tip(knob, [value], premise, payoff) for knob, value in settings.items())
        yield Combination(settings, payoff)


def speculation(situation: Situation, knob: str, *, ngram: list[Any], mtp: list[Any]) -> Iterator[Advice]:
    """`ngram` and `mtp` hold the knob's values for each method."""
    if any(flag.startswith(SPECULATION_FLAGS) for flag in situation.facts.flags):
        yield LeftOut(knob, "The command speculates already.")
        return
    if situation.streams > FEW_STREAMS:
        yield LeftOut(knob, f"Speculation pays with few streams, and this workload has about {situation.streams}.")
        return
    values = []
    if situation.model and situation.model.has_mtp:
        values += mtp
    else:
        yield LeftOut(f"{knob} (MTP)", "The model is not known to have a multi-token prediction head.")
    if any(request_class.real_text for request_class in situation.classes):
        values += ngram
    else:
        why = "It helps only where replies copy the prompt, and synthetic prompts flatter it. Give --prompts."
        yield LeftOut(f"{knob} (ngram)", why)
    if values:
        payoff = situation.payoff(energy=70, throughput=70, ttft=10, tpot=90) // (1 if values[0] in mtp else 2)
        premise = "With few streams. An MTP head helps on any text; ngram only where replies copy the prompt."
        yield from Tip(knob, values, premise, payoff).with_first_trial()
