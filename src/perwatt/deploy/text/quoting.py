"""A command in one string, split as the shell, Compose or systemd would split it."""

import re
import shlex
from collections.abc import Callable

from msgspec import Struct

from perwatt.deploy.text.variables import REFERENCE, Variables
from perwatt.deploy.text.words import Escape, Span, Text, Word
from perwatt.records.errors import InputError

SPLIT = "\0"  # stands for a space in a variable that is not quoted; no argument can hold it
_C_ESCAPE = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}|[abfnrtvs\\"'])"""


class Quoting(Struct, frozen=True):
    escapes: dict[str, str]  # for the quote that is open, or none: the pattern of an escape
    unescape: Escape
    spell: Escape  # one whole word
    inside: Callable[[str, str], str]  # text, for a place within the given quote


def _inside_shell_quote(text: str, quote: str) -> str:
    return text.replace("'", "'\\''") if quote == "'" else re.sub(r'([$`"\\])', r"\\\1", text)


def _c_escaped(text: str, quote: str) -> str:
    text = re.sub(rf"([\\{quote}])", r"\\\1", text).replace("\n", "\\n")
    return re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _systemd_word(value: str) -> str:
    quote = "'" if '"' in value else '"'
    return value if re.fullmatch(r"[\w@%+=:,./-]+", value) else quote + _c_escaped(value, quote) + quote


SHELL = Quoting(
    {"": r"\\.", '"': r'\\[$`"\\\n]'}, lambda text: text[1:].replace("\n", ""), shlex.quote, _inside_shell_quote
)
COMPOSE = Quoting(
    {"": r"\\.", '"': r"\\."},
    lambda text: {"n": "\n", "t": "\t"}.get(text[1], text[1]),
    shlex.quote,
    _inside_shell_quote,
)
SYSTEMD = Quoting(
    dict.fromkeys(("", '"', "'"), _C_ESCAPE),
    lambda text: " " if text == "\\s" else text.encode().decode("unicode_escape"),
    _systemd_word,
    _c_escaped,
)


def split(text: Text, quoting: Quoting, run: int | None) -> list[Word]:
    """Where no shell is involved. Compose drops whatever follows an operator such as `&&`."""
    single = r"'(?:\\.|[^'\\])*'" if "'" in quoting.escapes else "'[^']*'"
    ends = ";&|<>" if quoting is COMPOSE else ""
    words = []
    for match in re.finditer(rf"""((?:\\.|{single}|"(?:\\.|[^"\\])*"|[^\s{ends}'"\\])++)|\S""", text.value, re.S):
        if match[0] in ("'", '"'):
            raise InputError(f"its command has a {match[0]} that is never closed")
        if not match[1]:
            break
        words += unquoted(text.part(*match.span()), quoting, run)
    return words


def unquoted(raw: Text, quoting: Quoting, run: int | None, variables: Variables | None = None) -> list[Word]:
    """One word as written. With `variables` it can turn out to be none, or several."""
    value, spans, quote, opened, at = "", list[Span](), "", "", 0
    while at < len(raw.value):
        expands = REFERENCE if variables and quote != "'" else "(?!)"
        match = re.compile(rf"({quoting.escapes.get(quote, '(?!)')})|({expands})|.", re.S).match(raw.value, at)
        assert match
        piece, at = match[0], match.end()
        if match[1]:
            piece = quoting.unescape(piece)
        elif variables and match[2]:
            piece = variables.value_of(piece) if quote else re.sub(r"\s+", SPLIT, variables.value_of(piece))
        elif piece == quote or (not quote and piece in "'\""):
            quote, opened, piece = "" if quote else piece, opened or piece, ""
        value += piece
        spans += [raw.span_of(*match.span()) for _ in piece]
    text = Text(value, spans, lambda new: raw.escape(quoting.inside(new, opened) if opened else new))
    parts = [text.part(*match.span()) for match in re.finditer(f"[^{SPLIT}]+", value)]
    start, end = raw.span_of(0, len(raw.value))
    return [
        Word(part, start, end, lambda new: raw.escape(quoting.spell(new)), " ", run)
        for part in (parts or ([text] if opened else []))
    ]
