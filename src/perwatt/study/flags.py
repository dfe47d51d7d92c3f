"""A study from its file and its flags. A flag overrides the file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.inputs.yaml_values import convert_field, parse_yaml
from perwatt.knobs.parse import checked_knob, split_assignment
from perwatt.records.check_result import TARGET_FLAGS
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.load import RequestClass
from perwatt.records.settings import without
from perwatt.records.study import Study, Target
from perwatt.records.units import parse_pairs
from perwatt.study.file import checked_study, file_in, prometheus_in, read_study, urls_or_files_in

# `requests` is a key of a class too, but its flag sets the study's.
_PART_WITH = {field: part for part in (RequestClass, Target, Study) for field in part.__struct_fields__}
_LISTS = ("--slo", "--dcgm", "--gpus", "--match")
_ONLY_ONE = {
    "--url": "A study takes one server, and `perwatt route` joins several.",
    "--trace": "Give each trace a class of its own in a study file, or join them.",
    "--prompts": "Give each file a class of its own in a study file, or join them.",
}


def study_from(file: Path | None, command: Sequence[str], knobs: Sequence[str], flags: dict[str, Any]) -> Study:
    if file and str(file).startswith(("http:/", "https:/")):
        raise InputError(f"A server's address goes after --url. {_ONLY_ONE['--url']}")
    if file and knobs and not file.suffix and not file.exists():
        raise InputError(f'There is no study file "{file}". If it is a value of a knob, write the values as A,B.')
    study = read_study(file) if file else Study(engine=Target(), workload={})
    parts: dict[type, dict[str, Any]] = {
        Target: {"command": tuple(command)} if command else {},
        RequestClass: {},
        Study: {},
    }
    if "from_" in flags:
        if command:
            raise InputError("--from and the command after `--` both give the engine. Keep one.")
        parts[Target]["file"] = file_in(Path(), flags["from_"][-1])
    slos = parse_pairs(",".join(flags["slo"])) if "slo" in flags else {}
    of_classes = {name: limit for name, limit in slos.items() if "." in name}
    if of_classes:
        unnamed = [f"{name}={limit}" for name, limit in slos.items() if name not in of_classes]
        flags = without(flags, "slo") | ({"slo": unnamed} if unnamed else {})
    for key, value in without(flags, "from_").items():
        flag, field = f"--{key.replace('_', '-')}", key if key in _PART_WITH else f"{key}_s"
        parts[_PART_WITH[field]][field] = convert_field(
            _plain(flag, _one_value(flag, value)), _PART_WITH[field], field, flag
        )
    if parts[Study].keys() & {"duration_s", "requests"}:
        study = replace(study, duration_s=None, requests=None)
    engine, workload = _target(study.engine, parts[Target]), _workload(study.workload, parts[RequestClass])
    study = replace(study, engine=engine, workload=_with_slos(workload, of_classes), **parts[Study])
    flag_knobs: dict[str, list[Any]] = {}
    for knob, values in (split_assignment(text, "--knob") for text in knobs):
        flag_knobs.setdefault(knob, []).extend(values)
    return checked_study(study, str(file or ""), flag_knobs)


def retargeted(stored: Path, command: Sequence[str], flags: dict[str, Any]) -> Study:
    """A stored study on the target that the flags name, if any. What was allowed for its own run is not allowed now."""
    study = study_from(stored, command, [], flags)
    own_model = "model" in flags or not (command or "url" in flags or "from_" in flags)
    engine = study.engine if own_model else replace(study.engine, model=None)
    return replace(study, engine=engine, allow_live=bool(flags.get("allow_live")), gpu_control=flags.get("gpu_control"))


def target_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `api.check`, as the command line would give them."""
    if unknown := sorted(keywords.keys() - TARGET_FLAGS):
        raise InputError(f'check has no keyword "{unknown[0]}". {did_you_mean(unknown[0], TARGET_FLAGS)}')
    given = {key: value for key, value in keywords.items() if value is not None}
    return {
        key: value if isinstance(value, bool) else list(map(str, value if isinstance(value, list | tuple) else [value]))
        for key, value in given.items()
    }


def _one_value(flag: str, given: Sequence[str] | bool) -> Sequence[str] | bool:
    """The last value of a repeated flag wins, unless that would silently drop a part of the study."""
    if isinstance(given, bool) or flag in ("--traffic-of", "--prometheus"):
        return given if isinstance(given, bool) else list(given)
    if flag in _ONLY_ONE and len(set(given)) > 1:
        raise InputError(f"{flag} is given {len(given)} times. {_ONLY_ONE[flag]}")
    return ",".join(given) if flag in _LISTS else given[-1]


def _plain(flag: str, value: Any) -> Any:
    if flag in ("--trace", "--prompts"):
        return file_in(Path(), value)
    if flag == "--traffic-of":
        return urls_or_files_in(Path(), value)
    if flag == "--prometheus":
        return prometheus_in(Path(), value)
    if flag == "--dcgm":
        return value.split(",")
    if flag == "--slo":
        return parse_pairs(value)
    return parse_yaml(value, flag) if flag.endswith("-tokens") else value


def _target(target: Target, given: dict[str, Any]) -> Target:
    if "url" in given:
        target = replace(target, command=(), file=None, simulate=None)
    elif given.keys() & {"command", "file", "simulate"}:
        target = replace(target, url=None, simulate=None, file=None if "command" in given else target.file)
    return replace(target, **given)


def _workload(workload: dict[str, RequestClass], given: dict[str, Any]) -> dict[str, RequestClass]:
    if not given:
        return workload
    if len(workload) > 1:
        flag = f"--{next(iter(given)).replace('_', '-')}"
        way_out = (
            f"Name the class: --slo {next(iter(workload))}.ttft_p95=2s."
            if flag == "--slo"
            else "Change it in the file."
        )
        raise InputError(f"{flag} describes one class, but the study has {len(workload)}. {way_out}")
    name, request_class = next(iter(workload.items()), ("main", RequestClass()))
    if {"prometheus", "trace"} <= given.keys():
        raise InputError("--prometheus and --trace both give the load. Keep one.")
    if given.keys() & {"traffic_of", "rate", "trace"}:
        request_class = replace(request_class, prometheus=(), since_s=None, match=None)
    if given.keys() & {"traffic_of", "prometheus"}:
        request_class = replace(
            request_class,
            rate=None,
            concurrency=None,
            trace=None,
            traffic_of=(),
            prompt_tokens=None,
            output_tokens=None,
        )
    elif "rate" in given:
        request_class = replace(request_class, concurrency=None, trace=None)
    elif "trace" in given:
        request_class = replace(request_class, rate=None, concurrency=None, prompt_tokens=None, output_tokens=None)
    elif "concurrency" in given:
        request_class = replace(request_class, rate=None)
    return {name: replace(request_class, **given)}


def _with_slos(workload: dict[str, RequestClass], limits: dict[str, str]) -> dict[str, RequestClass]:
    """`--slo CLASS.METRIC=TIME` changes that one limit, and keeps the class's others."""
    for key, limit in limits.items():
        name, _, metric = key.strip().rpartition(".")
        workload = workload or {"main": RequestClass()}
        if name not in workload:
            raise InputError(f'--slo {key}: the study has no class "{name}". It has {", ".join(workload)}.')
        slo = workload[name].slo | convert_field({metric: limit}, RequestClass, "slo", "--slo")
        workload = workload | {name: replace(workload[name], slo=slo)}
    return workload


def settings_from(assignments: Sequence[str], study: Study) -> dict[str, Any]:
    """The values of `--set KNOB=VALUE`."""
    settings = {}
    for text in assignments:
        knob, values = checked_knob(*split_assignment(text, "--set"), study.workload, "--set:")
        if len(values) > 1:
            raise InputError(f"--set {knob} takes one value. To compare several, use `perwatt tune --knob {text}`.")
        settings[knob] = values[0]
    return settings
