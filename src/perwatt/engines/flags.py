"""An engine's arguments as flags, each known by one name however it is spelt."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from perwatt.engines.spec import EngineSpec
from perwatt.records.settings import UNSET, format_value

_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCH = re.compile(r"(enable|disable|no|enforce|trust)-|async-scheduling")
_WITHOUT_NO_FORM = ("disable-log-stats", "disable-log-requests", "headless", "aggregate-engine-logging", "grpc")


class Flag(Struct, frozen=True):
    name: str  # long, without dashes; empty for the words before the first flag
    words: tuple[str, ...]  # as written

    @property
    def values(self) -> tuple[str, ...]:
        _, equals, joined = (self.words[0] if self.words else "").partition("=")
        return ((joined,) if equals else ()) + self.words[1:]


def flag_name(spec: EngineSpec, spelling: str) -> str:
    """`-tp`, `tp` and `--tensor_parallel_size=2` are all `tensor-parallel-size`."""
    for pattern, name in spec.joined_spellings.items():
        if re.fullmatch(pattern, spelling):
            return name
    head, dot, rest = spelling.partition("=")[0].lstrip("-").partition(".")
    head = head.replace("_", "-")
    return (spec.spellings.get(f"-{head}") or spec.spellings.get(f"--{head}") or head) + dot + rest


def split_flags(spec: EngineSpec, args: Sequence[str]) -> tuple[Flag, ...]:
    groups: list[list[str]] = [[]]
    for word in args:
        if _FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    flags = [Flag(flag_name(spec, words[0]), tuple(words)) for words in groups[1:]]
    names_model = groups[0] or any(flag.name in (spec.model_flag, "config") for flag in flags)
    if spec.model_may_follow_flags and not names_model:
        return _model_first(flags)
    return (Flag("", tuple(groups[0])), *flags)


def _model_first(flags: list[Flag]) -> tuple[Flag, ...]:
    """In `vllm serve --port 8000 MODEL`, the model must not be replaced along with the flag before it."""
    for i, flag in reversed(list(enumerate(flags))):
        if len(flag.values) == (1 if _SWITCH.match(flag.name) else 2) and len(flag.words) > 1:
            return (Flag("", flag.words[-1:]), *flags[:i], Flag(flag.name, flag.words[:-1]), *flags[i + 1 :])
    return (Flag("", ()), *flags)


def config_flags(spec: EngineSpec, config: object) -> tuple[Flag, ...]:
    """Convert the keys of a `--config` file to flags, as vLLM does."""
    flags: tuple[Flag, ...] = ()
    for key, value in config.items() if isinstance(config, dict) else ():
        if value not in ([], None) and not (value is False and flag_name(spec, str(key)) in _WITHOUT_NO_FORM):
            flags = with_flag(spec, flags, str(key), value)
    return flags


def same_flag(one: str, other: str) -> bool:
    return one.removeprefix("no-") == other.removeprefix("no-")


def with_flag(spec: EngineSpec, flags: Sequence[Flag], spelling: str, value: Any) -> tuple[Flag, ...]:
    """Set a flag. This replaces every spelling of it, its `--no-` form and its dotted parts."""
    name = flag_name(spec, spelling)
    parent, _, key = name.partition(".")
    if key and (whole := _json_value(flags, parent)) is not None:
        # vLLM lets a dotted part replace the whole of a JSON flag, which would lose the other keys.
        return with_flag(spec, flags, parent, _with_key(whole, key.split("."), value))
    kept = tuple(flag for flag in flags if not same_flag(flag.name, name) and not flag.name.startswith(f"{name}."))
    if value == UNSET:
        return kept
    if isinstance(value, bool) and name in spec.on_off:
        value = "on" if value else "off"
    if isinstance(value, bool) and not key:
        name = name if value else name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
        return (*kept, Flag(name, (f"--{name}",)))
    values = value if isinstance(value, list) and not key else [value]
    return (*kept, Flag(name, (f"--{name}", *map(format_value, values))))


def _json_value(flags: Sequence[Flag], name: str) -> dict[str, Any] | None:
    for flag in reversed(flags):
        if flag.name == name and flag.values:
            with suppress(ValueError):
                return value if isinstance(value := json.loads(flag.values[0]), dict) else None
    return None


def _with_key(mapping: dict[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    key, *rest = path
    if rest:
        value = _with_key(inner if isinstance(inner := mapping.get(key), dict) else {}, rest, value)
    return {k: v for k, v in (mapping | {key: value}).items() if v != UNSET}


def whole_number(flags: Mapping[str, Any], name: str, default: int) -> int:
    """A flag's value, or the default if it is missing or is not a whole number. The engine reports a bad value."""
    return int(text) if (text := str(flags.get(name))).isdecimal() else default
