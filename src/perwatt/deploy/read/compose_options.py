"""The keys of a Compose service that bear on how its engine runs, as options of `docker run`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perwatt.inputs.variables import Variables

_VALUES = {
    "ipc": "ipc", "shm_size": "shm-size", "runtime": "runtime", "user": "user", "working_dir": "workdir", "pid": "pid",
    "platform": "platform", "cpuset": "cpuset-cpus", "cpus": "cpus", "mem_limit": "memory", "cap_add": "cap-add",
    "cap_drop": "cap-drop", "security_opt": "security-opt", "devices": "device", "group_add": "group-add",
    "tmpfs": "tmpfs", "dns": "dns", "extra_hosts": "add-host",
}  # fmt: skip
_SWITCHES = {"privileged": "--privileged", "init": "--init", "read_only": "--read-only"}


def docker_options(service: dict[str, Any], top: dict[str, Any], folder: Path, variables: Variables) -> list[str]:
    """Its name, networks, labels and restart policy are left out: a trial must not be taken for the service."""

    def expanded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: expanded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [expanded(item) for item in value]
        return variables.expand(value) if value else value

    used = (*_VALUES, *_SWITCHES, "ports", "volumes", "secrets", "configs", "ulimits", "deploy", "gpus", "network_mode")
    service = {key: expanded(service[key]) for key in used if service.get(key)}
    options = [flag for key, flag in _SWITCHES.items() if service.get(key) == "true"]
    for flag, value in (*_settings(service), *_mounts(service, top, folder, variables)):
        options += [flag, value]
    return options


def _settings(service: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, flag in _VALUES.items():
        given = service.get(key, [])
        listed = [f"{name}:{value}" for name, value in given.items()] if isinstance(given, dict) else given
        yield from ((f"--{flag}", value) for value in ([given] if isinstance(given, str) else listed))
    if service.get("network_mode") == "host":
        yield "--network", "host"
    for name, limit in service.get("ulimits", {}).items():
        yield "--ulimit", f"{name}={limit if isinstance(limit, str) else limit['soft'] + ':' + limit['hard']}"
    for port in service.get("ports", []):
        parts = [port] if isinstance(port, str) else [port.get(key) for key in ("host_ip", "published", "target")]
        yield "-p", ":".join(filter(None, parts))
    resources = service.get("deploy", {}).get("resources") or {}
    yield from (
        (f"--{key}", value) for key, value in (resources.get("limits") or {}).items() if key in ("cpus", "memory")
    )
    requests = service.get("gpus") or (resources.get("reservations") or {}).get("devices") or []
    for request in [{}] if requests == "all" else requests:
        ids, count = ",".join(request.get("device_ids") or []), request.get("count") or "all"
        if request.get("driver") == "cdi":
            yield from (("--device", device) for device in request["device_ids"])
        else:  # The quotes belong to the value: Docker reads it as CSV.
            yield "--gpus", f'"device={ids}"' if ids else count.replace("-1", "all")


def _mounts(
    service: dict[str, Any], top: dict[str, Any], folder: Path, variables: Variables
) -> Iterator[tuple[str, str]]:
    def source_of(name: str) -> str:
        if name.startswith((".", "~", "/", "$")):
            return name if name.startswith("$") else os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111
        volume = (top.get("volumes") or {}).get(name) or {}
        own = name if volume.get("external") else f"{variables.values['COMPOSE_PROJECT_NAME']}_{name}"
        return variables.expand(volume.get("name") or own)

    for volume in service.get("volumes", []):
        if isinstance(volume, str):
            source, colon, rest = volume.partition(":")
            yield "-v", f"{source_of(source)}:{rest}" if colon else volume
        elif volume.get("source"):
            mode = ":ro" if volume.get("read_only") == "true" else ""
            yield "-v", f"{source_of(volume['source'])}:{volume['target']}{mode}"
        else:
            yield "--tmpfs" if volume.get("type") == "tmpfs" else "-v", volume["target"]
    for granted, target in _granted(service, top):
        if file := granted.get("file"):
            source = source_of(os.path.join(".", os.path.expanduser(variables.expand(file))))  # noqa: PTH111, PTH118
            yield "-v", f"{source}:{target}:ro"


def inline_files(service: dict[str, Any], top: dict[str, Any], variables: Variables) -> dict[str, str | None]:
    """The configs and secrets that are no file of the host, by their path in the container. None hides a text."""
    found: dict[str, str | None] = {}
    for source, target in _granted(service, top):
        if "content" in source:
            found[target] = variables.expand(source["content"] or "")
        elif source.get("environment"):
            found[target] = None
    return found


def _granted(service: dict[str, Any], top: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each of its secrets and configs, and where the container has it."""
    for key, base in (("secrets", "/run/secrets"), ("configs", "/")):
        for entry in service.get(key) or []:
            given = entry if isinstance(entry, dict) else {"source": entry}
            source = (top.get(key) or {}).get(given["source"]) or {}
            yield source, str(Path(base, given.get("target") or given["source"]))
