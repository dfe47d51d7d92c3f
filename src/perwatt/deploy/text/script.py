"""The engine's command within an `sh -c` block."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from msgspec import Struct

from perwatt.engines.known import ENGINES
from perwatt.inputs.quoting import SHELL, unquoted
from perwatt.inputs.variables import NAME, REFERENCE, Variables
from perwatt.inputs.words import Text, Word, fixed_word, values_of
from perwatt.records.errors import InputError

_OUTPUT = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
_WORD = rf"""(?:\\[^\n]|'[^']*'|"(?:\\.|{_OUTPUT}|[^"\\])*+"|{_OUTPUT}|{REFERENCE}|[^\s;&|<>()'"\\])++"""
_TOKEN = re.compile(
    rf"""\\\n|\#[^\n]*|<<-?\s*['"]?(?P<mark>\w+).*?(?:\n[ \t]*(?P=mark)$|\Z)|[\d&]?[<>]+&?[ \t]*{_WORD}"""
    rf"""|(?P<word>{_WORD}(?:\\\n{_WORD})*)|(?P<end>[\n;&|()])|(?P<open>['"])""",
    re.S | re.M,
)
_ASSIGNMENT = re.compile(rf"({NAME})=")
_DEPTH = dict.fromkeys(("if", "for", "while", "until", "case", "{"), 1) | dict.fromkeys(("fi", "done", "esac", "}"), -1)
_JOINING = ("then", "else", "do", "exec", "nohup")
_NO_EFFECT = ("set", "echo", "export")


class Launch(Struct, frozen=True):
    words: list[Word]  # the engine's program and its arguments
    env: dict[str, str] = {}  # what the block sets for it
    wrapper: tuple[str, ...] = ()  # runs the block's earlier commands, and then the words after it


def names_engine(text: str) -> bool:
    return any(re.search(spec.program, text) for spec in ENGINES.values())


def unseen_flags(program: str) -> InputError:
    return InputError(
        f"it runs `{program}`, where the engine's flags can't be seen. If that passes its arguments on to the engine, "
        "add --kind. Else give the engine's own command after `--`"
    )


def launch_in(words: Sequence[Word], variables: Variables) -> Launch:
    """The words themselves, unless they give a shell a block to run."""
    values = values_of(words)
    flag = next((i for i, value in enumerate(values[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", value)), 0)
    if not flag or not any(PurePath(value).name in ("sh", "bash", "dash", "zsh") for value in values[:flag]):
        return Launch(list(words))
    script, env, depth, earlier = words[flag + 1], dict[str, str](), 0, False
    for start, raw in commands_in(script.text):
        while raw and raw[0].value in _JOINING:
            raw = raw[1:]
        first = raw[0].value if raw else "set"
        depth += _DEPTH.get(first, 0)
        own, rest = _assigned(raw[1:] if first in ("export", "env") else raw, variables, certain=not depth)
        rest = rest[1:] if rest and rest[0].value == "exec" else rest
        if first in _NO_EFFECT or not _starts_engine(rest):
            variables.values.update(own if first == "export" or not rest else {})
            env |= own if first == "export" else {}
            earlier = earlier or (bool(rest) and first not in _NO_EFFECT) or _runs_a_program(raw)
            continue
        if depth:
            raise InputError("its shell block starts the engine inside a condition, a loop or a function")
        found = _engine_words(rest, script, words[flag + 3 :], variables)
        before = script.value[:start]
        wrapper = (*values[: flag + 1], f'{before}exec "$@"', "sh") if earlier or "-l" in values[flag] else ()
        return Launch(found, env | own, wrapper)
    raise InputError("its shell block does not start vLLM, SGLang or llama.cpp by name, so their flags can't be seen")


def commands_in(script: Text) -> Iterator[tuple[int, list[Text]]]:
    """Where each simple command starts, and its words as written, without comments and redirections."""
    start, words = 0, list[Text]()
    for token in _TOKEN.finditer(script.value):
        if token["open"]:
            raise InputError(f"its shell block has a {token[0]} that is never closed")
        if token["word"]:
            start = start if words else token.start()
            words.append(script.part(*token.span()))
        elif token["end"] and words:
            yield start, words
            words = []
    yield start, words


def _assigned(raw: list[Text], variables: Variables, *, certain: bool) -> tuple[dict[str, str], list[Text]]:
    """The leading `NAME=value` words, and the rest. A value that only running the block would show is forgotten."""
    found: dict[str, str] = {}
    while raw and (match := _ASSIGNMENT.match(raw[0].value)):
        if certain and not _runs_a_program(raw[:1]):
            words = unquoted(raw[0], SHELL, None, variables.with_values(found))
            found[match[1]] = " ".join(values_of(words)).partition("=")[2]
        else:
            variables.computed.add(match[1])
        raw = raw[1:]
    return found, raw


def _runs_a_program(raw: Sequence[Text]) -> bool:
    return any(re.search(r"\$\(|`", re.sub(r"""\\.|("(?:\\.|[^"\\])*")|'[^']*'""", r"\1", t.value)) for t in raw)


def _starts_engine(raw: Sequence[Text]) -> bool:
    return names_engine(" ".join(text.value for text in raw if " " not in text.value))


def _engine_words(raw: Sequence[Text], script: Word, arguments: Sequence[Word], variables: Variables) -> list[Word]:
    found: list[Word] = []
    for text in raw:
        if _runs_a_program([text]) or variables.computed.intersection(re.findall(rf"\$\{{?({NAME})", text.value)):
            raise InputError(f"only running its shell block would show what {text.value} is")
        if text.value in ('"$@"', "$@"):
            found += arguments
        else:
            found += unquoted(text, SHELL, script.start, variables)
    return found if script.run is not None else [fixed_word(word.value) for word in found]
