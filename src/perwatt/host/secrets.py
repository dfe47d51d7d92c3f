"""Keeping secrets out of all that is written or shown.

The value of a variable or a header is kept out unless it is known to be safe, since any name may hold a key. A flag's
value and other text are kept, but for the parts that show themselves to be secrets. What was kept out of a command is
remembered, and hidden wherever it turns up: engines log their environment, and servers quote what they refuse.
"""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from perwatt.host.secret_shapes import (
    REDACTED,
    Span,
    apart,
    is_label,
    is_secret_name,
    looks_random,
    name_words,
    says_nothing,
    secret_spans,
)

# A shorter value, such as the customary key `EMPTY` or `x`, is hidden only beside its name: it may be a common word.
MIN_LENGTH = 6

# Whatever these hold is public, however it looks: a commit, a GPU's UUID, a model.
_PUBLIC_NAME = re.compile(
    r"\b(?:revision|commit|digest|version|devices?|gpus|model|tokenizer|name|image|path|dir|home|cache|file|host|rm"
    r"|engine id)$"
)
_PROSE_NAME = re.compile(r"\b(?:template|prompt|grammar|message)$")
# The settings of engines and of the libraries under them, and settings by the look of their names.
_SETTING_NAME = re.compile(
    r"^(?:vllm|sglang|sgl|llama|ggml|lmcache|perwatt|hf|transformers|tokenizers|torch\w*|pytorch|triton|flashinfer|ray"
    r"|cuda|cublas|cudnn|nvidia|nccl|nvshmem|gloo|ucx|fi|hip|hsa|rocr|omp|mkl|kmp|malloc|ld|lc|python\w*|uv|xdg)\b"
    r"|\b(?:level|mode|backend|format|type|region|zone|tz|lang|env|environment|protocol|ifname|addr|ip|no proxy|agent)$"
)
_NUMBERS = re.compile(r"(?:-?\d{1,15}(?:\.\d+)?[a-zA-Z%]{0,3}(?:[-,.:;|+ ]|$))+")
_PATH = re.compile(r"(?:~|\.{1,2}|\$\{?\w+\}?)?/[^=+]*")
_URL = re.compile(r"(?:[a-z][\w+]*://[\w.:\[\]-]*|[\w.-]+:\d{2,5})(?P<rest>[/?]\S*)?")
_ASSIGNMENT = re.compile(r"(?:--env=|-e=?)?([A-Za-z_]\w*)=")
_CUSTOMARY = {"--api-key": "OPENAI_API_KEY", "-hft": "HF_TOKEN"}

_known: set[str] = set()
_public: set[str] = set()


class Secret(NamedTuple):
    variable: str  # that stands for it in a script
    value: str


def is_safe(name: str, value: str) -> bool:
    """Whether the value of a variable or a header may be written."""
    if says_nothing(value):
        return True
    if is_secret_name(name):
        return bool(_PATH.fullmatch(value) and re.search(r"\.\w{2,5}$|^/run/secrets/", value))  # where it is kept
    if secret_spans(value) or _json_spans(value):
        return False
    if url := _URL.fullmatch(value):
        return not looks_random(url["rest"] or "")
    words = name_words(name)
    if value in _public or _PUBLIC_NAME.search(words) or _PROSE_NAME.search(words) or _PATH.fullmatch(value):
        return True
    if _SETTING_NAME.search(words) or len(value.split()) > 2:  # a key is one word, after its scheme's
        return not looks_random(value)
    if words.endswith(("attributes", "labels", "tags")) and "=" in value:
        return all(is_safe(*pair.partition("=")[::2]) for pair in value.split(","))
    return bool(_NUMBERS.fullmatch(value)) or (is_label(value) and not re.search(r"\d{4}", value))


def split_secrets(command: Sequence[str]) -> list[list[str | Secret]]:
    """Each word as its pieces. Different secrets have different variables."""
    variables: dict[str, str] = {}
    split = []
    for word, spans in zip(command, _command_spans(command), strict=True):
        pieces: list[str | Secret] = []
        done = 0
        for start, end, name in spans:
            stem = variable = variable_for(name)
            value, number = word[start:end], 1
            while variable in variables and (variables[variable] != value or REDACTED in value):
                number += 1
                variable = f"{stem}_{number}"
            variables[variable] = value
            pieces += [word[done:start], Secret(variable, value)]
            done = end
        split.append([piece for piece in (*pieces, word[done:]) if piece] or [""])
    return split


def variable_for(name: str) -> str:
    """A variable keeps its name. A flag, a header or a key of JSON gets one like its own."""
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return name
    plain = re.sub(r"[^A-Z\d]+", "_", name.upper()).lstrip("_0123456789").rstrip("_")
    return _CUSTOMARY.get(name.replace("_", "-")) or plain or "PERWATT_SECRET"


def _command_spans(command: Sequence[str]) -> Iterator[list[Span]]:
    flag = ""  # whose value the next word is
    for word in command:
        assigned = _ASSIGNMENT.match(word)
        if assigned and (word[0] == "-" or flag in ("", "-e", "--env") or assigned[1].isupper()):
            name, value = assigned[1], word[assigned.end() :]
            is_shown_anyway = value in command and not is_secret_name(name) and not secret_spans(value)
            yield [] if is_safe(name, value) or is_shown_anyway else [Span(assigned.end(), len(word), name)]
            flag = ""
        elif re.match(r"--?[A-Za-z]", word):
            flag, equals, value = word.partition("=")
            shift = len(flag) + len(equals)
            yield [Span(start + shift, end + shift, name) for start, end, name in _value_spans(flag, value)]
            flag = "" if equals else flag
        else:
            yield _value_spans(flag, word)
            # vLLM takes several keys. After any other flag's value, the next word may be the model or the image.
            flag = flag if re.search("api.?key|lora", flag, re.I) else "-"


def _value_spans(flag: str, value: str) -> list[Span]:
    if is_secret_name(flag):
        return [Span(0, len(value), flag)] if value and not (says_nothing(value) and value[0] in "$<[") else []
    spans = secret_spans(value)
    if _PROSE_NAME.search(name_words(flag)):
        spans = [span for span in spans if looks_random(value[span.start : span.end])]
    spans = apart([*_json_spans(value), *spans, *_known_spans(value)])
    if not spans and len(flag) > len("-x") and _is_opaque(flag, value):
        return [Span(0, len(value), flag)]
    return [Span(start, end, f"{flag}-{name}" if name in ("", "login") else f"-{name}") for start, end, name in spans]


def _known_spans(text: str) -> Iterator[Span]:
    """A secret of the environment, which the shell has put into a command. A plain word is there by chance."""
    for secret in tuple(_known):
        if secret in text and not is_label(secret):
            yield from (Span(*match.span(), "") for match in re.finditer(re.escape(secret), text))


def _is_opaque(name: str, value: str) -> bool:
    """A key under a name that does not say so."""
    words = name_words(name)
    if _PUBLIC_NAME.search(words) or _PROSE_NAME.search(words) or value in _public or value.startswith(("{", "[")):
        return False
    if url := _URL.fullmatch(value):
        return "model" not in words and looks_random(url["rest"] or "")
    return "/" not in value and looks_random(value)


def _json_spans(text: str) -> list[Span]:
    spans = []
    with suppress(ValueError, RecursionError):
        for name, value in _json_secrets(json.loads(text) if text.lstrip().startswith(("{", "[")) else None, ()):
            for spelt in {json.dumps(value), json.dumps(value, ensure_ascii=False)}:
                spans += [Span(m.start() + 1, m.end() - 1, name) for m in re.finditer(re.escape(spelt), text)]
    return spans


def _json_secrets(data: Any, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict):
        for name, item in data.items():
            yield from _json_secrets(item, (*names, name))
    elif isinstance(data, list):
        for item in data:
            yield from _json_secrets(item, names)
    elif isinstance(data, str) and names and not says_nothing(data):
        *above, name = names
        of_pairs = any(re.search(r"\b(?:headers|env|env vars)$", name_words(outer)) for outer in above)
        if any(map(is_secret_name, names)) or (not is_safe(name, data) if of_pairs else _is_opaque(name, data)):
            yield name, data


def remember(values: Iterable[str]) -> None:
    """Hide these wherever they turn up from now on, also as a URL or JSON would spell them."""
    for value in values:
        # An engine may log one part alone: a header's value, a password, one of several keys.
        parts = [part for part in re.split(r"[,;=:\s]", unquote(value)) if not (is_label(part) or part.isdigit())]
        parts += [*filter(looks_random, value.split("/")), value.rpartition(" ")[2]]
        for text in (value, *parts):
            spellings = (text, quote(text, safe="", errors="replace"), json.dumps(text)[1:-1])
            if len(text) >= MIN_LENGTH and REDACTED not in text:
                _known.update(spellings)


def environment_key() -> str:
    """The API key that servers are sent, or nothing. It is hidden from now on."""
    remember([key := os.environ.get("OPENAI_API_KEY", "").strip()])
    return key


def remember_command(command: Sequence[str]) -> None:
    _remember_hidden([piece.value for word in split_secrets(command) for piece in word if isinstance(piece, Secret)])
    remember_within(word for word in command if "://" in word)


def remember_pairs(pairs: Mapping[str, str]) -> None:
    """The variables or headers that a user wrote down."""
    _remember_hidden([value for name, value in pairs.items() if not is_safe(name, value)])


def _remember_hidden(values: list[str]) -> None:
    remember_within(values)
    remember(value for value in values if not (_URL.fullmatch(_without_login(value)) and secret_spans(value)))


def remember_within(texts: Iterable[str]) -> None:
    """The secrets that these show, and not the rest of them. A URL's login is sent in Base64."""
    for text in texts:
        for start, end, name in secret_spans(text):
            remember([secret := text[start:end]])
            if name == "login" and secret != REDACTED:
                user, _, password = unquote(secret).partition(":")
                remember([password, base64.b64encode(os.fsencode(f"{user}:{password}")).decode()])


def remember_environment() -> None:
    """An engine inherits it. Most of it is unknown to us and harmless, so only evident secrets count."""
    remember_pairs({name: value for name, value in os.environ.items() if is_secret_name(name) and name != "PWD"})
    remember_within(os.environ.values())


def make_public(values: Iterable[str]) -> None:
    """A knob's values are named in the results, so they need not be known to be safe."""
    _public.update(values)


def redact(text: str) -> str:
    return _without_spans(_without_known(text))


def _without_known(text: str) -> str:
    for secret in sorted((secret for secret in tuple(_known) if secret in text), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def _without_spans(text: str) -> str:
    spans = secret_spans(text)
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
    return REDACTED.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def redact_command(command: Sequence[str]) -> tuple[str, ...]:
    return tuple("".join(map(_shown, pieces)) for pieces in split_secrets(command))


def _shown(piece: str | Secret) -> str:
    if isinstance(piece, str):
        return piece
    bare = _without_login(piece.value)  # A proxy's address says something of a study.
    return _without_spans(piece.value) if bare != piece.value and is_safe(piece.variable, bare) else REDACTED


def _without_login(url: str) -> str:
    return re.sub("://.*@", "://", url)


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of a record, or of plain data, that is safe to write."""
    match value:
        case str():
            return REDACTED if is_secret_name(name) and not says_nothing(value) else _encodable(redact(value))
        case msgspec.Struct():
            # Bulk samples are marked gc=False and hold numbers, and at most an error's text.
            names = value.__struct_fields__ if value.__struct_config__.gc else ("error",)
            changed = {n: without_secrets(v, n) for n in names if (v := getattr(value, n, None))}
            return replace(value, **changed) if changed else value
        case dict() if name == "headers":
            return {key: item if is_safe(str(key), str(item)) else REDACTED for key, item in value.items()}
        case dict() if name == "flags":
            return {key: _flag_value(str(key), item) for key, item in value.items()}
        case dict():
            return {key: without_secrets(item, str(key)) for key, item in value.items()}
        case list() | tuple():
            items = redact_command(value) if name == "command" else (without_secrets(item, name) for item in value)
            return type(value)(items)
    return value


def _encodable(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8. Other text is not copied: msgspec omits a default by identity."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _flag_value(flag: str, value: Any) -> Any:
    if not isinstance(value, str):
        return without_secrets(value, flag)
    return redact_command([f"--{flag}={value}"])[0].partition("=")[2]


def alike(stored: Any, now: Any) -> bool:
    """Equal but for what either has left out. Releases differ in what they take for a secret."""
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) == len(now) and all(map(alike, stored, now))
    if isinstance(stored, str) and isinstance(now, str) and REDACTED in stored + now:
        return _fits(stored, now) or _fits(now, stored)
    return bool(stored == now)


def _fits(redacted: str, text: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, redacted.split(REDACTED))), text, re.S))


remember_environment()
