"""Replies that are plainly no language, told from their first line and with no baseline to compare with."""

import math
import unicodedata

from msgspec import Struct

from perwatt.records.run import Run

HEAD = 160  # characters. Further on, a sound reply that is forced past its end may loop.
SHORTEST = 16  # characters, or tokens without any: less shows nothing
FEWEST_LETTERS = 0.15  # prose is 0.8 letters and digits, and a table or deeply indented code about 0.3
MOST_BROKEN = 0.2  # the share of control and replacement characters
MOST_SCRIPTS = 3  # a language, the English that it quotes, and the Greek of a formula
LONGEST_UNIT, REPEATS = 24, 8  # characters, and times: a word or two, over and over
EXCERPT = 40
NOTABLE_SHARE = 0.25  # of the replies. Half of them are later turns in a chat of two, or one replica's of two.
SURE_Z = 3.0  # A study compares dozens of runs with the baseline.
_JAPANESE = {"HIRAGANA", "KATAKANA", "FULLWIDTH", "HALFWIDTH"}  # They go with its Chinese characters.


class Garbled(Struct, frozen=True):
    count: int = 0
    replies: int = 0
    sample: str = ""

    @property
    def notable(self) -> bool:
        return self.count >= max(min(2, self.replies), 1, NOTABLE_SHARE * self.replies)

    def exceeds(self, usual: "Garbled") -> bool:
        """By more than chance: a small model given random words garbles some replies by itself."""
        if not (self.notable and usual.count):
            return self.notable
        both = (self.count + usual.count) / (self.replies + usual.replies)
        sd = math.sqrt(both * (1 - both) * (1 / self.replies + 1 / usual.replies))
        return self.count / self.replies - usual.count / usual.replies > max(NOTABLE_SHARE, SURE_Z * sd)

    def __str__(self) -> str:
        sample = f'such as "{self.sample}"' if self.sample else "or held tokens but no text"
        return f"{self.count:,} of {self.replies:,} replies were garbage from their start, {sample}."


def garbage_in(text: str, tokens: int = 0) -> str | None:
    """A sample, where the text starts as garbage. The load client calls it for every reply, so it is quick."""
    head = " ".join(text[: 2 * HEAD].split())[:HEAD]
    if len(head) < SHORTEST:
        return "" if not head and tokens >= SHORTEST else None
    broken = _repeats(head) or sum(map(str.isalnum, head)) < FEWEST_LETTERS * len(head) or _is_noise(head)
    return "".join(c if c.isprintable() else "?" for c in head[:EXCERPT]) if broken else None


def garbled_replies(run: Run) -> Garbled:
    replies = [request.garbage for request in run.requests if request.status == "ok" and request.measured]
    samples = [sample for sample in replies if sample is not None]
    return Garbled(len(samples), len(replies), max(samples, key=len, default=""))


def _repeats(head: str) -> bool:
    """All but its opening is one short unit: the first token comes from the prefill, and is often sound."""
    rest = head[len(head) // 4 :]
    unit = rest.find(rest[: len(rest) // 2], 1)
    return 0 < unit <= min(LONGEST_UNIT, len(rest) // REPEATS) and rest[unit:] == rest[:-unit]


def _is_noise(head: str) -> bool:
    """Tokens drawn at random from the whole vocabulary."""
    if head.isascii() and head.isprintable():
        return False
    broken = sum(c == "\ufffd" or unicodedata.category(c) in ("Cc", "Co", "Cn", "Cs") for c in head)
    letters = (c for c in head if unicodedata.category(c) in ("Lu", "Ll", "Lo"))
    scripts = {unicodedata.name(c, "").partition(" ")[0] for c in letters} - _JAPANESE
    return broken > MOST_BROKEN * len(head) or len(scripts) > MOST_SCRIPTS
