"""Label matchers. They are parsed and written out again, so that no text of a user's becomes part of a query."""

import json
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from perwatt.records.errors import InputError

MAX_CHARACTERS = 2000
_MATCHER = re.compile(
    r"""\s*(?P<label>[A-Za-z_]\w*)\s*(?P<operator>=~|!~|!=|=)\s*"""
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>(?:[^'\\]|\\.)*)'|(?P<bare>[^\s,"'{}=]+))\s*(?:,|$)\s*""",
    re.ASCII | re.DOTALL,
)


class Matcher(Struct, frozen=True):
    label: str
    operator: str  # =, !=, =~ or !~
    value: str

    def __str__(self) -> str:
        return f"{self.label}{self.operator}{json.dumps(self.value, ensure_ascii=False)}"

    def accepts(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.label, "")
        found = bool(re.fullmatch(self.value, value)) if self.operator.endswith("~") else value == self.value
        return found != self.operator.startswith("!")


def parse_matchers(text: str) -> list[Matcher]:
    """Read `namespace="llm",pod=~"chat-.*"`. The braces are optional, and so are the quotes around a plain word."""
    if len(text) > MAX_CHARACTERS or not text.isprintable():
        raise InputError(f"--match takes one line of at most {MAX_CHARACTERS:,} characters.")
    rest = text.strip()
    rest = rest[1:-1].strip() if rest.startswith("{") and rest.endswith("}") else rest
    matchers = []
    while rest:
        if not (found := _MATCHER.match(rest)) or found["label"] == "__name__":
            raise InputError(f"""--match: `{rest[:80]}` is not a label matcher. Write it like 'namespace="llm"'.""")
        value = found["bare"] or re.sub(r"""\\([\\"'])""", r"\1", found["double"] or found["single"] or "")
        matchers.append(_checked(Matcher(found["label"], found["operator"], value)))
        rest = rest[found.end() :]
    return matchers


def _checked(matcher: Matcher) -> Matcher:
    if matcher.operator.endswith("~"):
        try:
            re.compile(matcher.value)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"--match: `{matcher}` holds no regular expression: {error}.") from None
    return matcher


def one_of(label: str, values: Iterable[str]) -> Matcher:
    return Matcher(label, "=~", "|".join(re.escape(value).replace(r"\-", "-") for value in values))


def format_matchers(matchers: Iterable[Matcher]) -> str:
    return ",".join(map(str, matchers))
