"""The secrets that are written in a Compose file, a manifest or Helm values, by the key of each value."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePath

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from perwatt.deploy.read.command_scan import ANY_REFERENCE, Scanner, spans_of
from perwatt.deploy.read.definition import looks_like_engine
from perwatt.deploy.read.safe_values import is_plain_prose, secret_parts
from perwatt.deploy.text.yaml_spelling import scalar_text
from perwatt.host.secret_shapes import has_secret_shape, is_secret_name, name_words
from perwatt.inputs.words import Span, line_end
from perwatt.inputs.yaml_nodes import YamlError, load_documents
from perwatt.pace.file import NAME as PACE_FILE
from perwatt.pace.file import plugin_files
from perwatt.records.errors import InputError

# Keys of Compose, Kubernetes and the Helm chart whose values are names, by their last words.
_NAME_KEY = re.compile(
    r"\b(?:kind|namespace|uid|timestamp|pid|driver|capabilities|device ids|user|expose|networks|aliases|links|dns"
    r"|depends on|condition|extends|service|profiles|build|context|dockerfile|target|source|published|medium|effect"
    r"|operator|modes|verbs|resources|groups|add|drop|security opt|tmpfs|cpuset|signal|affinity|propagation|account"
    r"|topology key|model url|logic|(?:existing|pull) secrets?)$"
)
_SELECTING = re.compile(r"\b(?:ref|items|tolerations|match expressions)$")  # whose `key` names a key
_LABELS = re.compile(r"\b(?:labels|annotations|selector)$")
_VARIABLES = ("environment", "env", "args", "configs", "data")  # mappings whose keys are the user's own
_COMMANDS = ("entrypoint", "command", "args", "extraArgs", "test")


class YamlScan:
    """`spans` are the parts of a Compose file, a manifest or Helm values that must not be shown."""

    def __init__(self, text: str, scanner: Scanner) -> None:
        self._text, self._scanner, self._words = text, scanner, Scanner(ANY_REFERENCE, scanner.public)
        self._scalars: set[Span] = set()
        self.spans: list[Span] = []
        try:
            documents = load_documents(text)
        except YamlError:
            self.spans.append((0, len(text)))
            return
        for root in documents:
            self._scan(root, "", "")
        self._scan_comments()

    def _scan_comments(self) -> None:
        at = 0
        for start, end in [*sorted(self._scalars), (len(self._text), 0)]:
            for comment in re.compile("#.*").finditer(self._text, at, start):
                self.spans += [] if is_plain_prose(comment[0]) else [comment.span()]
            at = end

    def _span(self, node: Node) -> Span:
        start, end = node.start_mark.index, node.end_mark.index
        is_block = getattr(node, "style", None) in ("|", ">")
        span = (min(line_end(self._text, start), end) if is_block else start, end)  # A comment may follow the `|`.
        self._scalars.add(span)
        return span

    def _hide(self, node: Node) -> None:
        if isinstance(node, ScalarNode):
            self.spans += [self._span(node)] if node.value else []
        for item in node.value if isinstance(node, SequenceNode | MappingNode) else ():
            self._hide(item[1] if isinstance(node, MappingNode) else item)

    def _scan(self, node: Node, key: str, parent: str) -> None:
        if isinstance(node, MappingNode):
            self._scan_mapping(node, key, parent)
        elif isinstance(node, SequenceNode):
            for item in node.value:
                self._scan(item, key, parent)
        else:
            span = self._span(node)
            self.spans += [] if node.tag.endswith(":null") or self._is_safe(node.value, key, parent) else [span]

    def _scan_mapping(self, node: MappingNode, key: str, parent: str) -> None:
        own = {name.value: value for name, value in node.value if isinstance(name, ScalarNode)}
        texts = {name: value.value for name, value in own.items() if isinstance(value, ScalarNode)}
        commands = {n: own[n] for n in _COMMANDS if n in own and key not in _VARIABLES}
        commands = {n: one for n, one in commands.items() if all(isinstance(i, ScalarNode) for i in _items(one))}
        self._scan_commands(commands, texts.get("image") or texts.get("name"))  # A patch has no image.
        for name_node, value in node.value:
            if not isinstance(name_node, ScalarNode):
                self.spans.append((name_node.start_mark.index, value.end_mark.index))
                continue
            name, span = name_node.value, self._span(name_node)
            self.spans += [span] if has_secret_shape(name) else []
            if commands.get(name) is value:
                continue
            if name == "<<":
                self._scan(value, key, parent)
            elif name == "stringData" or (name == "data" and texts.get("kind") == "Secret"):
                self._hide(value)
            elif name == "value" and "name" in texts:
                self._scan(value, texts["name"], "env")
            elif _names_something(name, key, own):
                self._scan(value, "name", key)
            else:
                self._scan(value, name, key)

    def _is_safe(self, value: str, key: str, parent: str) -> bool:
        if value in self._scanner.public:
            return True
        if key == "environment" or _LABELS.search(name_words(key)):  # a list of NAME=value
            name, equals, assigned = value.partition("=")
            if has_secret_shape(name):
                return False
            key, value, parent = (name, assigned, key) if equals else ("name", name, key)
        if _LABELS.search(name_words(parent)) and not re.search(r"^\s*\{|\n.", value):
            return is_plain_prose(value, key)
        if parent == "data" and "." in key and not is_secret_name(key):
            return is_plain_file(key, value, self._scanner.public)
        is_name = parent not in _VARIABLES and (_NAME_KEY.search(name_words(key)) or key in ("secrets", "configs"))
        return not self._scanner.in_value("name" if is_name else key, value)

    def _scan_commands(self, commands: dict[str, Node], image: str | None) -> None:
        """An entry point and its arguments are one command."""
        nodes = [item for node in commands.values() for item in _items(node)]
        values = [node.value for node in nodes]
        spans = [self._span(node) for node in nodes]
        engine = "extraArgs" in commands or looks_like_engine(image or "", "")
        if any(isinstance(node, ScalarNode) for node in commands.values()):
            found = [(i, part) for i in range(len(values)) for part in self._in_string(values, i, engine=engine)]
        else:
            is_router = (image or "").startswith("perwatt:")  # Its first argument is a command of ours.
            has_program = is_router or not commands.keys() <= {"args", "extraArgs"}
            found = [(f.word, f.text) for f in self._words.in_words(values, engine=engine, has_program=has_program)]
        for index, part in found:
            try:
                self.spans += spans_of(part, scalar_text(self._text, nodes[index])) or [spans[index]]
            except InputError:  # It is too long to trace.
                self.spans.append(spans[index])

    def _in_string(self, values: list[str], index: int, *, engine: bool) -> Iterator[str]:
        """Unless a shell runs it, a line end in a command is a space, and its first word may be a flag's value."""
        command, before = values[index], values[index - 1].rpartition(" ")[2] if index else ""
        is_script = bool(re.fullmatch(r"-[a-z]*c[a-z]*", before))
        if is_secret_name(before) and not command.startswith("-"):
            yield command
        line = command if is_script else re.sub(r"(?<!\\)\n", " ", command)
        for _, part in self._words.in_script(line, engine=engine and not is_script):
            yield part if part in command else command


def _items(node: Node) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else [node]


def _names_something(name: str, key: str, siblings: Collection[str]) -> bool:
    """It selects a Secret's key, a node or a taint, and does not hold a value of its own."""
    if name == "secretKey":
        return "secretName" in siblings
    return name in ("key", "value", "values") and bool(_SELECTING.search(name_words(key)))


def is_plain_file(name: str, text: str, public: Collection[str] = ()) -> bool:
    """For a file in a ConfigMap. Only settings and templates are known to be safe."""
    if name.endswith((".yaml", ".yml", ".json")):
        return not YamlScan(text, Scanner(public=public)).spans
    if (name, text) in [(PurePath(path).name, body) for path, body in plugin_files().items()]:
        return True
    is_template = name == PACE_FILE or name.endswith((".jinja", ".jinja2", ".j2"))
    return not secret_parts("template" if is_template else "" if "." in name else name, text)
