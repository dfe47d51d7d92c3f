"""Made-up text with the word frequencies of prose."""

import random

LOOP = "The tide comes in and the tide goes out again. " * 50
_SMALL = ["the", "the", "of", "and", "to", "a", "in", "is", "that", "with"]


def prose(seed, words=800):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choice("bdklmnprst") + draw.choice("aeiou") for _ in range(3))

    return " ".join(draw.choice(_SMALL) if draw.random() < 0.4 else word() for _ in range(words))
