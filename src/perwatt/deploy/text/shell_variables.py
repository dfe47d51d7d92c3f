"""The variables of a shell script, as far as they are known without running it.

A value that only a run would show becomes `${NAME}`. The user can supply it by exporting that name.
"""

import os
import re
from collections.abc import Mapping, Sequence

from perwatt.deploy.text.shell_syntax import OUTPUT
from perwatt.inputs.quoting import SHELL, unquoted
from perwatt.inputs.variables import NAME, REFERENCE, Variables
from perwatt.inputs.words import Text, Word, fixed_word, values_of
from perwatt.records.errors import InputError

MOST_ITEMS = 10_000  # of an array, or of one command
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
_WHOLE_ARRAY = re.compile(rf'"?\$(?:@|\{{@\}}|\{{({NAME})\[[@*]\](?::?[-+].*)?\}})"?')
_ARRAY_IN_TEXT = re.compile(rf"\$(?:[@*#]|\{{[@*]\}}|\{{#?({NAME})\[[@*]\]\}})")
_CUT = re.compile(rf"\$\{{{NAME}(##?|%%?)(\*?[\w./:-]{{1,40}}\*?)\}}")  # as in `${MODEL##*/}`
_ARGUMENTS = "@"


class ShellVariables(Variables):
    reference = rf"{OUTPUT}|\$[\d@*#?!]|{REFERENCE}"

    def __init__(self, values: Mapping[str, str], arguments: Sequence[Word]) -> None:
        super().__init__(values)
        self.guesses: set[str] = set()  # the variables, among those expanded lately, whose values are only likely
        self.has_sourced = False  # A file that we have not read may have set any variable.
        self._computed: set[str] = set()  # the names in `missing` that a run would give a value
        self._guesses_in: dict[str, set[str]] = {}
        self._arrays: dict[str, list[Word]] = {}
        self._outputs: dict[str, dict[str, int]] = {}  # numbers the different commands of each program
        self.arguments = list(arguments)

    @property
    def arguments(self) -> list[Word]:
        return self._arrays[_ARGUMENTS]

    @arguments.setter
    def arguments(self, words: list[Word]) -> None:
        self._arrays[_ARGUMENTS] = words
        for number in range(9):
            self.values.pop(f"ARGUMENT_{number + 1}", None)
        self.values.update({f"ARGUMENT_{number}": word.value for number, word in enumerate(words[:9], 1)})

    def words(self, written: Sequence[Text], run: int | None) -> list[Word]:
        found: list[Word] = []
        for text in written:
            if array := _WHOLE_ARRAY.fullmatch(text.value):
                found += self._items(array[1] or _ARGUMENTS)
            else:
                found += unquoted(text, SHELL, run, self)
            if len(found) > MOST_ITEMS:
                raise InputError(f"a command in its script is past the limit of {MOST_ITEMS:,} words")
        return found

    def text(self, name: str, written: Text) -> str:
        """The value of `NAME=value`."""
        value = " ".join(values_of(unquoted(written, SHELL, None, self))).partition("=")[2]
        if (inner := _PLACEHOLDER.fullmatch(value)) and re.match("ARGUMENT_|OUTPUT_OF_|PART_OF_", inner[1]):
            return self._unknown(name)  # The script's own name for it says more than ours.
        return value

    def assign(self, name: str, value: str | list[Word], *, append: bool, certain: bool) -> None:
        """Where it may not happen, an earlier value stays, since that is usually the default."""
        self._guesses_in[name] = self.guesses | (self._guesses_in.get(name, set()) if append else set())
        if not certain:
            self._guesses_in[name].add(name)
            if append or name in self._arrays or (name in self.values and not self.missing_in(self.values[name])):
                return
        if isinstance(value, str):
            self.values[name] = self._expansion.counted(self.values.get(name, "") + value) if append else value
        elif len(items := [*self._arrays.get(name, []), *value] if append else value) <= MOST_ITEMS:
            self._arrays[name] = items
        else:
            raise InputError(f"the array {name} is past the limit of {MOST_ITEMS:,} words")

    def value_of(self, reference: str, *, optional: bool = False) -> str:
        if reference.startswith(("$(", "`")):
            program = re.sub(r"\W", "_", re.sub(r"[^a-z]*([a-z-]{0,20}).*", r"\1", reference, count=1, flags=re.S))
            seen = self._outputs.setdefault(program, {})
            number = seen.setdefault(reference, len(seen) + 1)
            return self._unknown(f"OUTPUT_OF_{program.upper()}{f'_{number}' if number > 1 else ''}")
        if array := _ARRAY_IN_TEXT.fullmatch(reference):
            items = values_of(self._items(array[1] or _ARGUMENTS))
            return str(len(items)) if "#" in reference else self._expansion.counted(" ".join(items))
        reference = re.sub(r"^(\$\{?)([1-9])", r"\1ARGUMENT_\2", reference)
        reference = re.sub(r"""'([^']*)'|\\(")|\"""", lambda quoted: quoted[1] or quoted[2] or "", reference)
        name = re.sub(r"\W*(\w*).*", r"\1", reference, count=1, flags=re.S)
        is_open = self.has_sourced and name not in self.values and not name.startswith("ARGUMENT_")
        if (is_open or name in self._guesses_in.get(name, ())) and name in os.environ:
            self.values[name], self._guesses_in[name], is_open = os.environ[name], set(), False
        self.guesses |= {name} if is_open else self._guesses_in.get(name, set())
        if (cut := _CUT.fullmatch(reference)) and name in self.values:
            return _without_part(self._expansion.counted(self.values[name]), cut[1], cut[2])
        try:
            value = super().value_of(reference, optional=optional)
        except InputError:
            if self._expansion.is_spent:
                raise
            return self._unknown(f"PART_OF_{name}")
        if re.match(rf"\$\{{{NAME}:?=", reference):
            self.values[name] = value
        return value

    def missing_in(self, text: str) -> set[str]:
        return self.missing.intersection(_PLACEHOLDER.findall(text))

    def settled(self, text: str) -> str | None:
        """With nothing for each variable that is not set. None if only a run would show a part of it."""
        if self.missing_in(text) & self._computed:
            return None
        return _PLACEHOLDER.sub(lambda match: "" if match[1] in self.missing else match[0], text)

    def _items(self, name: str) -> list[Word]:
        guesses = self._guesses_in.get(name, set())
        if name in guesses and name in os.environ:
            return [fixed_word(word) for word in os.environ[name].split()]
        self.guesses |= guesses
        return self._arrays.get(name, [])

    def _unknown(self, name: str) -> str:
        if name in os.environ:
            return os.environ[name]
        self.missing.add(name)
        self._computed.add(name)
        return f"${{{name}}}"


def _without_part(value: str, sign: str, pattern: str) -> str:
    """`#` cuts the start and `%` the end. A doubled sign cuts as much as the pattern can match."""
    if sign[0] == "%":
        return _without_part(value[::-1], "#" * len(sign), pattern[::-1])[::-1]
    expression = re.escape(pattern).replace(r"\*", ".*" if sign == "##" else ".*?")
    return value[found.end() :] if (found := re.match(expression, value, re.S)) else value
