"""How YAML spells a value, in both directions."""

import math
import re
from typing import Any

import yaml

from perwatt.deploy.text.words import Escape, Span, Text, checked_length

_BLANK = " \t\r\n"
_WRITTEN = {'"': r"\\(?:x..|u.{4}|U.{8}|\r?\n|.)|[^ \t\r\n]", "'": r"''|[^ \t\r\n]"}
# Narrower than YAML's own rule, so that no reader of any version takes it for a number, a date or a boolean.
_SAFE = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)(--?|\.?/)?[a-z][\w./=@+-]*(:[\w./=@+-]+)*", re.I | re.A)


class Plain(str):
    """A scalar without quotes, such as a number."""


def quoted(value: str) -> str:
    return yaml.safe_dump(str(value), default_style='"', width=math.inf, allow_unicode=True).strip()


def spelling(node: yaml.Node, *, in_flow: bool) -> Escape:
    """Writes a scalar in the style of this one, where that can hold it."""
    style = getattr(node, "style", None)

    def spell(value: str) -> str:
        if style == "'" and value.isprintable():
            return "'" + value.replace("'", "''") + "'"
        return quoted(value) if style == '"' else _scalar(value, in_flow=in_flow)

    return spell


def _scalar(value: Any, *, in_flow: bool) -> str:
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    plain = _SAFE.fullmatch(value) or (isinstance(value, Plain) and not re.search(r"[\n,\[\]{}]", value))
    return value if plain and not (in_flow and ":" in value) else quoted(value)


def flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(flow, value))}]" if isinstance(value, list) else _scalar(value, in_flow=True)


def block(value: dict[str, Any] | list[Any], indent: str) -> str:
    inner, lines = f"{indent}  ", []
    heads = [f"{_scalar(key, in_flow=False)}:" for key in value] if isinstance(value, dict) else ["-" for _ in value]
    for head, item in zip(heads, value.values() if isinstance(value, dict) else value, strict=True):
        if isinstance(item, dict | list) and item:
            body = f" {block(item, inner).lstrip()}" if head == "-" else f"\n{block(item, inner)}"
        elif (
            isinstance(item, str) and re.fullmatch(r"\S.*[^\n]\n", item, re.S) and item.replace("\n", "").isprintable()
        ):
            body = " |\n" + "\n".join(line and inner + line for line in item.splitlines())
        else:
            body = f" {flow(item) if isinstance(item, dict | list) else _scalar(item, in_flow=False)}"
        lines.append(indent + head + body)
    return "\n".join(lines)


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
