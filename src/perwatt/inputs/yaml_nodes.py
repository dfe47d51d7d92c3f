"""The one YAML loader: text into nodes that know their place in it, within limits and with errors that give a hint.

It builds on libyaml, through PyYAML. ruamel.yaml's own binding refuses a Compose list such as `[./models:/models]`.
"""

import re
from typing import Any, cast

import yaml
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import BaseResolver

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    "^```": "Remove the ``` lines that came with a paste.",
    "\xa0": "Retype its no-break space (\\xa0) as a plain one.",
    r"[\[{]{33}": f"The limit is {MAX_DEPTH} levels.",
    r"\{\{": "Render a Helm template first, with `helm template`.",
}


class YamlError(Exception):
    """Its text says what is wrong. The caller names the file."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"line {line + 1}: {problem}")
        self.line = line


class Alias(yaml.Node):
    """Its marks are those of `*name`, and its value is the node that it stands for."""


class _Loader(Composer, CParser, BaseResolver):
    """An alias lets a small file stand for a huge value, so each counts as all that it stands for."""

    def __init__(self, text: str | bytes, *, keep_aliases: bool) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        BaseResolver.__init__(self)
        self._keep_aliases = keep_aliases
        self._count = self._depth = self._deepest = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # the values and the levels of each anchored node

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = cast(Any, self.peek_event())
        if isinstance(event, yaml.AliasEvent):
            target = super().compose_node(parent, index)
            self._grow(*self._extents.get(target, (0, MAX_DEPTH + 1)))  # An unfinished node contains itself.
            marks: Any = (event.start_mark, event.end_mark)
            return Alias("", target, *marks) if self._keep_aliases else target
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._grow(1, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._extents[node] = (self._count - count, self._deepest - self._depth)
        self._deepest = max(deepest, self._deepest)
        return node

    def _grow(self, values: int, levels: int) -> None:
        self._count += values
        self._deepest = max(self._deepest, self._depth + levels)
        if self._count > MAX_VALUES:
            raise YamlError(f"it is past the limit of {MAX_VALUES:,} values.")
        if self._deepest > MAX_DEPTH:
            raise YamlError(f"it is nested past the limit of {MAX_DEPTH} levels.")


# YAML 1.2's plain values: `on`, `off`, `1:30` and dates stay text, as engines' flags need.
for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?(\d+\.\d*(e[-+]?\d+)?|\.\d+(e[-+]?\d+)?|\d+e[-+]?\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$", re.I), None)


def load_documents(text: str | bytes, *, keep_aliases: bool = False) -> list[yaml.Node]:
    """The root node of each document. Raises YamlError."""
    try:
        loader, documents = _Loader(text, keep_aliases=keep_aliases), []
        while loader.check_node():
            documents.append(cast(yaml.Node, loader.get_node()))
        return documents
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        lines = (text if isinstance(text, str) else text.decode(errors="replace")).split("\n")
        near = "\n".join(lines[: line + 1][-2:])
        hint = next((advice for sign, advice in _HINTS.items() if re.search(sign, near, re.M)), "")
        raise YamlError(f"{error.problem}. {hint}".strip(), line) from None
    except (yaml.YAMLError, ValueError) as error:
        raise YamlError(f"it is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None
