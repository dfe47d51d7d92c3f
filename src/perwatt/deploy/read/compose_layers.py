"""A Compose service as Compose itself puts it together, from `extends` and from an override file."""

from pathlib import Path
from typing import Any

from perwatt.deploy.text.yaml_file import YamlFile, yaml_file
from perwatt.inputs.variables import plain_text, read_text
from perwatt.inputs.yaml_nodes import MAX_DEPTH
from perwatt.records.errors import InputError

# Compose takes the first of each list that is in the folder.
_BASES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = tuple(f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml"))
_REPLACED = ("command", "entrypoint", "test")


def layers_of(text: str, path: Path) -> dict[Path, YamlFile]:
    """The files that `docker compose up` would read, in order. `text` is that of the one at `path`."""
    paths = [path]
    if path.name in (*_BASES, *_OVERRIDES):
        found = (next((p for n in names if (p := path.with_name(n)).is_file()), None) for names in (_BASES, _OVERRIDES))
        base, override = found
        paths = (
            [path, override]
            if override and path.name in _BASES
            else [base, path]
            if base and path.name in _OVERRIDES
            else paths
        )
    return {one: yaml_file(text) if one == path else _other(one) for one in paths}


def _other(path: Path) -> YamlFile:
    try:
        return yaml_file(plain_text(read_text(path)))
    except InputError as error:
        raise InputError(f"Compose also reads {path.name}: {error}") from None


def services_of(layers: dict[Path, YamlFile]) -> dict[str, dict[str, Any]]:
    services: dict[str, dict[str, Any]] = {}
    for path, file in layers.items():
        for name in file.get((0, "services")) or {}:
            own = _extended(file, path, name)
            kept = {
                k: v
                for k, v in services.get(name, {}).items()
                if file.tag((0, "services", name, k)) not in ("!override", "!reset")
            }
            services[name] = merged(kept, own)
    return services


def merged(base: Any, top: Any, key: str = "") -> Any:
    if key == "environment":
        return pairs(base) | pairs(top)
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {name: merged(base[name], value, name) if name in base else value for name, value in top.items()}
    if key == "env_file":
        base, top = ([one] if isinstance(one, str) else one for one in (base, top))
    if isinstance(base, list) and isinstance(top, list) and key not in _REPLACED:
        return list({_identity(item, key): item for item in (*base, *top)}.values())
    return base if top is None else top


def _identity(item: Any, key: str) -> str:
    """A later mount replaces one with the same target."""
    if key not in ("volumes", "devices"):
        return str(item)
    return str(item.get("target", item)) if isinstance(item, dict) else item.split(":")[:2][-1]


def pairs(environment: Any) -> dict[str, str | None]:
    if not isinstance(environment, list):
        return dict(environment or {})
    return {name: value if equals else None for name, equals, value in (item.partition("=") for item in environment)}


def _extended(file: YamlFile, path: Path, name: str, depth: int = 0) -> dict[str, Any]:
    service: dict[str, Any] = file.get((0, "services", name)) or {}
    if not (source := service.get("extends")):
        return service
    source = source if isinstance(source, dict) else {"service": source}
    other = path.parent / source.get("file", path.name)
    if other.parent != path.parent or depth > MAX_DEPTH:
        raise InputError(
            f"{name} extends a file in another folder, or itself. Give what `docker compose config` prints"
        )
    base = _extended(file if other == path else _other(other), other, source["service"], depth + 1)
    return dict(merged(base, service))
