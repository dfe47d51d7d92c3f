"""The programs that a shell script would start, found by reading it. Nothing in it is ever run."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from perwatt.deploy.text.shell_syntax import ASSIGNMENT, SimpleCommand, commands_in
from perwatt.deploy.text.shell_variables import ShellVariables
from perwatt.inputs.words import Text, Word, values_of
from perwatt.records.errors import InputError

MOST_CHARACTERS = 300_000  # that are read, counting a function at each call
MOST_CALLS = 8  # within each other
Maybe = bool | None  # None where only a run would show it

_DECLARING = ("export", "local", "declare", "readonly", "typeset")
_NO_EFFECT = ("echo", "printf", "exit", "return")
_PROBES = ("grep", "command", "which", "type", "hash", "curl", "pgrep", "nvidia-smi", "ls")  # fail as often as not
_SETS_NO_FLAGS = re.compile(r"activate|conda|bashrc|profile")  # files that scripts source
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")
}


class Started(Struct, frozen=True):
    words: list[Word]
    env: dict[str, str]  # what the script exports, or sets for this command
    start: int  # in the script
    certain: bool  # False in a branch that may not be taken
    nested: bool  # in any condition, loop or function
    guesses: frozenset[str]  # the variables in it whose values are only likely


class _Block(Struct):
    kind: str
    runs: Maybe = True
    done: Maybe = False  # whether an earlier branch was taken
    subject: str | None = None  # of a `case`
    in_head: bool = False  # reading a condition, or a pattern


class Walk:
    def __init__(self, variables: ShellVariables, run: int | None) -> None:
        """`run` is that of the script's words, or None if they can't be changed in place."""
        self._variables, self._run = variables, run
        self._blocks: list[_Block] = []
        self._functions: dict[str, list[SimpleCommand]] = {}
        self._exported: dict[str, None] = {}
        self._status: Maybe = True  # of the last command
        self._characters = 0

    def started_in(self, script: Text) -> Iterator[Started]:
        return self._walk(iter(commands_in(script)))

    def _walk(self, commands: Iterator[SimpleCommand]) -> Iterator[Started]:
        for command in commands:
            self._characters += sum(len(word.value) for word in command.words)
            if self._characters > MOST_CHARACTERS:
                raise InputError(f"with its functions, its script is past the limit of {MOST_CHARACTERS:,} characters")
            names = [word.value for word in command.words]
            if command.end == "()" or (names[0] == "function" and names[1:]):
                self._functions[names[1] if names[0] == "function" else names[-1]] = _body(command, commands)
                continue
            gate = self._status if command.after == "&&" else _not(self._status) if command.after == "||" else True
            words = self._after_keywords(command, gate)
            runs = _all(gate, *(block.runs for block in self._blocks))
            if words and runs is not False:
                before, negated = self._status, words[0].value == "!"
                self._variables.guesses = set()
                yield from self._simple(command, words[negated:], certain=bool(runs))
                status = _not(self._status) if negated else self._status
                joined = {"&&": _all(before, status), "||": _not(_all(_not(before), _not(status)))}
                self._status = joined.get(command.after, status)

    def _after_keywords(self, command: SimpleCommand, gate: Maybe) -> list[Text]:
        """Open and close blocks. Returns the words that are left."""
        words, blocks = command.words, self._blocks
        while words:
            keyword, block = words[0].value, blocks[-1] if blocks else _Block("")
            if keyword in ("fi", "done", "esac", "}"):
                del blocks[-1:]
            elif block.kind == "case" and (block.in_head or command.after == ";;"):
                self._try_pattern(block, words[0], is_last=command.end == ")")
                return []
            elif keyword in ("if", "while", "{"):
                blocks.append(_Block(keyword, gate, in_head=keyword != "{"))
            elif keyword in ("elif", "else"):
                block.runs, block.in_head = _not(block.done), keyword == "elif"
            elif keyword == "then" or (keyword == "do" and block.kind == "while"):
                holds = None if self._status and keyword == "do" else self._status
                block.runs, block.in_head = _all(block.runs, holds), False
                block.done = _not(_all(_not(block.done), _not(holds)))
            elif keyword in ("case", "for", "until", "select"):
                return self._open(keyword, words[1:], command.end)
            elif keyword != "do":
                break
            words = words[1:]
        return words

    def _open(self, keyword: str, words: list[Text], end: str) -> list[Text]:
        variables, block = self._variables, _Block(keyword, None, in_head=keyword == "case")
        self._blocks.append(block)
        variables.guesses = set()
        if keyword == "case":
            subject = " ".join(values_of(variables.words(words[:1], None)))
            block.subject = None if variables.missing_in(subject) or variables.guesses else subject
            if words[2:]:
                self._try_pattern(block, words[2], is_last=end == ")")
        elif keyword == "for" and (items := variables.words(words[2:], None)):
            variables.values.pop(words[0].value, None)
            variables.assign(words[0].value, items[0].value, append=False, certain=len(items) == 1)
        return []

    def _try_pattern(self, block: _Block, pattern: Text, *, is_last: bool) -> None:
        """One of the patterns of a branch, such as `a` of `a|b)`."""
        if block.subject is not None:
            matches = not block.done and fnmatchcase(block.subject, pattern.value.strip("\"'"))
            block.runs = matches or bool(block.in_head and block.runs)
            block.done = block.done or matches
        block.in_head = not is_last

    def _simple(self, command: SimpleCommand, written: list[Text], *, certain: bool) -> Iterator[Started]:
        variables, first = self._variables, written[0].value if written else ":"
        self._status = None if first in _PROBES or any(block.in_head for block in self._blocks) else True
        # A change to a word in a branch would be lost whenever another branch is taken.
        run = None if self._run is None or not certain or self._in_branch() else self._run + command.start
        if command.is_array and (array := ASSIGNMENT.match(first)):
            variables.assign(array[1], variables.words(written[1:], run), append=bool(array[2]), certain=certain)
        elif first in _DECLARING or all(ASSIGNMENT.match(text.value) for text in written):
            self._declare(written, certain=certain)
        elif first not in _NO_EFFECT:
            yield from self._program(command, written, run, certain=certain)

    def _declare(self, written: Sequence[Text], *, certain: bool) -> None:
        for text in written:
            self._variables.guesses = set()
            if assigned := ASSIGNMENT.match(text.value):
                value = self._variables.text(assigned[1], text)
                self._variables.assign(assigned[1], value, append=bool(assigned[2]), certain=certain)
        if written and written[0].value == "export":
            self._exported |= dict.fromkeys(text.value.partition("=")[0] for text in written[1:])

    def _program(
        self, command: SimpleCommand, written: list[Text], run: int | None, *, certain: bool
    ) -> Iterator[Started]:
        variables, own = self._variables, dict[str, str]()
        while written and ((assigned := ASSIGNMENT.match(written[0].value)) or written[0].value in ("env", "exec")):
            own |= {assigned[1]: variables.text(assigned[1], written[0])} if assigned else {}
            written = written[1:]
        words = variables.words(written, run)
        first, *rest = values_of(words) or [":"]
        if first in ("[", "[[", "test") or rest[-1:] == ["]]"]:
            self._status = self._holds(
                [value for value in (first, *rest) if value not in ("[", "[[", "test", "]", "]]")]
            )
        elif first in ("true", "false"):
            self._status = first == "true"
        elif first == "shift":
            variables.arguments = variables.arguments[int(rest[0]) if rest and rest[0].isdecimal() else 1 :]
        elif first == "set":
            variables.arguments = words[2:] if rest[:1] == ["--"] and certain else variables.arguments
        elif first == "unset" and certain:
            for name in rest:
                variables.values.pop(name, None)
        elif first in self._functions:
            yield from self._call(first, words[1:], certain=certain)
        elif first != ":":
            env = {name: variables.values[name] for name in self._exported if name in variables.values} | own
            yield Started(words, env, command.start, certain, bool(self._blocks), frozenset(variables.guesses))
            variables.has_sourced |= first in ("source", ".") and not _SETS_NO_FLAGS.search(" ".join(rest))

    def _call(self, name: str, arguments: list[Word], *, certain: bool) -> Iterator[Started]:
        depth, outer = len(self._blocks), self._variables.arguments
        if sum(block.kind == "function" for block in self._blocks) < MOST_CALLS:
            self._blocks.append(_Block("function", certain or None))
            self._variables.arguments = arguments
            yield from self._walk(iter(self._functions[name]))
            self._variables.arguments = outer
            del self._blocks[depth:]
        self._status = None if any(block.in_head for block in self._blocks) else True

    def _in_branch(self) -> bool:
        return any(block.kind not in ("function", "{") for block in self._blocks)

    def _holds(self, test: list[str]) -> Maybe:
        variables = self._variables
        match test:
            case _ if variables.guesses:
                return None
            case ["!", *rest]:
                return _not(self._holds(rest))
            case ["-z" | "-n" as kind, *value] if len(value) < 2:
                text = variables.settled("".join(value))
                return None if text is None else bool(text) == (kind == "-n")
            case _ if variables.missing_in(" ".join(test)):
                return None
            case [left, "=" | "==" | "!=" as kind, right]:
                return fnmatchcase(left, right) == (kind != "!=")
            case [left, kind, right] if kind in _NUMERIC and re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
                return _NUMERIC[kind](int(left), int(right))
        return None


def _body(head: SimpleCommand, commands: Iterator[SimpleCommand]) -> list[SimpleCommand]:
    """The commands of a function, up to the brace that closes it."""
    body, depth = [], sum(word.value == "{" for word in head.words)
    for command in commands:
        body.append(command)
        depth += sum({"{": 1, "}": -1}.get(word.value, 0) for word in command.words)
        if depth <= 0:
            break
    return body


def _not(value: Maybe) -> Maybe:
    return None if value is None else not value


def _all(*values: Maybe) -> Maybe:
    return False if False in values else None if None in values else True
