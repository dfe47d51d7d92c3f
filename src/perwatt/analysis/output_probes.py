"""What the output gate asks a model: for long texts, and for a number that is buried in a long prompt."""

import random

from msgspec import Struct

# Each invites far more than a thousand tokens, so that a sound model has no reason to run dry and repeat itself.
LONG_PROMPTS = (
    "Write a long, detailed history of bridge building, from ancient times to today, one era after another.",
    "Write a long short story about a lighthouse keeper who finds a letter. Give it many scenes and an ending.",
    "Explain in depth how the human body digests a meal, organ by organ, and then how it uses the nutrients.",
    "Write a complete beginner's guide to growing vegetables, with a section for each month of the year.",
)
FOLLOW_UPS = (
    "Go on, and add what you left out.",
    "Now tell it to a child of ten.",
    "Which part matters most, and why?",
    "Give an example that you have not used.",
    "What would a critic say to that?",
    "Sum it all up in a paragraph.",
)
DEPTHS = (0.1, 0.35, 0.6, 0.85)
TOKENS_PER_SENTENCE = 16  # a generous guess, so that the prompt fits under any tokenizer

_WHO = ("The baker", "A sailor", "The old teacher", "Our neighbour", "The doctor", "A young farmer", "The painter")
_DID = ("carried", "painted", "repaired", "sold", "found", "cleaned", "borrowed", "moved")
_WHAT = ("a wooden chair", "the red boat", "a heavy box", "the small table", "an empty basket", "the garden gate")
_WHERE = ("near the river", "behind the school", "at the market", "on the hill", "in the morning", "before dinner")


class Needle(Struct, frozen=True):
    prompt: str
    answer: str


def needles(prompt_tokens: int) -> list[Needle]:
    """The same every time for one length, so that two settings are asked the same."""
    draw = random.Random(prompt_tokens)
    found = []
    for depth in DEPTHS:
        answer = str(draw.randrange(10_000, 100_000))
        count = max(4, prompt_tokens // TOKENS_PER_SENTENCE)
        sentences = [" ".join(map(draw.choice, (_WHO, _DID, _WHAT, _WHERE))) + "." for _ in range(count)]
        sentences.insert(round(depth * count), f"The number of the locker is {answer}.")
        question = "What is the number of the locker? Answer in one sentence."
        found.append(Needle(f"{' '.join(sentences)}\n\n{question}", answer))
    return found
