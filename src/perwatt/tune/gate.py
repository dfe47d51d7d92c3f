"""The output gate: it has the rig write, so that a setting that breaks the text is caught before it is recommended."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.output_checks import OutputSample, Recall
from perwatt.analysis.output_probes import FOLLOW_UPS, LONG_PROMPTS, needles
from perwatt.engines.setting_rules import changes_text, runs_speculation, speculates
from perwatt.records.load import Load
from perwatt.records.note import Note
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.tune_result import Trial
from perwatt.rigs.protocol import Rig
from perwatt.tune.catalogue.choose_knobs import traffic_of
from perwatt.tune.fidelity import CLOSE_KL, excess_kl, fidelity_text
from perwatt.wording.speculation import speculation_note
from perwatt.workload.lengths import conversations
from perwatt.workload.prompts import read_prompts
from perwatt.workload.request import Prompt

LONG_TOKENS = 1024  # Loops set in after some hundreds of tokens.
FREE_TOKENS = 256
RECALL_TOKENS = 256  # room for a reasoning model to come to the number
SHORTEST_HAYSTACK, USUAL_HAYSTACK, LONGEST_HAYSTACK = 1024, 8192, 131_072  # on a CPU, on a GPU, and what takes minutes
TEMPLATE_TOKENS = 128  # room for the chat template
OWN_PROMPTS = 4
DIALOGUES = 2

Messages = list[dict[str, Any]]


def sample_output(rig: Rig, study: Study) -> OutputSample:
    """Greedy replies under the settings in force."""
    # A setting may shrink the context. Its haystack is then shorter than the baseline's, and no harder.
    context = rig.facts.context_tokens
    long_tokens = max(16, min(LONG_TOKENS, context - TEMPLATE_TOKENS)) if context else LONG_TOKENS
    own = _own_prompts(study, context - long_tokens - TEMPLATE_TOKENS if context else None)
    # Without a GPU a batch costs as much as its parts, and each long text takes a minute or more.
    stock = [_asking(prompt) for prompt in LONG_PROMPTS[: None if rig.facts.on_gpu else 2]]
    # A reply that is forced past its natural end tends to loop, so half of the long ones always get a roomy subject.
    long = [*own[: len(stock) // 2], *stock][: len(stock)]
    forced = {"max_tokens": long_tokens, "min_tokens": long_tokens, "ignore_eos": True}
    asked = needles(_haystack_tokens(study, rig.facts))
    recall_tokens = min(RECALL_TOKENS, long_tokens // 4)
    replies = rig.generate([_asking(needle.prompt) for needle in asked], {"max_tokens": recall_tokens})
    first, *later = _dialogue(rig, study, stock[:DIALOGUES])
    return OutputSample(
        long=rig.generate(long, forced),
        free=rig.generate(own, {"max_tokens": min(long_tokens, FREE_TOKENS)}) if own else first,
        later=[reply for turn in later for reply in turn],
        recall=[Recall(needle.answer, reply) for needle, reply in zip(asked, replies, strict=True)],
    )


def _dialogue(rig: Rig, study: Study, chats: list[Messages]) -> list[list[str]]:
    """Each turn's replies. Only a later turn reads a cache that an earlier request wrote, and some faults need that."""
    turns = min(len(FOLLOW_UPS), max(2, *(_turns(study, name) for name in study.workload)))
    room = (rig.facts.context_tokens or LONGEST_HAYSTACK) - TEMPLATE_TOKENS
    tokens, replies = max(16, min(FREE_TOKENS, room // (2 * turns))), []
    for follow_up in FOLLOW_UPS[:turns]:
        replies.append(rig.generate(chats, {"max_tokens": tokens}))
        said = [{"role": "assistant", "content": reply or "..."} for reply in replies[-1]]
        chats = [[*chat, own, *_asking(follow_up)] for chat, own in zip(chats, said, strict=True)]
    return replies


def _turns(study: Study, name: str) -> int:
    return max(map(len, islice(conversations(name, study.workload[name], study.seed), 100)))


def gate_notes(settings: Settings, facts: RigFacts) -> list[Note]:
    """What a reader must know of how far these settings' text was checked."""
    notes = []
    risky = ", ".join(changes_text(settings, facts))
    if facts.simulated and speculates(settings, facts):
        return []  # `recipe_notes` says it, in one line with the acceptance.
    if risky and not facts.makes_text:
        notes.append(
            Note(
                "text-unchecked",
                "warning",
                f"{risky} can change the text, and a simulated rig makes none: the text was not checked.",
            )
        )
    elif risky and facts.context_tokens and facts.context_tokens < LONG_TOKENS + TEMPLATE_TOKENS:
        notes.append(
            Note(
                "long-text-unchecked",
                "warning",
                f"The context of {facts.context_tokens} tokens left no room to check {risky} on 1,000 tokens.",
            )
        )
    return notes


def recipe_notes(load: Load, best: Trial, trials: Iterable[Trial], facts: RigFacts) -> list[Note]:
    """What the recipe's fidelity was, and on which text speculation was judged."""
    notes = []
    if (found := best.fidelity) and excess_kl(found) > CLOSE_KL:
        text = f"The recipe's output moved: {fidelity_text(found)}. Evaluate it on your own tasks before you deploy it."
        notes.append(Note("fidelity-doubtful", "warning", text))
    elif found:
        notes.append(
            Note("fidelity-close", "advice", f"The output stayed close to the baseline's: {fidelity_text(found)}.")
        )
    elif facts.makes_text and changes_text(best.settings, facts):
        text = "The engine gave no logprobs, so the recipe's text was checked for plain faults only."
        notes.append(Note("fidelity-unmeasured", "advice", text))
    tried = [trial for trial in trials if trial.summary and runs_speculation(trial.settings, facts)]
    tokens = best.summary.tokens_per_step if best.summary else None
    if tokens or runs_speculation(best.settings, facts):
        notes.append(speculation_note(load, tokens, simulated=facts.simulated))
    elif tried:  # It was left out, so nothing rests on it.
        most = max((trial.summary.tokens_per_step or 0 for trial in tried if trial.summary), default=0)
        notes.append(replace(speculation_note(load, most, simulated=facts.simulated), importance="advice"))
    return notes


def _asking(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _own_prompts(study: Study, room: int | None) -> list[Messages]:
    """Taken from each class in turn, and within one, those that ask for the longest replies first."""
    ranked: list[tuple[int, Prompt]] = []
    for request_class in study.workload.values():
        prompts = read_prompts(request_class.prompts) if request_class.prompts else []
        fitting = [prompt for prompt in prompts if room is None or 2 * prompt.tokens <= room]  # the count is a guess
        ranked += enumerate(sorted(fitting, key=lambda prompt: -(prompt.output_tokens or 0))[:OWN_PROMPTS])
    return [prompt.messages for _, prompt in sorted(ranked, key=lambda pair: pair[0])[:OWN_PROMPTS]]


def _haystack_tokens(study: Study, facts: RigFacts) -> int:
    """As long as the workload's longest request, since some faults show only at length."""
    longest = min(LONGEST_HAYSTACK, max(traffic_of(study.load, name).longest for name in study.workload))
    if not (context := facts.context_tokens):
        return max(SHORTEST_HAYSTACK, longest)
    # The probe stays a third below the length that it is given, to fit under any tokenizer.
    wanted = max(USUAL_HAYSTACK if facts.on_gpu else SHORTEST_HAYSTACK, longest * 3 // 2)
    return min(wanted, context - min(RECALL_TOKENS + TEMPLATE_TOKENS, context // 2))
