"""A command in one string, split as the shell, Compose or systemd would split it."""

import os
import re
import shlex
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from perwatt.inputs.variables import NAME, Variables
from perwatt.inputs.words import Escape, Span, Text, Word, unplaced
from perwatt.records.errors import InputError

SPLIT = "\0"  # stands for a space in a variable that is not quoted; no argument can hold it
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_PLAIN = re.compile(r"""[^\\$`'"]+""")  # means itself in every kind of quoting
_OPERATOR = re.compile(r"[|;&]{1,2}|[\d&]?>.*|<.*")
_C_ESCAPE = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}|[abfnrtvs\\"'])"""


class Quoting(Struct, frozen=True):
    escapes: dict[str, str]  # for the quote that is open, or none: the pattern of an escape
    unescape: Escape
    spell: Escape  # one whole word
    inside: Callable[[str, str], str]  # text, for a place within the given quote
    splits_variables: bool = True  # An unquoted variable's value is split into words at its spaces.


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
_PASTED = replace(SHELL, splits_variables=False)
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


class _Environment(Variables):
    """Expands only `$NAME` and `${NAME}`, and refuses a variable that is not set."""

    def value_of(self, reference: str, *, optional: bool = False) -> str:
        if not re.fullmatch(NAME, name := reference.strip("${}")):
            return reference
        if name not in self.values:
            raise InputError(f"it uses ${name}, which is not set")
        return self.values[name]


def split_command(text: str, place: str, *, expand: bool = True) -> tuple[str, ...]:
    """The words of a pasted command. Continued lines are joined and, with `expand`, `~` and `$NAME` are expanded."""
    text = re.sub(r"\\\r?\n|\s\\(?=\s)", " ", text).strip().removeprefix("$ ")
    bare = re.sub(_QUOTED, "_", text)
    if operator := next(filter(_OPERATOR.fullmatch, bare.split()), None) or ("$(" in bare and "$("):
        raise InputError(f'{place} holds "{operator}", which needs a shell. Give only the engine\'s own command.')
    try:
        words = split(unplaced(text), _PASTED, None, _Environment(os.environ) if expand else None)
    except InputError as error:
        raise InputError(f"{place}: {error}.") from None
    # Path.expanduser would also turn "a//b" into "a/b".
    return tuple(os.path.expanduser(word.value) if expand else word.value for word in words)  # noqa: PTH111


def split(text: Text, quoting: Quoting, run: int | None, variables: Variables | None = None) -> list[Word]:
    """Split one simple command. Compose drops whatever follows an operator such as `&&`."""
    single = r"'(?:\\.|[^'\\])*'" if "'" in quoting.escapes else "'[^']*'"
    ends = ";&|<>" if quoting is COMPOSE else ""
    words = []
    for match in re.finditer(rf"""((?:\\.|{single}|"(?:\\.|[^"\\])*"|[^\s{ends}'"\\])++)|\S""", text.value, re.S):
        if match[0] in ("'", '"'):
            raise InputError(f"its command has a {match[0]} that is never closed")
        if not match[1]:
            break
        words += unquoted(text.part(*match.span()), quoting, run, variables)
    return words


def unquoted(raw: Text, quoting: Quoting, run: int | None, variables: Variables | None = None) -> list[Word]:
    """One word as written. With `variables` it can turn out to be none, or several."""
    value, spans, quote, opened, at = "", list[Span](), "", "", 0
    while at < len(raw.value):
        if plain := _PLAIN.match(raw.value, at):
            value, at = value + plain[0], plain.end()
            spans += raw.spans[plain.start() : at]
            continue
        expands = variables.reference if variables and quote != "'" else "(?!)"
        match = re.compile(rf"({quoting.escapes.get(quote, '(?!)')})|({expands})|.", re.S).match(raw.value, at)
        assert match
        piece, at = match[0], match.end()
        if match[1]:
            piece = quoting.unescape(piece)
        elif variables and match[2]:
            piece = variables.value_of(piece)
            piece = re.sub(r"\s+", SPLIT, piece) if quoting.splits_variables and not quote else piece
        elif piece == quote or (not quote and piece in "'\""):
            quote, opened, piece = "" if quote else piece, opened or piece, ""
        value += piece
        spans += [raw.span_of(*match.span()) for _ in piece]
    text = Text(value, spans, lambda new: raw.escape(quoting.inside(new, opened) if opened else new))
    pieces = re.finditer(f"[^{SPLIT}]+", value)
    parts = [text.part(*match.span()) for match in pieces] if quoting.splits_variables else [text]
    start, end = raw.span_of(0, len(raw.value))
    return [
        Word(part, start, end, lambda new: raw.escape(quoting.spell(new)), " ", run)
        for part in (parts or ([text] if opened else []))
    ]
