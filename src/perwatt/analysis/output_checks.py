"""Whether a model's text is broken in a way that the baseline's is not. Other words for the same thing are fine."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from perwatt.analysis.garbled import FEWEST_LETTERS, garbage_in

BLOCK = 400  # characters, about 100 tokens
# Given the text before it, a block of prose compresses to about 0.45 of its size, and one of code to about 0.25.
LOOP_NOVELTY = 0.1
SOUP_NOVELTY = 0.5
SOONER = 3  # rewording alone can halve how far a small model gets before it loops
ODD_SHARE = 0.3
COMMON_WORDS = 30  # in any language, so many words make up a third of running text
MOST_CHARACTERS = 50_000
EXCERPT = 160
_ENGLISH = (
    "the of and to a in is that it for was with as on be by this are he she at from or his her an you your they i"
)
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces


class Recall(Struct, frozen=True):
    answer: str
    reply: str

    @property
    def found(self) -> bool:
        return self.answer in re.sub(r"(?<=\d)[,. ](?=\d)", "", self.reply)


class OutputSample(Struct, frozen=True, kw_only=True):
    """Greedy replies to the gate's prompts, in the same order for every setting."""

    long: list[str]  # forced to go on for a thousand tokens or more
    free: list[str] = []  # allowed to end by themselves
    later: list[str] = []  # turns that follow its own replies
    recall: list[Recall] = []


def judge_output(baseline: OutputSample | None, trial: OutputSample) -> str | None:
    """What is wrong with the trial's text, with a sample. Without a baseline, anything that one might not excuse."""
    base = baseline or OutputSample(long=[])
    before, after = ([*sample.long, *sample.free, *sample.later] for sample in (base, trial))
    common = _common_words(before if baseline else [_ENGLISH])
    # Rewording alone can tip one greedy text into a loop. It never makes one empty, or gibberish.
    checks: list[tuple[str, Callable[[str], int | None], int]] = [
        ("were empty", lambda text: None if text.strip() else 0, 1),
        ("turned to gibberish", lambda text: gibberish_start(text, common), 1),
        ("fell into a loop", loop_start, 2 if baseline else 1),
    ]
    for what, start_of, enough in checks:
        own = sum(start_of(text) is not None for text in before)
        faults = [(text, start) for text in after if (start := start_of(text)) is not None]
        if len(faults) - own >= (2 if own else enough):
            text, start = faults[0]
            sample = f' From character {start:,}: "{_excerpt(text[start:])}"' if text.strip() else ""
            return f"{len(faults)} of {len(after)} replies {what}{f' (baseline: {own})' if baseline else ''}.{sample}"
    return _sooner_loops(base.long, trial.long) or _lost_recall(baseline, trial)


def loop_start(text: str) -> int | None:
    """Where the text stops saying anything that it has not said before."""

    def stale(start: int) -> bool:
        return _novelty(text[:start], text[start : start + BLOCK]) < LOOP_NOVELTY

    return _lasting(text, stale, at_end=stale)


def gibberish_start(text: str, common: frozenset[str]) -> int | None:
    """Where the text turns to odd characters or filler, or loses the words that running text is made of."""

    def garbled(start: int) -> bool:
        block = text[start : start + BLOCK]
        return _odd_share(block) > ODD_SHARE or sum(map(str.isalnum, block)) < FEWEST_LETTERS * BLOCK

    def soup(start: int) -> bool:
        # Code and lists lack such words too, but they have patterns.
        block = text[start : start + BLOCK]
        return _lacks(block, common) and _novelty(text[:start], block) > SOUP_NOVELTY

    if garbage_in(text):  # It may be too short for a block.
        return 0
    return _lasting(text, lambda start: garbled(start) or soup(start), at_end=garbled)


def _sooner_loops(before: Sequence[str], after: Sequence[str]) -> str | None:
    """A small model loops by itself in the end, so counting loops says nothing: how far it gets first does."""
    own, got = ([len(text) if (at := loop_start(text)) is None else at for text in texts] for texts in (before, after))
    looped = [(text, at) for text in after if (at := loop_start(text)) is not None]
    if not own or len(looped) < 2 or SOONER * fmean(got) >= fmean(own):
        return None
    text, start = looped[0]
    return (
        f"Replies fell into a loop after {fmean(got):,.0f} characters on average (baseline: {fmean(own):,.0f}). "
        f'From character {start:,}: "{_excerpt(text[start:])}"'
    )


def _lost_recall(baseline: OutputSample | None, trial: OutputSample) -> str | None:
    asked, found = len(trial.recall), sum(recall.found for recall in trial.recall)
    own = sum(recall.found for recall in baseline.recall) if baseline else asked
    if own - found < (1 if own == asked else 2):
        return None
    lost = next((recall for recall in trial.recall if not recall.found), None)
    if lost is None:
        return None
    return (
        f"It recalled {found} of {asked} numbers from a long prompt{f' (baseline: {own})' if baseline else ''}. "
        f'In place of {lost.answer} it said: "{_excerpt(lost.reply)}"'
    )


def _lasting(text: str, faulty: Callable[[int], bool], *, at_end: Callable[[int], bool]) -> int | None:
    """The start of two faulty blocks in a row, or of the last block: 500 tokens of "!" make only one."""
    last = min(len(text), MOST_CHARACTERS) - BLOCK
    marks = pairwise((start, faulty(start)) for start in range(0, last + 1, BLOCK))
    found = next((start for (start, this), (_, following) in marks if this and following), None)
    return last if found is None and last >= 0 and at_end(last) else found


def _novelty(before: str, block: str) -> float:
    data = block.encode(errors="replace")
    packer = zlib.compressobj(9, wbits=-15, zdict=before.encode(errors="replace") or b" ")
    return len(packer.compress(data) + packer.flush()) / len(data)


def _odd_share(block: str) -> float:
    """Control and replacement characters, symbols, and each jump from one script to another."""
    broken = sum(unicodedata.category(c) in ("Cc", "Co", "Cn", "So") and not c.isspace() for c in block)
    scripts = [unicodedata.name(c, "").partition(" ")[0] for c in block if c.isalpha()]
    scripts = ["CJK" if script.startswith(("HIRAGANA", "KATAKANA")) else script for script in scripts]
    return (broken + 3 * sum(a != b for a, b in pairwise(scripts))) / len(block)


def _common_words(texts: Sequence[str]) -> frozenset[str]:
    """The commonest words of each text. Empty where the texts have no such words, as with random strings."""
    common: set[str] = set()
    for text in texts:
        counts = Counter(_WORD.findall(text[:MOST_CHARACTERS].lower()))
        top = dict(counts.most_common(COMMON_WORDS))
        if sum(top.values()) >= 0.25 * counts.total():
            common |= set(top)
    return frozenset(common)


def _lacks(block: str, common: frozenset[str]) -> bool:
    words = _WORD.findall(block.lower())
    return bool(common) and sum(word in common for word in words) <= 0.05 * len(words)


def _excerpt(text: str) -> str:
    flat = " ".join(text[: 10 * EXCERPT].split())
    return flat if len(flat) <= EXCERPT else f"{flat[:EXCERPT]}..."
