"""The words of a command, each with its place in the file, however many layers of quoting lie between."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from perwatt.records.errors import InputError

Span = tuple[int, int]
Escape = Callable[[str], str]

LONGEST = 64_000  # characters of a command or a shell block; a long chat template has a quarter of that


class Text(Struct, frozen=True):
    value: str
    spans: Sequence[Span]  # in the file, for each character
    escape: Escape  # makes new text mean itself at this place in the file

    def part(self, start: int, end: int) -> "Text":
        return Text(self.value[start:end], self.spans[start:end], self.escape)

    def decoded(self, pattern: str, meaning: Callable[[re.Match[str]], str], escape: Escape = str) -> "Text":
        """With each match replaced by its meaning. `escape` is the way back."""
        value, spans, at = [], list[Span](), 0
        for match in re.finditer(pattern, self.value):
            meant = meaning(match)
            value += [self.value[at : match.start()], meant]
            spans += [*self.spans[at : match.start()], *(self.span_of(*match.span()) for _ in meant)]
            at = match.end()
            if len(spans) > LONGEST:
                raise InputError(f"with its variables filled in, a value is past the limit of {LONGEST:,} characters")
        return Text("".join(value) + self.value[at:], [*spans, *self.spans[at:]], lambda new: self.escape(escape(new)))

    def span_of(self, start: int, end: int) -> Span:
        return self.spans[start][0], self.spans[end - 1][1]


class Word(Struct, frozen=True):
    text: Text  # without its quotes
    start: int  # in the file, with its quotes
    end: int
    spell: Escape  # writes another word for this place
    gap: str  # what stands between two words here
    run: int | None  # the same for the words of one list or string; None for a word that can't be changed in place

    @property
    def value(self) -> str:
        return self.text.value

    def decoded(self, text: Text, escape: Escape) -> "Word":
        """With its text as one more layer reads it. `escape` is the way back."""
        return Word(text, self.start, self.end, lambda new: self.spell(escape(new)), self.gap, self.run)


def checked_length(value: str) -> str:
    if len(value) > LONGEST:
        raise InputError(f"its command is longer than the limit of {LONGEST:,} characters")
    return value


def unplaced(value: str) -> Text:
    """Text that the file only refers to."""
    return Text(value, [(0, 0) for _ in checked_length(value)], str)


def located(value: str, start: int = 0) -> Text:
    """Text that the file has as it is, from `start` on."""
    return Text(value, [(at, at + 1) for at in range(start, start + len(checked_length(value)))], str)


def fixed_word(value: str) -> Word:
    return Word(unplaced(value), 0, 0, str, " ", None)


def values_of(words: Sequence[Word]) -> list[str]:
    return [word.value for word in words]


def stands_alone(words: Sequence[Word], index: int) -> bool:
    """Whether it can be changed by itself: one variable can hold several words."""
    word, neighbours = words[index], [*words[max(0, index - 1) : index], *words[index + 1 : index + 2]]
    return word.run is not None and not any(word.start < other.end and other.start < word.end for other in neighbours)


def with_word(file: str, word: Word, value: str) -> str:
    return file[: word.start] + word.spell(value) + file[word.end :]


def with_words_after(file: str, words: Sequence[Word], index: int, new: Sequence[str]) -> str:
    """A flag and its values, laid out as the flags around them are."""
    last = words[index]
    added = "".join(_gap(file, words, last, value.startswith("-")) + last.spell(value) for value in new)
    # A comment at the end of a list's line belongs to that line.
    at = line_end(file, last.end) if "\n" in last.gap else last.end
    return file[:at] + added + file[at:]


def _gap(file: str, words: Sequence[Word], last: Word, before_flag: bool) -> str:
    """The gap before the latest flag or value of this run, without its comments."""
    for i in reversed(range(1, len(words))):
        before, word = words[i - 1], words[i]
        if before.run == word.run == last.run and word.value.startswith("-") == before_flag:
            first, *rest = re.sub(r"[ \t]*#.*", "", file[before.end : word.start]).split("\n")
            gap = "\n".join([first, *rest[-1:]])
            if re.fullmatch(r"(\\n|[\s\\,-])+", gap) and (before_flag or before.value.startswith("-")):
                return gap
    return last.gap


def without_words(file: str, words: Sequence[Word], start: int, stop: int) -> str:
    first, last = words[start], words[stop - 1]
    previous = next((word for word in words[max(0, start - 1) : start] if word.run == first.run), None)
    following = next((word for word in words[stop : stop + 1] if word.run == last.run), None)
    begin, end = line_start(file, first.start), line_end(file, last.end)
    lead, tail = file[begin : first.start], file[last.end : end]
    continued = previous and "\\\n" in file[previous.end : begin] and not tail.rstrip().endswith("\\")
    if re.fullmatch(r"\s*(- +)?", lead) and re.fullmatch(r"\s*[,\\]?\s*(#.*)?", tail) and not continued:
        return file[:begin] + file[end + 1 :]
    if following and (following.start < end or not previous):
        return file[: first.start] + file[following.start :]
    return file[: previous.end if previous else first.start] + file[last.end :]


def line_start(file: str, at: int) -> int:
    return file.rfind("\n", 0, at) + 1


def line_end(file: str, at: int) -> int:
    return end if (end := file.find("\n", at)) >= 0 else len(file)
