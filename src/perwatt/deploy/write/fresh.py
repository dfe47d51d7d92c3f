"""A deployment file for a plain command, as it was before any change. The usual rewriting then adds the recipe."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perwatt.deploy.read.edits import GPU_VARIABLES
from perwatt.deploy.read.pod import GPU
from perwatt.deploy.read.systemd import environment_line, exec_words
from perwatt.deploy.text.yaml_spelling import block
from perwatt.deploy.write.serve_script import names_relative_path
from perwatt.engines.address import engine_port, public_address
from perwatt.engines.command import Command
from perwatt.engines.spec import gpus_each
from perwatt.host.secrets import redactor
from perwatt.records.secret import Secret

_OF_THE_HOST = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "VIRTUAL_ENV", "HOME", *GPU_VARIABLES)
# Docker's options that a new file carries over, or sets in its own way.
_CARRIED = (
    "env", "volume", "publish", "gpus", "entrypoint", "ipc", "shm-size", "runtime", "name", "restart", "rm", "detach",
    "interactive", "tty",
)  # fmt: skip
_MARK = "\ue000"  # stands around a secret's variable while the word is quoted


class Fresh(Struct, frozen=True):
    name: str
    text: str
    steps: list[str]


class _Container(Struct, frozen=True):
    name: str
    image: str
    entry: list[str]
    args: list[str]
    env: dict[str, str]
    secrets: list[str]  # the variables that stand for them
    volumes: list[str]
    port: int
    steps: list[str]


def fresh_compose(command: Command, version: str | None) -> Fresh:
    one = _container(command, version, lambda variable: f"${{{variable}:?}}")
    host, outer = public_address(command)
    ids = command.docker.devices(None) if command.docker else (command.env.get(GPU_VARIABLES[0]) or "all").split(",")
    gpus = {"count": "all"} if "all" in ids else {"device_ids": ids}
    cache = [] if command.docker else ["~/.cache/huggingface:/root/.cache/huggingface"]
    service = {
        "image": one.image,
        "entrypoint": one.entry,
        "command": one.args,
        "environment": one.env,
        "ports": [f"{'' if host in ('0.0.0.0', '::') else '127.0.0.1:'}{outer or one.port}:{one.port}"],
        "volumes": [volume.replace("$", "$$") for volume in (*cache, *one.volumes)],
        "ipc": "host",
        "restart": "unless-stopped",
        "deploy": {"resources": {"reservations": {"devices": [{"driver": "nvidia", **gpus, "capabilities": ["gpu"]}]}}},
    }
    named = {source: {"name": source} for volume in one.volumes if "/" not in (source := volume.partition(":")[0])}
    text = block(_filled({"services": {one.name: _filled(service)}, "volumes": named}), "")
    supply = [f"Set {', '.join(one.secrets)} in the environment, or in .env."] if one.secrets else []
    return Fresh("compose.yaml", f"{text}\n", [*one.steps, *supply])


def fresh_kubernetes(command: Command, version: str | None) -> Fresh:
    one = _container(command, version, lambda variable: f"$({variable})")
    labels, secret = {"app": one.name}, f"{one.name}-secrets"
    env: list[dict[str, Any]] = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}} for name in one.secrets
    ]
    env += [{"name": name, "value": value} for name, value in one.env.items() if name not in one.secrets]
    mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": "/dev/shm"}]
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    for number, (source, target, *mode) in enumerate((v.split(":") for v in one.volumes if ":" in v), 1):
        origin = {"hostPath": {"path": source}} if "/" in source else {"persistentVolumeClaim": {"claimName": source}}
        mounts.append(_filled({"name": f"data-{number}", "mountPath": target, "readOnly": mode == ["ro"]}))
        volumes.append({"name": f"data-{number}", **origin})
    container = {
        "name": one.name,
        "image": one.image,
        "command": one.entry,
        "args": one.args,
        "env": env,
        "ports": [{"containerPort": one.port}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": one.port}},
        "resources": {"limits": {GPU: gpus_each(command.flags)}},
        "volumeMounts": mounts,
    }
    # A Service named vllm would set VLLM_PORT to a URL, on which vLLM stops.
    pod = {"enableServiceLinks": False, "containers": [_filled(container)], "volumes": volumes}
    spec = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # A rolling update would wait for ever for a spare GPU.
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": labels, "ports": [{"port": one.port}]}
    documents = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": one.name}, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": one.name}, "spec": service},
    ]
    steps = [f"Create the Secret {secret}, with {', '.join(one.secrets)}."] if one.secrets else []
    steps.append("An update ends the old pod before it starts the new. With a spare GPU, remove `strategy`.")
    steps += ["The node must have the folders under `hostPath`."] if any("hostPath" in v for v in volumes) else []
    return Fresh("deployment.yaml", "\n---\n".join(block(d, "") for d in documents) + "\n", [*one.steps, *steps])


def fresh_systemd(command: Command, version: str | None) -> Fresh:
    name = command.spec.kind.replace(".", "-")
    if command.docker:  # systemd must see the container end.
        command = replace(command, docker=command.docker.unnamed().with_option("rm"))
    env, words, secrets = _marked(command.env, command.words)
    program = shutil.which(words[0], path=command.env.get("PATH"))
    start = exec_words([str(Path(program).absolute()), *words[1:]] if program else ["/usr/bin/env", *words])
    lines = ["[Unit]", f"Description={command.spec.kind} server", "Wants=network-online.target"]
    lines += ["After=network-online.target", "", "[Service]"]
    lines += [f"WorkingDirectory={str(Path.cwd()).replace('%', '%%')}"] if names_relative_path(command) else []
    lines += [f"EnvironmentFile=/etc/perwatt/{name}.env"] if secrets else []
    lines += [environment_line(variable, value) for variable, value in env.items() if variable not in secrets]
    lines += [f"ExecStart={_with_references(start, lambda variable: f'${{{variable}}}')}"]
    lines += ["Restart=on-failure", "", "[Install]", "WantedBy=multi-user.target"]
    steps = ["It runs as root until you add User=."]
    steps += [f"Set {', '.join(secrets)} in /etc/perwatt/{name}.env, readable by root alone."] if secrets else []
    return Fresh(f"{name}.service", "\n".join(lines) + "\n", steps)


def _container(command: Command, version: str | None, reference: Callable[[str], str]) -> _Container:
    docker, port = command.docker, engine_port(command) or command.spec.port
    if command.spec.host != "0.0.0.0" or "host" in command.flags:
        command = command.with_flag("host", "0.0.0.0")
    args, steps = [word for flag in command.args for word in flag.words], []
    if docker:
        image, volumes, entry = docker.image, docker.values("volume"), [*filter(None, docker.values("entrypoint"))]
        args = [*command.program, *args]
        if left := [f"--{option.name}" for option in docker.options if option.name not in _CARRIED]:
            steps.append(f"These options of Docker's are not carried over: {', '.join(dict.fromkeys(left))}.")
    else:
        release = re.match(r"\d+\.\d+\.\d+", version or "")
        image, entry = command.spec.official_image, [*command.spec.image_command]
        image = image.format(tag=f"v{release[0]}" if release else "latest")
        paths = {word: str(Path(word).absolute()) for word in args if os.access(word, os.F_OK)}
        args, volumes = [paths.get(word, word) for word in args], [f"{path}:{path}:ro" for path in paths.values()]
        steps.append(f"The study did not run in a container. Check that {image} is the build that you want.")
    own = {name: value for name, value in command.variables.items() if docker or name not in _OF_THE_HOST}
    env, args, secrets = _marked(own, args)

    def spelt(word: str) -> str:
        return _with_references(word.replace("$", "$$"), reference)

    name = command.spec.kind.replace(".", "-")
    env = {variable: spelt(value) for variable, value in env.items()}
    return _Container(name, image, entry, [*map(spelt, args)], env, secrets, volumes, port, steps)


def _marked(
    env: dict[str, str | None] | dict[str, str], words: Sequence[str]
) -> tuple[dict[str, str], list[str], list[str]]:
    """The variables and the words with each secret's variable in its place, and those variables."""
    assigned = [f"{name}={value}" for name, value in env.items() if value is not None]
    split = redactor().split([*assigned, *words])
    marked = ["".join(p if isinstance(p, str) else f"{_MARK}{p.variable}{_MARK}" for p in word) for word in split]
    secrets = dict.fromkeys(piece.variable for word in split for piece in word if isinstance(piece, Secret))
    return dict(word.partition("=")[::2] for word in marked[: len(assigned)]), marked[len(assigned) :], [*secrets]


def _with_references(text: str, reference: Callable[[str], str]) -> str:
    return re.sub(rf"{_MARK}(\w+){_MARK}", lambda match: reference(match[1]), text)


def _filled(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value}
