"""Built-in natural text, for judging speculation where the user gave no prompts.

Filler words say nothing of how many drafts a real reply keeps: a model answers them with easily guessed loops.
A prompt here is some prose, to reach its length, and then a task that invites a long reply. No task asks for the prose
back, so the set does not flatter drafts that are copied from the prompt.
"""

import hashlib
from itertools import chain, cycle, islice

from msgspec.structs import replace

from perwatt.records.load import Load
from perwatt.workload.natural_texts import FOLLOW_UPS, FORMS, PASSAGES, PROBLEMS, SUBJECTS

TASKS = [form.format(subject) for subject in SUBJECTS for form in FORMS]
PROBLEM_EVERY = 4  # One task in so many is code or arithmetic, which is easier to draft than prose.
_PASSAGES = [passage.split() for passage in PASSAGES]


def prose(name: str, count: int) -> list[str]:
    """The same name gives the same words, and a smaller count gives the start of them."""
    order = sorted(range(len(_PASSAGES)), key=lambda index: _number(f"{name}/{index}"))
    return list(islice(cycle(chain.from_iterable(_PASSAGES[index] for index in order)), count))


def task(name: str) -> str:
    pick, kind = divmod(_number(name), PROBLEM_EVERY)
    return TASKS[pick % len(TASKS)] if kind else PROBLEMS[pick % len(PROBLEMS)]


def follow_up(name: str) -> str:
    return FOLLOW_UPS[_number(name) % len(FOLLOW_UPS)]


def with_natural_text(load: Load) -> Load:
    """For judging speculation: the built-in set where a class has no prompts, and no reply forced past its end."""
    classes = {name: replace(each, text=each.text or "natural") for name, each in load.classes.items()}
    return replace(load, classes=classes)


def _number(name: str) -> int:
    return int.from_bytes(hashlib.shake_128(name.encode()).digest(6))
