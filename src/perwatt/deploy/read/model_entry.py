"""A model and the engine's arguments in any YAML, where an operator or a chart makes the container from them.

KServe, KubeAI, Ray Serve and many Helm charts are written so. The command is known, but not what surrounds it.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from perwatt.deploy.read.container import image_of
from perwatt.deploy.read.definition import Definition, looks_like_engine
from perwatt.deploy.text.script import is_engine_image
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.deploy.text.yaml_spelling import Plain
from perwatt.engines.flags import config_flags
from perwatt.engines.known import DEFAULT_ENGINE, ENGINES
from perwatt.host.secret_shapes import name_words
from perwatt.inputs.quoting import split_command
from perwatt.inputs.words import Span
from perwatt.records.errors import InputError

MOST_ENTRIES = 200
_DATA = ("ConfigMap", "Secret")
_SERVING = ("InferenceService", "LLMInferenceService", "Model")
_ARGUMENTS = re.compile(r"(?:(?:extra|additional|engine|vllm|sglang|server) ){0,2}(?:args|arguments)|engine kwargs")
_MODEL = re.compile(r"storage uri|model(?: (?:source|uri|url|path|id|name))?")
_IN_MODEL = ("model source", "uri", "url", "repo", "repository", "id", "model id", "name", "path")  # best first
_MODEL_FLAG = re.compile(r"--model(?:[-_](?:id|path))?(?:=|$)")
_ENGINE_WORDS = re.compile(r"vllm|sglang|llm_configs|LLMInferenceService|'name': 'huggingface'", re.I)
_SETTINGS = ("dtype", "quantization", "pipeline-parallel-size", *DEFAULT_ENGINE.often_tuned)


class ModelEntry(Definition):
    noun = "model"

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        return dict.fromkeys(_entries(yaml_file(text), path), True) or None

    @classmethod
    def documents(cls, text: str, path: Path) -> dict[str, object]:
        return {name: place[0] for name, place in _entries(yaml_file(text), path).items()}

    def read(self) -> None:
        file = yaml_file(self.text)
        place = _entries(file, self.path)[self.name]
        entry, around = file.get(place), [*_around(file, place)]
        runtime = _runtime(file, entry.get("runtime")) or file.get((*place, "template", "containers", 0)) or {}
        spec = ENGINES[self.kind or ("sglang" if "sglang" in str([entry, runtime]).lower() else "vllm")]
        words = [*_arguments(runtime), *_settings(entry, around), *_arguments(entry)]
        # KServe's own server calls the model `--model_id`, and the name that it is served under `--model_name`.
        words = [
            re.sub(r"^--model[-_]id\b", "--model", re.sub(r"^--model[-_]name\b", "--served-model-name", w))
            for w in words
        ]
        model = next(filter(None, map(_model_in, around)), None)
        named = [f"--{spec.model_flag}", model] if model and not _names_own_model(words) else []
        words = _without_model(words) if named else words
        images = filter(is_engine_image, map(image_of, (runtime, *around)))
        image, env = next(images, ""), _variables(runtime) | _variables(entry)
        container = ["docker", "run", *(word for name in env for word in ("-e", name)), "--entrypoint=", image]
        assigned = [f"{name}={value}" for name, value in env.items()]
        self.line = (*assigned, *(container if image else ()), *spec.image_command, *named, *words)
        self.obstacles.append("an operator or a chart makes its container")

    def secret_spans(self, text: str, public: Collection[str]) -> list[Span]:
        return [(0, len(text))]  # The file is never copied.


def _entries(file: YamlFile, path: Path) -> dict[str, Place]:
    """Those with arguments or, in a document that has none, those with a model."""
    places: list[Place] = []
    spelt_out = {place[0] for place, one in file.mappings() if _spells_engine_out(one)}
    for number, document in enumerate(file.data):
        if number in spelt_out or not _ENGINE_WORDS.search(str(document)) or file.get((number, "kind")) in _DATA:
            continue
        mappings = [(place, one) for place, one in file.mappings((number,)) if "metadata" not in place]
        if len(places) + sum(bool(_model_in(one) or _argument_keys(one)) for _, one in mappings) > MOST_ENTRIES:
            raise InputError(f"it is past the limit of {MOST_ENTRIES} models and lists of arguments. Give a part of it")
        with_arguments = [place for place, one in mappings if _has_arguments(file, place, one)]
        # Beside a container that is spelt out, a key such as `model` is more likely a client's or a label.
        serves = not spelt_out or file.get((number, "kind")) in _SERVING
        with_model = [place for place, one in mappings if _model_in(one) and (serves or one.get("runtime"))]
        inner = [place for place in with_model if not any(p[: len(place)] == place != p for p in with_model)]
        places += with_arguments or inner
    names: dict[str, Place] = {}
    for place in places:
        name = str(file.get((place[0], "metadata", "name")) or path.stem)
        shared = sum(other[0] == place[0] for other in places) > 1 or name in names
        names[f"{name}/{'.'.join(map(str, place[1:] or place))}" if shared else name] = place
    return names


def _spells_engine_out(container: dict[str, Any]) -> bool:
    words = [*(container.get("command") or []), *(container.get("args") or [])] if container.get("image") else []
    has_model = words and (str(words[0])[:1] != "-" or any(re.match("--model|--config", str(word)) for word in words))
    return bool(has_model) and looks_like_engine(image_of(container), str(words))


def _has_arguments(file: YamlFile, place: Place, entry: dict[str, Any]) -> bool:
    if entry.get("command") or "initContainers" in place or not (words := _arguments(entry)):
        return False
    is_container = "containers" in place[-2:-1] or bool(entry.get("image"))
    if is_container and (not _ENGINE_WORDS.search(str(entry)) or _names_own_model(words) or words[0][:1] != "-"):
        return False
    has_model = any(map(_model_in, _around(file, place)))
    return words[0].startswith("-") and (has_model or (not is_container and _names_own_model(words)))


def _around(file: YamlFile, place: Place) -> Iterator[dict[str, Any]]:
    """The mapping at the place, and then those that hold it."""
    return (one for end in range(len(place), 0, -1) if isinstance(one := file.get(place[:end]), dict))


def _model_in(mapping: dict[str, Any]) -> str | None:
    found = []
    for key, value in mapping.items():
        if isinstance(value, dict) and re.fullmatch(r"model(?: artifacts| loading config)?", name_words(key)):
            inner = {name_words(name): item for name, item in value.items()}
            found += [inner.get(name) for name in _IN_MODEL]
        elif _MODEL.fullmatch(name_words(key)) or (key == "url" and "engine" in mapping):
            found.append(value)
    texts = [value for value in found if isinstance(value, str) and "/" in value and " " not in value]
    best = min(texts, key=lambda value: "://" in value.removeprefix("hf://"), default=None)
    return best and re.sub(r"^hf://([^:?]+).*", r"\1", best)


def _runtime(file: YamlFile, name: object) -> dict[str, Any]:
    """The container that the entry adds its arguments to, where the same file has it."""
    numbers = (n for n in range(len(file.data)) if name and file.get((n, "metadata", "name")) == name)
    return next(filter(None, (file.get((number, "spec", "containers", 0)) for number in numbers)), {})


def _argument_keys(entry: dict[str, Any]) -> list[str]:
    return [key for key, value in entry.items() if value and _ARGUMENTS.fullmatch(name_words(key))]


def _arguments(entry: dict[str, Any]) -> list[str]:
    words: list[str] = []
    in_variables = (value for name, value in _variables(entry).items() if name == "VLLM_ADDITIONAL_ARGS")
    for value in (*(entry[key] for key in _argument_keys(entry)), *in_variables):
        if isinstance(value, dict):
            words += _flags(value) if "llm_configs" not in value else []
        elif isinstance(value, str):
            words += split_command(value, "its arguments", expand=False)
        elif all(isinstance(item, str) for item in value):
            words += value
    return words


def _settings(entry: dict[str, Any], around: list[dict[str, Any]]) -> list[str]:
    """Keys such as `maxModelLen`, which a chart turns into the flags that they are named after."""
    near = [*around[:2], *(one for mapping in around[:2] for key, one in mapping.items() if _is_settings(key, one))]
    named = {name_words(key).replace(" ", "-"): value for one in reversed(near) for key, value in one.items()}
    return _flags({flag: named[flag] for flag in _SETTINGS if isinstance(named.get(flag), str) and named[flag]})


def _is_settings(key: str, value: object) -> bool:
    return isinstance(value, dict) and bool(re.fullmatch(r"(?:vllm|engine|model|server)(?: config)?", name_words(key)))


def _flags(settings: dict[str, Any]) -> list[str]:
    return [word for flag in config_flags(DEFAULT_ENGINE, _typed(settings)) for word in flag.words]


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    with suppress(ValueError):
        return json.loads(value.lower()) if isinstance(value, Plain) else value
    return value


def _variables(entry: dict[str, Any]) -> dict[str, str]:
    given = entry.get("env") or (entry.get("runtime_env") or {}).get("env_vars") or {}
    listed = [one for one in given if isinstance(one, dict)]
    pairs = given.items() if isinstance(given, dict) else ((one.get("name") or "", one.get("value")) for one in listed)
    return {name: value for name, value in pairs if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w*", name)}


def _names_own_model(words: list[str]) -> bool:
    """/mnt/models is where KServe puts the model that the entry names."""
    return any(map(_MODEL_FLAG.match, words)) and not any(word.rstrip("/").endswith("/mnt/models") for word in words)


def _without_model(words: list[str]) -> list[str]:
    return [word for word in words if not (_MODEL_FLAG.match(word) or word.rstrip("/") == "/mnt/models")]
