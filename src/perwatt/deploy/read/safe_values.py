"""Which values of a user's file may be written. A value is secret unless its place shows that it is not.

A place is the name of a flag, a variable or a key. Even in a safe place, a value that looks like a secret is one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from perwatt.host.secret_shapes import (
    has_secret_shape,
    is_label,
    is_secret_name,
    is_switch,
    name_words,
    names_a_secret,
)

# The last word of a name says what its value is.
_SETTING = re.compile(
    r"\b(?:names?|alias|models?|tokenizer|repo|repository|image|tag|revision|version|commit|digest"
    r"|paths?|pythonpath|dirs?|directory|workdir|folder|files?|keyfile|certfile|certs|home|cache|root|volumes?|mount"
    r"|hosts?|hostname|ports?|publish|addr|address|ip|ifname|network|origins|methods|no proxy|devices?|gpus"
    r"|dtype|quantization|backend|mode|format|type|policy|method|parser|impl|implementation|level|role|runner|task"
    r"|convert|class|cls|connector|architectures|modules|plugins?|middleware|algorithm|strategy|scheduler|pooling"
    r"|sizes?|bytes|len|length|timeout|interval|period|memory|cpus?|ulimit|ipc|runtime|restart|entrypoint|platform"
    r"|config|ops|split|attn|type [kv]|override (?:kv|tensor)|scheme|protocol|region|zone|tz|lang|node env)$"
    # The libraries under an engine take no credentials.
    r"|^(?:cuda|cublas|cudnn|nvidia|nccl|nvshmem|gloo|ucx|hip|hsa|rocr|omp|mkl|kmp|malloc|ld|lc|pytorch|torch\w*"
    r"|triton|flashinfer|ggml)\b"
)
_ADDRESS = re.compile(r"\b(?:urls?|uri|endpoints?|proxy|server|backends)$")
_TEMPLATE = re.compile(r"\b(?:template|prompt|grammar|message)$")
_DESCRIPTION = re.compile(r"\b(?:description|documentation)$")
# Commits, digests and UUIDs are random, and public.
_IDENTIFIER = re.compile(
    r"\b(?:revision|commit|digest|checksum|hash|image|tag|uid|devices?|gpus|model|path|volumes?)\b"
)
_HEX = re.compile(r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{7,64})\b")

_NAMES = re.compile(r"""[\w./:@,;=+|*~^%\\"\[\] -]+""")
_NUMBER = r"-?(?:\d{1,7}|\d{1,12}000)(?:\.\d{1,9})?(?:e-?\d)?(?:[kKmMgGtT]i?[bB]?|m?s|min|h|%)?"
_NUMBERS = re.compile(rf"{_NUMBER}(?:[,:; ]{_NUMBER})*")
_PATH = re.compile(r"(?:~|\.{1,2}|/[\w.-]+|0)(?:/[\w.-]+)+/?")  # `0` stands for a variable
_KEY_FILE = re.compile(r"/run/secrets/[\w.-]+|(?:/[\w.-]+)+\.[a-z]{2,5}")
_URL = re.compile(r"[a-z][a-z\d+]*://[\w.:\[\]-]*(?P<path>(?:/[\w.-]*)*)|[\w.-]+:\d{1,5}")
_HEADER_WITH_VARIABLE = re.compile(r"(?:[\w-]+: ?)?(?:Bearer |Basic )?0")


def secret_parts(name: str, value: str) -> list[str]:
    """Nothing for a safe value, the strings that are not safe for JSON, and else the whole value."""
    if is_switch(value):
        return []
    if value.lstrip().startswith(("{", "[")) and not is_secret_name(name):
        try:
            found = [json.dumps(text, ensure_ascii=False)[1:-1] for text in _in_json(name, json.loads(value))]
            return found if all(text in value for text in found) else [value]
        except (ValueError, RecursionError):
            pass
    return [] if _is_safe(name, value) else [value]


def _in_json(name: str, data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        for key, item in data.items():
            yield from [key] if has_secret_shape(key) else _in_json(key, item)
    elif isinstance(data, list):
        for item in data:
            yield from _in_json(name, item)
    elif isinstance(data, str) or is_secret_name(name):
        yield from [str(data)] if secret_parts(name, str(data)) else []


def _is_safe(name: str, value: str) -> bool:
    words = name_words(name)
    if _HEADER_WITH_VARIABLE.fullmatch(value):
        return True
    if is_secret_name(name):
        return bool(_KEY_FILE.fullmatch(value)) and not has_secret_shape(value)
    if _NUMBERS.fullmatch(value):
        return True
    if _TEMPLATE.search(words):
        return not has_secret_shape(value)
    if _DESCRIPTION.search(words):
        return is_plain_prose(value)
    if not is_plain_prose(value, name):
        return False
    if _ADDRESS.search(words) and not words.endswith("no proxy"):
        return all(map(is_plain_address, value.split(",")))
    if _SETTING.search(words):
        urls = (part for part in re.split(r"[ ,]", value) if "://" in part)
        return bool(_NAMES.fullmatch(value)) and all(map(is_plain_address, urls))
    return bool(_PATH.fullmatch(value))


def is_plain_address(text: str) -> bool:
    """It has no login and no query, and its path is made of plain words."""
    url = _URL.fullmatch(text)
    return bool(url and all(not part or is_label(part) for part in re.split(r"[/._-]", url["path"] or "")))


def is_plain_prose(text: str, name: str = "") -> bool:
    """For a comment, a label or a description, which is safe unless it looks like a secret."""
    if is_secret_name(name) and not is_switch(text):
        return False
    text = _HEX.sub("0", text) if _IDENTIFIER.search(name_words(name)) else text
    return not (has_secret_shape(text) or names_a_secret(text))
