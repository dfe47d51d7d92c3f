"""The redactor, which keeps secrets out of all that is written or shown.

It hides two kinds of text: the `Secret` values that it is given, and whatever shows itself to be a secret, such as the
value of `--api-key` or the login in a URL. A record whose `secrets` field lists some is redacted with those too.
"""

import base64
import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from perwatt.host.command_secrets import Argument, arguments_of, evident_spans, is_plain_url, is_safe, variable_for
from perwatt.host.secret_shapes import (
    REDACTED,
    Span,
    apart,
    has_secret_shape,
    is_label,
    is_secret_name,
    looks_random,
    says_nothing,
    secret_spans,
)
from perwatt.records.secret import Secret
from perwatt.records.settings import format_value
from perwatt.records.study import Study

# A shorter value, such as the customary key `EMPTY` or `x`, is hidden only beside its name: it may be a common word.
MIN_LENGTH = 6
_ERROR_FIELDS = ("error", "failure")
_NAMED = re.compile(r"""(?<!\w)(\w++)["']?\s{0,3}[=:]\s{0,3}["']?""")


class Redactor:
    def __init__(self, secrets: Iterable[Secret] = (), public: Iterable[str] = ()) -> None:
        """`public` are values that the results name anyway, such as those of knobs."""
        self._secrets, self._public = tuple(secrets), frozenset(public)
        self._at: dict[str | None, list[Secret]] = defaultdict(list)
        for secret in self._secrets:
            self._at[secret.place].append(secret)
        spelt = [(secret, text) for secret in self._secrets if secret.anywhere for text in _spellings(secret)]
        self._every = _Finder(text for _, text in spelt)
        # Our own text and JSON may have a plain word such as `energy`, or a name such as `h100-sxm`, by chance.
        self._distinctive = _Finder(
            text for secret, text in spelt if not is_label(text) and (_is_named(secret) or has_secret_shape(text))
        )

    def spans(self, text: str) -> list[Span]:
        """Where the text has one of the given secrets, other than a plain word."""
        return self._distinctive.spans(text)

    def text(self, text: str) -> str:
        """For our own sentences."""
        return _without_evident(_without(text, self.spans(text)))

    def quotation(self, text: str) -> str:
        """For another program's words: engines log their environment, and servers quote the key that they refuse."""
        spans = self._every.spans(text)
        for named in _NAMED.finditer(text) if self._secrets else ():
            values = (secret.value for secret in self._at.get(named[1], ()))
            spans += [Span(named.end(), named.end() + len(v), "") for v in values if text.startswith(v, named.end())]
        return _without_evident(_without(text, spans))

    def split(self, command: Sequence[str]) -> list[list[str | Secret]]:
        """Each word as its pieces. Different secrets have different variables."""
        variables: dict[str, str] = {}
        split, words = [], frozenset(command)
        for word, argument in zip(command, arguments_of(command), strict=True):
            pieces: list[str | Secret] = []
            done, shift = 0, len(word) - len(argument.value)
            for start, end, name in self._spans(argument, words):
                stem = variable = variable_for(name)
                value, number = argument.value[start:end], 1
                while variable in variables and (variables[variable] != value or REDACTED in value):
                    number += 1
                    variable = f"{stem}_{number}"
                variables[variable] = value
                pieces += [word[done : shift + start], Secret(variable, value, argument.place)]
                done = shift + end
            split.append([piece for piece in (*pieces, word[done:]) if piece] or [""])
        return split

    def _spans(self, argument: Argument, words: frozenset[str]) -> list[Span]:
        value, spans = argument.value, evident_spans(argument, self._public, words)
        for secret in self._at.get(argument.place, ()):
            if secret.anywhere or secret.value == value:
                spans += [Span(*found.span(), secret.variable) for found in re.finditer(re.escape(secret.value), value)]
        spans += [span._replace(name=argument.place) for span in self.spans(value)]
        return apart(spans)

    def command(self, command: Sequence[str]) -> tuple[str, ...]:
        return tuple("".join(map(self._shown, pieces)) for pieces in self.split(command))

    def _shown(self, piece: str | Secret) -> str:
        if isinstance(piece, str):
            return piece
        # A proxy's address says something of a study, so only its login goes, unless all of it was given as a secret.
        bare = _without_login(piece.value)
        is_given = any(secret.value == piece.value for secret in self._at.get(piece.place, ()))
        keeps_address = bare != piece.value and not is_given and is_safe(piece.variable, bare)
        return _without_evident(piece.value) if keeps_address else REDACTED

    def data(self, value: Any, name: str = "") -> Any:
        """A copy of a record, or of plain data, that is safe to write."""
        match value:
            case str():
                is_secret = is_secret_name(name) and not says_nothing(value)
                return REDACTED if is_secret else _encodable(self.text(value))
            case msgspec.Struct():
                if own := getattr(value, "secrets", None):
                    return Redactor([*self._secrets, *own], self._public).data(replace(value, secrets=()), name)
                # Bulk samples are marked gc=False and hold numbers, and at most an error's text.
                names = [n for n in value.__struct_fields__ if value.__struct_config__.gc or n in _ERROR_FIELDS]
                changed = {n: self.data(v, n) for n in names if (v := getattr(value, n, None))}
                return replace(value, **changed) if changed else value
            case dict() if name == "headers":
                return {key: item if is_safe(str(key), str(item)) else REDACTED for key, item in value.items()}
            case dict() if name == "flags":
                return {key: self._flag_value(str(key), item) for key, item in value.items()}
            case dict():
                return {key: self.data(item, str(key)) for key, item in value.items()}
            case list() | tuple():
                return type(value)(self.command(value) if name == "command" else (self.data(v, name) for v in value))
        return value

    def _flag_value(self, flag: str, value: Any) -> Any:
        if not isinstance(value, str):
            return self.data(value, flag)
        return self.command([f"--{flag}={value}"])[0].partition("=")[2]


class _Finder:
    """Finds any of many texts in one pass, however many there are."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = frozenset(texts)
        self._lengths: dict[str, set[int]] = defaultdict(set)  # by a text's first characters
        for text in self._texts:
            self._lengths[text[:MIN_LENGTH]].add(len(text))

    def spans(self, text: str) -> list[Span]:
        return [
            Span(at, min(at + length, len(text)), "")
            for at in range(len(text) if self._texts else 0)
            for length in self._lengths.get(text[at : at + MIN_LENGTH], ())
            if text[at : at + length] in self._texts
        ]


def _is_named(secret: Secret) -> bool:
    """Its name says that it is a secret. Others are secret only because nothing says that they are not."""
    return secret.place is None or is_secret_name(secret.place)


def _spellings(secret: Secret) -> Iterator[str]:
    """As it is, and as a URL or JSON has it. An engine may log one part alone: a password, or one of several keys."""
    value = secret.value
    parts = [part for part in re.split(r"[,;=:\s]", unquote(value)) if not (is_label(part) or part.isdigit())]
    parts += [*filter(looks_random, value.split("/")), value.rpartition(" ")[2]]
    for text in (value, *(parts if _is_named(secret) else filter(has_secret_shape, parts))):
        if len(text) >= MIN_LENGTH and REDACTED not in text:
            yield from (text, quote(text, safe="", errors="replace"), json.dumps(text)[1:-1])


def _without(text: str, spans: list[Span]) -> str:
    spans = apart(spans)
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
    return REDACTED.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _without_evident(text: str) -> str:
    return _without(text, secret_spans(text))


def _without_login(url: str) -> str:
    scheme, mark, rest = url.partition("://")
    return scheme + mark + rest.rpartition("@")[2]


def _encodable(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8. Other text is not copied: msgspec omits a default by identity."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def secrets_within(texts: Iterable[str]) -> Iterator[Secret]:
    """The secrets that these show, and not the rest of them. A URL's login is sent in Base64."""
    for text in texts:
        for start, end, name in secret_spans(text):
            values = [text[start:end]]
            if name == "login" and values != [REDACTED]:
                user, _, password = unquote(values[0]).partition(":")
                values += [password, base64.b64encode(os.fsencode(f"{user}:{password}")).decode()]
            yield from (Secret(variable_for(name), value) for value in values if value)


def secrets_of_pairs(pairs: Iterable[tuple[str, str]]) -> Iterator[Secret]:
    """Of the variables or headers that a user typed."""
    return _with_parts(Secret(variable_for(name), value, name) for name, value in pairs if not is_safe(name, value))


def secrets_of_command(command: Sequence[str]) -> Iterator[Secret]:
    pieces = (piece for word in Redactor().split(command) for piece in word)
    yield from _with_parts(piece for piece in pieces if isinstance(piece, Secret))
    yield from secrets_within(word for word in command if "://" in word)


def _with_parts(secrets: Iterable[Secret]) -> Iterator[Secret]:
    """Of a URL with a login, only the login is a secret."""
    for secret in secrets:
        yield from (within := list(secrets_within([secret.value])))
        if not (within and is_plain_url(_without_login(secret.value))):
            yield secret


def environment_key() -> str:
    """The API key that servers are sent, or nothing."""
    return os.environ.get("OPENAI_API_KEY", "").strip()


def secrets_of_study(study: Study) -> tuple[Secret, ...]:
    """All that an engine or a server is given in this study, and so might repeat."""
    target = study.engine
    secrets = [*target.secrets, *secrets_of_command(target.command), *secrets_within([target.url or "", *study.dcgm])]
    for request_class in study.workload.values():
        secrets += [
            *secrets_within([*request_class.traffic_of, *request_class.prometheus]),
            *secrets_of_pairs(request_class.headers.items()),
        ]
        secrets += secrets_of_command([format_value(request_class.fields)])
    return tuple(dict.fromkeys(secrets))


def redactor(secrets: Iterable[Secret] = (), public: Iterable[str] = ()) -> Redactor:
    """It knows these secrets, and those of this process's environment."""
    return Redactor([*_of_environment(tuple(os.environ.items())), *secrets], public)


@functools.lru_cache(maxsize=1)
def _of_environment(variables: tuple[tuple[str, str], ...]) -> tuple[Secret, ...]:
    """Most of an environment is unknown to us and harmless, so only evident secrets count."""
    named = ((name, value.strip()) for name, value in variables if is_secret_name(name) and name != "PWD")
    return (*secrets_of_pairs(named), *secrets_within(value for _, value in variables))


def redact(text: str) -> str:
    return redactor().text(text)


def without_secrets(value: Any, name: str = "") -> Any:
    return redactor(secrets_of_study(value) if isinstance(value, Study) else ()).data(value, name)


def alike(stored: Any, now: Any) -> bool:
    """Equal but for what either has left out. Releases differ in what they take for a secret."""
    if isinstance(stored, list) and isinstance(now, list):
        stored, now = _with_variables_inline(stored), _with_variables_inline(now)
        return len(stored) == len(now) and all(map(alike, stored, now))
    if isinstance(stored, str) and isinstance(now, str) and REDACTED in stored + now:
        return _fits(stored, now) or _fits(now, stored)
    return bool(stored == now)


def _with_variables_inline(words: list[Any]) -> list[Any]:
    """`A=1 docker run -e A` as `docker run -e A=1`. Only a variable that is taken for a secret has the first form."""
    start = words.index("docker") if "docker" in words else 0
    before = {str(word).partition("=")[0]: word for word in words[:start]}
    rest = words[start:]
    inline = [
        before.pop(str(word), word) if flag == "-e" else word for flag, word in zip(["", *rest], rest, strict=False)
    ]
    return [*before.values(), *inline]


def _fits(redacted: str, text: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, redacted.split(REDACTED))), text, re.S))
