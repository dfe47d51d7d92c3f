"""A shell script as its simple commands."""

import re
from collections.abc import Iterator

from msgspec import Struct

from perwatt.inputs.variables import NAME, REFERENCE
from perwatt.inputs.words import Text
from perwatt.records.errors import InputError

OUTPUT = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"  # of a program
ASSIGNMENT = re.compile(rf"({NAME})(\+?)=")
_WORD = rf"""(?:\\[^\n]|'[^']*'|"(?:\\.|{OUTPUT}|[^"\\])*+"|{OUTPUT}|{REFERENCE}|[^\s;&|<>()'"\\])++"""
HERE_TEXT = rf"""<<<[ \t]*{_WORD}|<<-?\s*['"\\]?(?P<mark>\w+).*?(?:\n[ \t]*(?P=mark)$|\Z)"""  # a program's input
_TOKEN = re.compile(
    rf"""\\\n|\#[^\n]*|{HERE_TEXT}|[\d&]?[<>]+&?[ \t]*{_WORD}"""
    rf"""|(?P<array>{NAME}\+?=)\(|(?P<word>{_WORD}(?:\\\n{_WORD})*)"""
    r"""|(?P<end>&&|\|\||;;|\([ \t]*\)|[\n;&|()])|(?P<open>['"])""",
    re.S | re.M,
)


class SimpleCommand(Struct, frozen=True):
    start: int  # in the script
    words: list[Text]  # as written, without comments and redirections
    after: str  # the operator before it, such as `&&`
    end: str  # the operator that ends it; `()` after the name of a function
    is_array: bool = False  # Its first word is `NAME=` or `NAME+=`, and the others are the items.


def commands_in(script: Text) -> Iterator[SimpleCommand]:
    start, words, after, in_array = 0, list[Text](), "", False
    for token in _TOKEN.finditer(script.value):
        end = "".join((token["end"] or "").split()) or token["end"]
        if token["open"]:
            raise InputError(f"its script has a {token[0]} that is never closed")
        if token["array"]:
            if words:  # such as `then` or `declare -a`
                yield SimpleCommand(start, words, after, "")
            start, words, in_array = token.start(), [script.part(*token.span("array"))], True
        elif token["word"]:
            start = start if words else token.start()
            words.append(script.part(*token.span()))
        elif end and words and (end == ")" or not in_array):
            yield SimpleCommand(start, words, after, end, in_array)
            words, after, in_array = [], end, False
        elif end in ("&&", "||", ";;", ";") or (end == "\n" and after not in ("&&", "||", ";;")):
            after = end
    if words:
        yield SimpleCommand(start, words, after, "", in_array)
