"""The secrets that a typed command, variable or header shows by itself.

The value of a variable or a header is secret unless it is known to be safe, since any name may hold a key. A flag's
value is kept, except for the parts that show themselves to be secrets. Values from deployment files are held to the
stricter rule of `deploy/read/safe_values.py`.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from perwatt.host.secret_shapes import (
    Span,
    apart,
    is_label,
    is_secret_name,
    looks_random,
    name_words,
    says_nothing,
    secret_spans,
)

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

# Every shell has these, so a script that asked for one would silently get the shell's own.
_ALWAYS_SET = ("PATH", "HOME", "USER", "LANG", "PWD", "SHELL", "TERM", "HOSTNAME")


class Argument(NamedTuple):
    """What one word of a command gives, and to what."""

    place: str  # a variable or a flag; `-` after a flag has had its value, and empty before any flag
    value: str  # the end of the word, or all of it
    is_variable: bool = False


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
    if _PUBLIC_NAME.search(words) or _PROSE_NAME.search(words) or _PATH.fullmatch(value):
        return True
    if _SETTING_NAME.search(words):
        return not looks_random(value)
    if words.endswith(("attributes", "labels", "tags")) and "=" in value:
        return all(is_safe(*pair.partition("=")[::2]) for pair in value.split(","))
    return bool(_NUMBERS.fullmatch(value)) or (is_label(value) and not re.search(r"\d{4}", value))


def is_plain_url(text: str) -> bool:
    return bool(_URL.fullmatch(text))


def variable_for(name: str) -> str:
    """A variable keeps its name. A flag, a header or a key of JSON gets one like its own."""
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return f"PERWATT_{name}" if name in _ALWAYS_SET else name
    plain = re.sub(r"[^A-Z\d]+", "_", name.upper()).lstrip("_0123456789").rstrip("_")
    return _CUSTOMARY.get(name.replace("_", "-")) or plain or "PERWATT_SECRET"


def arguments_of(command: Sequence[str]) -> Iterator[Argument]:
    flag = ""  # whose value the next word is
    for word in command:
        assigned = _ASSIGNMENT.match(word)
        if assigned and (word[0] == "-" or flag in ("", "-e", "--env") or assigned[1].isupper()):
            yield Argument(assigned[1], word[assigned.end() :], is_variable=True)
            flag = ""
        elif re.match(r"--?[A-Za-z]", word):
            flag, equals, value = word.partition("=")
            yield Argument(flag, value)
            flag = "" if equals else flag
        else:
            yield Argument(flag, word)
            # vLLM takes several keys. After any other flag's value, the next word may be the model or the image.
            flag = flag if re.search("api.?key|lora", flag, re.I) else "-"


def evident_spans(argument: Argument, public: Collection[str], words: Collection[str]) -> list[Span]:
    """The secret parts of its value. `words` are those of the whole command."""
    name, value = argument.place, argument.value
    is_evident = is_secret_name(name) or secret_spans(value)
    if not is_evident and (value in public or (argument.is_variable and value in words)):
        return []  # It is shown anyway.
    if argument.is_variable:
        return [] if is_safe(name, value) else [Span(0, len(value), name)]
    return _value_spans(name, value)


def _value_spans(flag: str, value: str) -> list[Span]:
    if is_secret_name(flag):
        return [Span(0, len(value), flag)] if value and not (says_nothing(value) and value[0] in "$<[") else []
    spans = secret_spans(value)
    if _PROSE_NAME.search(name_words(flag)):
        spans = [span for span in spans if looks_random(value[span.start : span.end])]
    spans = apart([*_json_spans(value), *spans])
    if not spans and len(flag) > len("-x") and _is_opaque(flag, value):
        return [Span(0, len(value), flag)]
    return [Span(start, end, f"{flag}-{name}" if name in ("", "login") else f"-{name}") for start, end, name in spans]


def _is_opaque(name: str, value: str) -> bool:
    """A key under a name that does not say so."""
    words = name_words(name)
    if _PUBLIC_NAME.search(words) or _PROSE_NAME.search(words) or value.startswith(("{", "[")):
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
