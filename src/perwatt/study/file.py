"""A study from its YAML file or a mapping, and the checks that span several of its keys."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from perwatt.host.files import expanded
from perwatt.inputs.quoting import split_command
from perwatt.inputs.yaml_values import convert, plain_data, plain_key, read_yaml
from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.parse import checked_knob
from perwatt.knobs.values import AUTO
from perwatt.net.url import is_address, parse_url, with_scheme
from perwatt.records.errors import InputError
from perwatt.records.load import DEFAULT_STREAMS, RequestClass
from perwatt.records.settings import without_defaults
from perwatt.records.study import Study, Target
from perwatt.records.units import format_seconds
from perwatt.results import migrate
from perwatt.study.deployment_file import with_command_of_file
from perwatt.study.goal import goal_name
from perwatt.study.moved import with_moved_files
from perwatt.study.secrets import with_secrets_from_environment
from perwatt.study.stored import as_typed

LONGEST_SIMULATION_S = 10 * 86400  # more than a week's trace, and some minutes of real time


def read_study(path: Path) -> Study:
    """The file as it stands. Flags may still complete it, so `checked_study` comes after."""
    data = read_yaml(path)
    if path.suffix.lower() == ".json" and isinstance(data, dict):
        data = {"settings": migrate.bench_settings(path)} | as_typed(data)
    study = _study_in(data, str(path), path.parent)
    return with_moved_files(study, path.parent) if path.name == "study.json" else study


def study_of(given: str | os.PathLike[str] | Mapping[str, Any] | Study) -> Study:
    """The checked study in a file or in a mapping with a file's keys. A Study is one that was checked before."""
    if isinstance(given, Study):
        return given
    if isinstance(given, str | os.PathLike):
        return checked_study(read_study(Path(given)), str(given))
    data = plain_data(given, "study")
    return checked_study(_study_in(as_typed(data) if isinstance(data, dict) else data, "study", Path()), "study")


def checked_settings(settings: Mapping[str, Any], study: Study, place: str) -> dict[str, Any]:
    _check_text(settings := plain_data(settings, place), f"{place} ")
    given = settings.items()
    checked = dict(checked_knob(knob, [value], study.workload, place) for knob, value in given)
    if checked.get(PACE_TPOT) == [AUTO]:
        raise InputError(f"{place} {PACE_TPOT}={AUTO} is for tune, which fits the pace. Give a time, such as 25ms.")
    return without_defaults({knob: value for knob, (value,) in checked.items()})


def _study_in(data: Any, where: str, folder: Path) -> Study:
    """Its files are found from `folder`."""
    if not isinstance(data, dict):
        raise InputError(f'{where} is not a study: it must hold keys such as "engine:" and "workload:".')
    for key, tidy in (("engine", _engine), ("workload", _workload)):
        spelt = next((given for given in data if plain_key(given) == key), key)
        data[spelt] = tidy(data[spelt], where) if isinstance(data.get(spelt), dict) else data.get(spelt) or {}
    study = convert(data, Study, where)
    workload = {
        name: replace(
            kind,
            trace=file_in(folder, kind.trace),
            prompts=file_in(folder, kind.prompts),
            traffic_of=urls_or_files_in(folder, kind.traffic_of),
            prometheus=prometheus_in(folder, kind.prometheus),
        )
        for name, kind in study.workload.items()
    }
    engine = replace(study.engine, file=file_in(folder, study.engine.file))
    if engine.simulate:
        engine = replace(
            engine, simulate=_name_or_file(folder, engine.simulate), model=_name_or_file(folder, engine.model)
        )
    return replace(study, workload=workload, engine=engine, draft=_name_or_file(folder, study.draft))


def _name_or_file(folder: Path, text: str | None) -> str | None:
    """A built-in name as it is, and a file beside the study (`my-GPU.yaml:2`) by its full path."""
    return file_in(folder, text) if text and os.path.lexists(folder / text.partition(":")[0]) else text


def _engine(data: dict[str, Any], where: str) -> Any:
    if {"from", "command"} <= set(map(plain_key, data)):
        raise InputError(f"{where}: engine has both from and command. Keep one.")
    data = {"file" if plain_key(key) == "from" else key: value for key, value in data.items()}
    return {
        key: split_command(value, f"{where}: engine.command")
        if plain_key(key) == "command" and type(value) is str
        else value
        for key, value in data.items()
    }


def _workload(data: dict[str, Any], where: str) -> Any:
    for name, kind in data.items():
        if kind is not None and not isinstance(kind, dict):
            raise InputError(f"{where}: workload holds classes by name. Write it like `main: {{{name}: {kind}}}`.")
    return {name: kind or {} for name, kind in data.items()}


def file_in(folder: Path, name: str | None) -> str | None:
    return str((folder / expanded(name)).absolute()) if name else None


def urls_or_files_in(folder: Path, sources: Iterable[str]) -> tuple[str, ...]:
    return tuple(source if "://" in source else file_in(folder, source) or "" for source in sources)


def prometheus_in(folder: Path, sources: Iterable[str]) -> tuple[str, ...]:
    return urls_or_files_in(folder, (with_scheme(text) if is_address(text) else text for text in sources))


def checked_study(study: Study, where: str, flag_knobs: dict[str, list[Any]] | None = None) -> Study:
    """The study with its defaults filled in. `where` is its file's name, or empty where it came from flags."""
    at = f"{where}: " if where else ""
    _check_text([study, flag_knobs], at)
    study = with_secrets_from_environment(replace(study, engine=with_command_of_file(study.engine, at)), at)
    workload = {
        name: _checked_class(name, kind, f"{at}workload.{name}" if where else "The load")
        for name, kind in (study.workload or {"main": RequestClass()}).items()
    }
    if study.duration_s is not None and (study.requests or study.duration_s == 0):
        raise InputError(f"{at}give either a duration above 0 or a number of requests, not both.")
    if study.ray and study.engine.simulate:
        raise InputError(f"{at}a simulation runs on this machine alone. Leave out ray.")
    simulated_s = (study.duration_s or 0) + (study.warmup_s or 0) + study.settle_s
    if study.engine.simulate and simulated_s > LONGEST_SIMULATION_S:
        raise InputError(
            f"{at}A run of {format_seconds(simulated_s)}, warm-up included, is above the simulator's limit of "
            f"{format_seconds(LONGEST_SIMULATION_S)}. Give a shorter duration or warm-up."
        )
    for name in ("budget", "stall"):
        if getattr(study, f"{name}_s") == 0:
            raise InputError(f"{at}{name} must be above 0.")
    knobs = dict(checked_knob(knob, values, workload, f"{at}knobs:") for knob, values in study.knobs.items())
    knobs |= dict(checked_knob(knob, values, workload, "--knob:") for knob, values in (flag_knobs or {}).items())
    return replace(
        study,
        engine=_checked_target(study.engine, at),
        workload=workload,
        goal=study.goal and goal_name(study.goal, list(workload), f"{at}goal" if where else "--goal"),
        knobs=knobs,
        draft=_name_or_file(Path(), study.draft) or None,
        gpus=tuple(part.strip() for given in study.gpus for part in given.split(",") if part.strip()),
    )


def _check_text(value: Any, at: str) -> None:
    """Results are JSON, which holds only Unicode, and no file's name or command may hold a NUL."""
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"{at}{value[-100:]!a} holds a NUL or is not UTF-8. Retype it, or rename the file.")
    if isinstance(value, Struct):
        value = asdict(value)
    if isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_text(item, at)


def _checked_target(target: Target, at: str) -> Target:
    if not (target.command or target.url or target.simulate):
        raise InputError(
            f"{at}No engine is given. Name a running server with --url URL, put its command after `--`, "
            "give its deployment file with --from FILE, or try --simulate h100-sxm --model qwen3-8b."
        )
    if target.url and (target.command or target.simulate):
        raise InputError(f"{at}A url can't go with a command or a simulation. Give one engine.")
    if (target.replicas or 1) > 1 and target.simulate and not target.command:
        raise InputError(f"{at}engine.replicas needs the command of one replica, or a deployment file.")
    if not target.url:
        return target
    if parse_url(target.url) is None:
        raise InputError(f'{at}"{target.url}" is not a URL. Write it like http://127.0.0.1:8000.')
    return replace(target, url=with_scheme(target.url))


def _checked_class(name: str, kind: RequestClass, place: str) -> RequestClass:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InputError(f"{place}: a class's name is up to 64 letters, digits, - and _.")
    if kind.rate and (kind.concurrency or kind.trace):
        other = "concurrency" if kind.concurrency else "trace"
        raise InputError(f"{place} has both a rate and a {other}, and each decides when requests are sent. Keep one.")
    if kind.trace and (kind.prompt_tokens or kind.output_tokens):
        raise InputError(f"{place} takes its lengths from its trace. Leave out the prompt and output tokens.")
    if kind.traffic_of and (kind.trace or kind.prompts):
        raise InputError(f"{place} takes its lengths from --traffic-of, so it can't have a trace or prompts too.")
    if kind.prometheus and (kind.rate or kind.traffic_of or kind.prompt_tokens or kind.output_tokens):
        raise InputError(f"{place} takes its rate and its lengths from --prometheus. To change the rate, use speedup.")
    if not kind.prometheus and (kind.since_s or kind.match):
        raise InputError(f"{place} has --since or --match, which go with --prometheus.")
    described = kind.rate or kind.concurrency or kind.trace or kind.traffic_of or kind.prometheus
    return kind if described else replace(kind, concurrency=DEFAULT_STREAMS)
