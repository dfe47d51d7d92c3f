"""New YAML as ruamel.yaml writes it, and the place in a file of each character of a scalar."""

import io
import re
import sys
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import (
    DoubleQuotedScalarString,
    LiteralScalarString,
    ScalarString,
    SingleQuotedScalarString,
)

from perwatt.inputs.words import Escape, Span, Text, checked_length

_BLANK = " \t\r\n"
_WRITTEN = {'"': r"\\(?:x..|u.{4}|U.{8}|\r?\n|.)|[^ \t\r\n]", "'": r"''|[^ \t\r\n]"}
# Narrower than YAML's own rule, so that no reader of any version takes it for a number, a date or a boolean.
_SAFE = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)(--?|\.?/)?[a-z][\w./=@+-]*(:[\w./=@+-]+)*", re.I | re.A)


class Plain(str):
    """A scalar without quotes, such as a number."""


def block(value: dict[str, Any] | list[Any], indent: str) -> str:
    lines = _dump(_styled(value, in_flow=False), in_flow=False).split("\n")
    margin = len(lines[0]) - len(lines[0].lstrip())  # ruamel.yaml indents even the outermost list.
    return "\n".join(line and indent + line[margin:] for line in lines)


def flow(value: Any) -> str:
    """On one line, with collections in brackets."""
    return _dump([_styled(value, in_flow=True)], in_flow=True)[1:-1]


def quoted(value: str) -> str:
    return flow(DoubleQuotedScalarString(value))


def spelling(node: yaml.Node, *, in_flow: bool) -> Escape:
    """Writes a scalar in the style of this one, where that can hold it."""
    style = getattr(node, "style", None)

    def spell(value: str) -> str:
        if style == "'" and value.isprintable():
            return flow(SingleQuotedScalarString(value))
        return value if style != '"' and _needs_no_quotes(value, in_flow=in_flow) else quoted(value)

    return spell


def _needs_no_quotes(value: str, *, in_flow: bool) -> bool:
    plain = _SAFE.fullmatch(value) or (isinstance(value, Plain) and not re.search(r"[\n,\[\]{}]", value))
    return bool(plain) and not (in_flow and ":" in value)


def _styled(value: Any, *, in_flow: bool) -> Any:
    """A copy in which the type of each string tells ruamel.yaml how to write it."""
    if isinstance(value, dict):
        return {_styled(key, in_flow=in_flow): _styled(item, in_flow=in_flow) for key, item in value.items()}
    if isinstance(value, list):
        return [_styled(item, in_flow=in_flow) for item in value]
    if not isinstance(value, str) or isinstance(value, ScalarString):
        return value
    if _needs_no_quotes(value, in_flow=in_flow):
        return Plain(value)
    is_lines = re.fullmatch(r"\S.*[^\n]\n", value, re.S) and value.replace("\n", "").isprintable()
    return LiteralScalarString(value) if is_lines and not in_flow else DoubleQuotedScalarString(value)


class _Representer(RoundTripRepresenter):
    def represent_plain(self, value: Plain) -> Any:
        """Under the tag that a reader would give it, so that `8` gets no quotes."""
        return self.represent_scalar(self.dumper.resolver.resolve(ScalarNode, value, (True, False)), str(value))


_Representer.add_representer(Plain, _Representer.represent_plain)


def _dump(value: Any, *, in_flow: bool) -> str:
    writer, text = YAML(), io.StringIO()
    writer.Representer, writer.default_flow_style, writer.width = _Representer, in_flow, sys.maxsize
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.brace_single_entry_mapping_in_flow_sequence = True
    writer.dump(value, text)
    return text.getvalue().removesuffix("\n")


def scalar_text(file: str, node: yaml.Node) -> Text:
    """Its value, traced to the file. Styles differ in how they fold blanks, but keep all else in order."""
    style, start, end = getattr(node, "style", None) or "", node.start_mark.index, node.end_mark.index
    opening = re.compile(r"(?:[&!]\S*\s+)*" + {"|": ".*", ">": ".*"}.get(style, style)).match(file, start)
    body = re.compile(_WRITTEN.get(style, r"[^ \t\r\n]")).finditer(file, opening.end() if opening else start, end)
    written = (m.span() for m in body if len(m[0]) == 1 or style == "'" or yaml.safe_load(f'"{m[0]}"').strip(_BLANK))
    spans: list[Span] = []
    for character in checked_length(node.value):
        at = spans[-1][1] if spans else start
        spans.append((at, at) if character in _BLANK else next(written, (at, at)))
    escapes: dict[str, Escape] = {'"': lambda new: quoted(new)[1:-1], "'": lambda new: new.replace("'", "''")}
    return Text(node.value, spans, escapes.get(style, str))
