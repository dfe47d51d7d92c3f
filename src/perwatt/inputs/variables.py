"""`${NAME:-default}` as Compose and the shell read it, and the files that set variables."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from perwatt.inputs.yaml_nodes import MAX_BYTES
from perwatt.records.errors import InputError

NAME = r"[A-Za-z_]\w*"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"  # defaults may nest three deep
REFERENCE = rf"\$(?:{NAME}|{_BRACES})"
_PARTS = re.compile(rf"\$\{{?({NAME})(?:(:?)([-+?=])(.*))?\}}?", re.S)
_OPTIONAL_FLAGS = re.compile(r"ARGS|FLAGS|OPTS|OPTIONS|EXTRA")
_ASSIGNMENT = re.compile(rf"""^[ \t]*(?:export\s+)?({NAME})[ \t]*=[ \t]*('[^']*'|"(?:[^"\\]|\\.)*"|.*)""", re.M)


class Expansion:
    """Counts the text that variables stand for. A few that refer to each other can stand for gigabytes."""

    def __init__(self) -> None:
        self._characters = 0

    @property
    def is_spent(self) -> bool:
        return self._characters > MAX_BYTES

    def counted(self, value: str) -> str:
        self._characters += len(value)
        if self.is_spent:
            raise InputError(f"its variables expand to more than the limit of {MAX_BYTES >> 20} MB")
        return value


class Variables:
    """A variable with no value stays as `${NAME}`: a diagnosis can do without it, though a trial can't."""

    reference = REFERENCE  # the pattern of what `value_of` takes

    def __init__(self, values: Mapping[str, str], missing: set[str] | None = None) -> None:
        self.values: ChainMap[str, str] = ChainMap(dict(values))
        self.missing, self._expansion = set() if missing is None else missing, Expansion()

    def with_values(self, values: dict[str, str], *, outranking: bool = True) -> "Variables":
        """It sees later changes to `values`, and shares the limit on expansion."""
        scope = Variables({})
        scope.values = ChainMap(values, self.values) if outranking else ChainMap(self.values, values)
        scope._expansion = self._expansion
        return scope

    def expand(self, text: str, *, optional: bool = False) -> str:
        return re.sub(rf"\$\$|{self.reference}", lambda match: self.value_of(match[0], optional=optional), text)

    def value_of(self, reference: str, *, optional: bool = False) -> str:
        """With `optional`, a variable that is not set is empty, unless it is written as `${NAME:?}`."""
        if reference == "$$":
            return "$"
        if not (parts := _PARTS.fullmatch(reference.removesuffix("}"))):
            raise InputError(f"perwatt can't work out {reference}")
        name, colon, sign, other = parts.groups()
        value = self.values.get(name)
        is_set = bool(value) if colon else value is not None
        if sign == "+":
            return self.expand(other, optional=optional) if is_set else ""
        if is_set:
            return self._expansion.counted(value or "")
        if sign in ("-", "="):
            return self.expand(other, optional=optional)
        if sign != "?" and (optional or _OPTIONAL_FLAGS.search(name)):
            return ""
        self.missing.add(name)
        return f"${{{name}}}"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB. Is it the right file?")
        return data.decode()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it in that encoding.") from None


def plain_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_variables(path: Path, known: Mapping[str, str] | None) -> dict[str, str]:
    """A file of `NAME=value` lines. Compose's can refer to `known` variables and end in a comment; systemd's can't."""
    text, found = plain_text(read_text(path)), dict[str, str]()
    variables = Variables(known or {}).with_values(found, outranking=False)
    for name, written in _ASSIGNMENT.findall(text.replace("\\\n", "") if known is None else text):
        if re.fullmatch(r"'.*'", written, re.S):
            found[name] = written[1:-1]
            continue
        if re.fullmatch(r'".*"', written, re.S):
            value = re.sub(r'\\(["\\])', r"\1", written[1:-1])
        else:
            value = (written if known is None else re.sub(r"\s+#.*", "", written)).strip()
        found[name] = value if known is None else variables.expand(value, optional=True)
    return found
