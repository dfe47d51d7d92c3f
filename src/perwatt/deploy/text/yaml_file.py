"""A user's YAML file, and edits to it that leave every other byte as it was.

ruamel.yaml writes each new value, and the result is spliced into the text. A round trip of the whole file would restyle
lines that did not change: it joins a folded `command: >` and a list in brackets, and allows one indentation only.
"""

import functools
from collections.abc import Iterator
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from perwatt.deploy.text.yaml_spelling import Plain, block, flow, quoted, scalar_text, spelling
from perwatt.inputs.words import Text, Word, fixed_word, line_end, line_start
from perwatt.inputs.yaml_nodes import Alias, YamlError, load_documents
from perwatt.records.errors import InputError

Place = tuple[Any, ...]  # the document's number, then keys and positions


class YamlFile:
    """Every scalar is read as text, since that is how it reaches a command."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self.root = SequenceNode("", load_documents(text, keep_aliases=True))
        except YamlError as error:
            raise InputError(str(error).removesuffix(".")) from None
        self.data: list[Any] = self._data(self.root)

    def _data(self, node: Node) -> Any:
        if isinstance(node, Alias):
            return self._data(node.value)
        if node.tag.endswith((":null", "!reset")):
            return None
        if isinstance(node, ScalarNode):
            return node.value if node.style else Plain(node.value)
        if isinstance(node, SequenceNode):
            return [self._data(item) for item in node.value]
        own = {str(self._data(key)): self._data(value) for key, value in node.value}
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

    def mappings(self, place: Place = ()) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Every mapping at or below the place, outer ones first."""
        return _mappings(self.get(place), place)

    def tag(self, place: Place) -> str | None:
        return self._nodes(place)[-1].tag if self.owns(place) else None

    def _nodes(self, place: Place) -> list[Node]:
        """The nodes from the root to the place. The list stops early at a missing key or an alias."""
        nodes: list[Node] = [self.root]
        for key in place:
            if not (entry := _entries(nodes[-1]).get(key)):
                break
            nodes.append(entry[1])
        return nodes

    def owns(self, place: Place) -> bool:
        nodes = self._nodes(place)
        return len(nodes) > len(place) and not isinstance(nodes[-1], Alias)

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
        """Undo what an edit at `place` changed elsewhere through an anchor, by writing the old values there."""
        file = self
        for other in list(_differences(before.data, self.data, (), place)):
            file = file.set(other, before.get(other))
        return file


@functools.lru_cache(maxsize=8)
def yaml_file(text: str) -> YamlFile:
    return YamlFile(text)


def _mappings(value: Any, place: Place) -> Iterator[tuple[Place, dict[str, Any]]]:
    if isinstance(value, dict):
        yield place, value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _mappings(item, (*place, key))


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
