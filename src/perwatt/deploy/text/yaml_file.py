"""A YAML file that is changed by splicing its text: a loader and a dumper would restyle lines that did not change."""

import functools
import re
from collections.abc import Iterator
from typing import Any, cast

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import Resolver

from perwatt.deploy.text.words import Text, Word, fixed_word, line_end, line_start
from perwatt.deploy.text.yaml_spelling import Plain, block, flow, quoted, scalar_text, spelling
from perwatt.inputs.yaml_values import MAX_DEPTH, MAX_VALUES
from perwatt.records.errors import InputError

Place = tuple[Any, ...]  # the document's number, then keys and positions

_HINTS = {
    r"^ *\t": " Indent with spaces, not tabs.",
    "^```": " Remove the ``` lines that came with a paste.",
    "\xa0": " Retype its no-break space as a plain one.",
    r"\{\{": " Render a Helm template first, with `helm template`.",
}


class _Alias(Node):
    """Its marks are those of `*name`, and its value is the node that it stands for."""


class _Composer(Composer, CParser, Resolver):
    """libyaml's parser, since each edit reads the file again, under a composer that keeps aliases."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        Resolver.__init__(self)

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, event = self.check_event(yaml.AliasEvent), cast(Any, self.peek_event())
        node = super().compose_node(parent, index)
        return _Alias("", node, event.start_mark, event.end_mark) if is_alias else node


class YamlFile:
    """Every scalar is text, as an argument is."""

    def __init__(self, text: str) -> None:
        self.text, self._count = text, 0
        try:
            self._root = SequenceNode("", list(yaml.compose_all(text, cast(Any, _Composer))))
            self.data: list[Any] = self._data(self._root, 0)
        except yaml.MarkedYAMLError as error:
            near = text.split("\n")[: error.problem_mark.line + 1][-2:] if error.problem_mark else []
            hint = next((advice for sign, advice in _HINTS.items() if re.search(sign, "\n".join(near), re.M)), "")
            line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise InputError(f"{line}{error.problem}.{hint}".removesuffix(".")) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"it is not YAML: {str(error).splitlines()[0]}") from None

    def _data(self, node: Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise InputError(f"it is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values")
        if isinstance(node, _Alias):
            return self._data(node.value, depth)
        if node.tag.endswith((":null", "!reset")):
            return None
        if isinstance(node, ScalarNode):
            return node.value if node.style else Plain(node.value)
        if isinstance(node, SequenceNode):
            return [self._data(item, depth + 1) for item in node.value]
        own = {str(self._data(key, depth + 1)): self._data(value, depth + 1) for key, value in node.value}
        merged = own.pop("<<", [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            own = inherited | own if isinstance(inherited, dict) else own
        return own

    def get(self, place: Place) -> Any:
        value: Any = self.data
        for key in place:
            has = key in value if isinstance(value, dict) else isinstance(value, list) and key in range(len(value))
            value = value[key] if has else None
        return value

    def _nodes(self, place: Place) -> list[Node]:
        """Those on the way, as far as they are written there rather than taken from an anchor."""
        nodes: list[Node] = [self._root]
        for key in place:
            if not (entry := _entries(nodes[-1]).get(key)):
                break
            nodes.append(entry[1])
        return nodes

    def owns(self, place: Place) -> bool:
        nodes = self._nodes(place)
        return len(nodes) > len(place) and not isinstance(nodes[-1], _Alias)

    def string(self, place: Place) -> tuple[Text, int] | None:
        """The scalar that is written at this place, and where it starts."""
        node = self._nodes(place)[-1]
        owned = self.owns(place) and isinstance(node, ScalarNode)
        return (scalar_text(self.text, node), node.start_mark.index) if owned else None

    def words(self, place: Place) -> list[Word]:
        """The items of a list."""
        if not self.owns(place):
            return [fixed_word(str(value or "")) for value in self.get(place)]
        node, words = self._nodes(place)[-1], []
        for item, value in zip(node.value, self.get(place), strict=True):
            text = scalar_text(self.text, item) if isinstance(item, ScalarNode) else fixed_word(str(value)).text
            gap = ", " if _in_flow(node) else f"\n{self._indent_of(item)}- "
            spell = spelling(item, in_flow=_in_flow(node))
            words.append(Word(text, item.start_mark.index, self._end(item), spell, gap, node.start_mark.index))
        return words

    def _end(self, node: Node) -> int:
        """A block's own mark lies after the comments and blank lines that follow it."""
        if _entries(node) and not _in_flow(node):
            return self._end(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])
        return len(self.text[: node.end_mark.index].rstrip())

    def _dash(self, item: Node) -> int:
        return self.text.rindex("-", 0, item.start_mark.index)

    def _indent_of(self, item: Node) -> str:
        return " " * (self._dash(item) - line_start(self.text, self._dash(item)))

    def _spliced(self, start: int, end: int, new: str) -> "YamlFile":
        rest = self.text[end:] or ("\n" if "\n" in new else "")  # A block's last line end is part of its value.
        return yaml_file(self.text[:start] + new + rest)

    def set(self, place: Place, value: Any) -> "YamlFile":
        """What the place takes from an anchor is copied first, so the anchor stays as it is."""
        *above, node = self._nodes(place)
        depth = len(above)
        if depth < len(place) and isinstance(node, MappingNode) and node.value:
            key = place[depth]
            return self._with_entry(node, {key: _put(self.get(place[: depth + 1]), place[depth + 1 :], value)})
        value = _put(self.get(place[:depth]), place[depth:], value)
        key_node, parent = _entries(above[-1])[place[depth - 1]][0], above[-1]
        if isinstance(value, str) and isinstance(node, ScalarNode) and node.value:
            new = value if isinstance(value, Plain) else spelling(node, in_flow=_in_flow(parent))(value)
            return self._spliced(node.start_mark.index, self._end(node), new)
        if key_node is node:
            return self._spliced(node.start_mark.index, self._end(node), flow(value))
        entry, indent = {key_node.value: value}, " " * key_node.start_mark.column
        new = flow(entry)[1:-1] if _in_flow(parent) else block(entry, indent).lstrip()
        return self._spliced(key_node.start_mark.index, self._end(node), new)

    def append(self, place: Place, item: Any) -> "YamlFile":
        node = self._nodes(place)[-1]
        if self.owns(place) and isinstance(node, SequenceNode) and node.value:
            return self._with_entry(node, [item])
        return self.set(place, [*(self.get(place) or []), item])

    def _with_entry(self, node: Node, entry: dict[str, Any] | list[Any]) -> "YamlFile":
        key, last = list(_entries(node).values())[-1]
        if _in_flow(node):
            return self._spliced(self._end(last), self._end(last), f", {flow(entry)[1:-1]}")
        at = line_end(self.text, self._end(last))
        indent = self._indent_of(last) if key is last else " " * key.start_mark.column
        return self._spliced(at, at, f"\n{block(entry, indent)}")

    def remove(self, place: Place) -> "YamlFile":
        parent, key = self.get(place[:-1]), place[-1]
        if not parent or (isinstance(parent, dict) and key not in parent):
            return self
        rest = (
            {k: v for k, v in parent.items() if k != key}
            if isinstance(parent, dict)
            else parent[:key] + parent[key + 1 :]
        )
        nodes = self._nodes(place)
        if len(nodes) > len(place) and rest and not _in_flow(nodes[-2]):
            first, node = _entries(nodes[-2])[key]
            start = self._dash(node) if first is node else first.start_mark.index
            if not self.text[line_start(self.text, start) : start].strip():
                without = self._spliced(line_start(self.text, start), line_end(self.text, self._end(node)) + 1, "")
                if without.get(place[:-1]) == rest:  # An anchor may have the key too.
                    return without
        return self.set(place[:-1], rest)

    def with_document(self, value: Any) -> "YamlFile":
        return yaml_file(self.text.removesuffix("\n") + f"\n---\n{block(value, '')}\n")

    def with_double_quotes(self, place: Place) -> "YamlFile":
        """The one style of scalar that can hold any text."""
        node = self._nodes(place)[-1]
        return self._spliced(node.start_mark.index, self._end(node), quoted(node.value))

    def as_before_outside(self, place: Place, before: "YamlFile") -> "YamlFile":
        """Whatever took its lines from this place through an anchor gets its old ones of its own."""
        file = self
        for other in list(_differences(before.data, self.data, (), place)):
            file = file.set(other, before.get(other))
        return file


@functools.lru_cache(maxsize=8)
def yaml_file(text: str) -> YamlFile:
    return YamlFile(text)


def _in_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _entries(node: Node) -> dict[Any, tuple[Node, Node]]:
    """A key's node and its value's. An item of a list is its own key."""
    if isinstance(node, MappingNode):
        return {str(key.value): (key, value) for key, value in node.value}
    return {i: (item, item) for i, item in enumerate(node.value)} if isinstance(node, SequenceNode) else {}


def _put(data: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    if isinstance(data, list):
        return [_put(item, place[1:], value) if i == place[0] else item for i, item in enumerate(data)]
    return (data or {}) | {place[0]: _put((data or {}).get(place[0]), place[1:], value)}


def _differences(old: Any, new: Any, at: Place, edited: Place) -> Iterator[Place]:
    if old == new or at == edited:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        keys = list(old)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        keys = list(range(len(old)))
    else:
        yield at
        return
    for key in keys:
        yield from _differences(old[key], new[key], (*at, key), edited)
