"""YAML that people write, turned into typed values with errors that name the place and the likely fix.

A struct's field `duration_s` is the key `duration` and takes a time with its unit. A `Share` takes `10%`.
Keys and fixed choices are matched whatever their letter case, with `-` for `_`.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect
from yaml.constructor import SafeConstructor

from perwatt.inputs.yaml_nodes import MAX_BYTES, MAX_VALUES, YamlError, load_documents
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.units import parse_seconds

T = TypeVar("T")


class _Constructor(SafeConstructor):
    """Python values from nodes. It refuses a key that is given twice."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError):  # PyYAML trusts a tag such as !!bool
            problem = f'"{str(node.value)[:60]}" is no {node.tag.rpartition(":")[2]}'
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return parse_yaml(data, str(path))


def parse_yaml(text: str | bytes, where: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{where} is larger than the limit of {MAX_BYTES >> 20} MB. Is it the right file?")
    try:
        documents = load_documents(text)
        if len(documents) > 1:
            raise YamlError("another document starts here, and only one is read.", documents[1].start_mark.line)
        return _Constructor().construct_document(documents[0]) if documents else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}.") from None
    except YamlError as error:
        raise InputError(f"{where}{':' if error.line is None else ','} {error}") from None


def plain_data(value: Any, where: str) -> Any:
    """A copy of a Python caller's value as a file would give it. Paths, ranges and NumPy's numbers are welcome."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping | range):
            return dict(item) if isinstance(item, Mapping) else list(item[: MAX_VALUES + 1])
        return item.tolist() if hasattr(item, "tolist") else os.fspath(item)

    try:
        return msgspec.to_builtins(value, enc_hook=plain)
    except (TypeError, RecursionError) as error:
        raise InputError(f"{where} must hold only text, numbers, paths, lists and mappings: {error}.") from None


def convert(data: Any, kind: type[T], where: str) -> T:
    """`data` as the struct `kind`. `where` names its source in errors, such as the file's path."""
    tidy = _tidy(data, inspect.type_info(kind), f"{where}:")
    try:
        return msgspec.convert(tidy, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None


def convert_field(value: Any, kind: type, name: str, place: str) -> Any:
    """One field of the struct `kind`, such as a flag's text. `place` names it in errors."""
    if name.endswith("_s"):
        return parse_seconds(value, place)
    annotation = next(field.type for field in msgspec.structs.fields(kind) if field.name == name)
    return msgspec.convert(_tidy(value, inspect.type_info(annotation), place), annotation, strict=False)


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def _tidy(value: Any, kind: inspect.Type, place: str) -> Any:
    match kind:
        case inspect.Metadata(extra={"parse": parse}):
            return parse(value, place)
        case inspect.UnionType():
            return _tidy(value, _member_for(value, kind), place)
        case inspect.StructType():
            return _tidy_struct(_mapping(value, place), kind, place)
        case inspect.DictType():
            items = _mapping(value, place).items()
            return {_tidy(k, kind.key_type, place): _tidy(v, kind.value_type, _below(place, k)) for k, v in items}
        case inspect.ListType() | inspect.VarTupleType():
            listed = value if isinstance(value, list | tuple) else [value]
            return [_tidy(item, kind.item_type, f"{place}[{i}]") for i, item in enumerate(listed)]
        case inspect.LiteralType():
            return _choice(value, kind, place)
        case inspect.IntType() | inspect.FloatType():
            return _number(value, kind, place)
        case inspect.BoolType() | inspect.StrType():
            return _scalar(value, kind, place)
    return value


def _tidy_struct(data: dict[Any, Any], kind: inspect.StructType, place: str) -> dict[str, Any]:
    fields = {field.name.removesuffix("_s"): field for field in kind.fields}
    tidy = {}
    for key, value in data.items():
        field = fields.get(plain_key(key))
        if field is None:
            raise InputError(f'{place} has no key "{key}". {did_you_mean(key, fields)}'.replace(": has", " has"))
        if field.name in tidy:
            raise InputError(f"{_below(place, key)} is given twice.")
        if value is not None:
            timed, below = field.name.endswith("_s"), _below(place, key)
            tidy[field.name] = parse_seconds(value, below) if timed else _tidy(value, field.type, below)
    for key, field in fields.items():
        if field.required and field.name not in tidy:
            raise InputError(f'{place} needs the key "{key}".'.replace(": needs", " needs"))
    return tidy


def _member_for(value: Any, union: inspect.UnionType) -> inspect.Type:
    members = [member for member in union.types if not isinstance(member, inspect.NoneType)]
    for member in members:
        if isinstance(member, inspect.LiteralType) and str(value).lower() in member.values:
            return member
    nested = inspect.StructType | inspect.DictType
    fitting = [member for member in members if isinstance(member, nested) == isinstance(value, dict)]
    return min(fitting or members, key=lambda member: isinstance(member, inspect.LiteralType))


def _mapping(value: Any, place: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        hint = " Retype its no-break space (\\xa0) as a plain one." if "\xa0" in str(value) else ""
        raise InputError(f'{place} must hold "key: value" pairs, not {str(value)[:60]!r}.{hint}')
    return value


def _choice(value: Any, kind: inspect.LiteralType, place: str) -> Any:
    choices = {plain_key(choice): choice for choice in kind.values}
    if plain_key(value) not in choices:
        raise InputError(f'{place} does not take "{value}". {did_you_mean(value, map(str, kind.values))}')
    return choices[plain_key(value)]


def _number(value: Any, kind: inspect.IntType | inspect.FloatType, place: str) -> float:
    whole = isinstance(kind, inspect.IntType)
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise InputError(f'{place} must be a plain {"whole " if whole else ""}number, not "{value}".')
    if kind.gt is not None and number <= kind.gt:
        raise InputError(f"{place} must be above {kind.gt:g}, not {value}.")
    if kind.ge is not None and number < kind.ge:
        raise InputError(f"{place} must be at least {kind.ge:g}, not {value}.")
    if kind.le is not None and number > kind.le:
        raise InputError(f"{place} is {value}, above the limit of {kind.le:,.0f}.")
    return value if whole and isinstance(value, int) else int(number) if whole else number


def _scalar(value: Any, kind: inspect.Type, place: str) -> Any:
    if isinstance(kind, inspect.StrType):
        if isinstance(value, dict | list) or value is None:
            raise InputError(f"{place} must be text, not {value}.")
        return str(value)
    answers = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if str(value).lower() not in answers:
        raise InputError(f'{place} must be true or false, not "{value}".')
    return answers[str(value).lower()]


def _below(place: str, key: object) -> str:
    return f"{place} {key}" if place.endswith(":") or place.startswith("--") else f"{place}.{key}"
