"""A deployment file with `perwatt govern` beside its engine: a systemd unit, a Compose service or a sidecar."""

import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from perwatt.deploy.deployment import INSTALLED, deployment_of
from perwatt.deploy.places import inner_port, public_port
from perwatt.deploy.read.compose import ComposeService
from perwatt.deploy.read.container import ROUTER_IMAGE
from perwatt.deploy.read.definition import CannotChange, Written
from perwatt.deploy.read.edits import rewritten
from perwatt.deploy.read.find import definition_in, split_name
from perwatt.deploy.read.kubernetes import KubernetesContainer
from perwatt.deploy.read.systemd import SystemdUnit, exec_words
from perwatt.deploy.write.changed_file import diff_to
from perwatt.engines.pacing import CONTROL_FOLDER, is_paced, why_not_paceable
from perwatt.inputs.variables import read_text
from perwatt.knobs.families import ENV, PACE_TPOT
from perwatt.pace.options import CONTROL_VARIABLE, PACE_VARIABLE, UNSTREAMED_VARIABLE
from perwatt.records.errors import InputError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target

NAME, CONTROL_VOLUME = "perwatt-govern", "perwatt-control"
CONTROL = f"{CONTROL_FOLDER}/pace.json"
RESULTS, UNDO_RECORDS = "/var/lib/perwatt", "/var/tmp/perwatt"  # in a container
BUILD = f"Build the governor's image from perwatt's Dockerfile: `docker build -t {ROUTER_IMAGE} .`"
AGENTS = (
    "A request that offers tools or does not stream keeps its full speed, and no pace saves anything while it runs."
    f" To pace those too, give the engine {UNSTREAMED_VARIABLE}=1."
)
_IN_CONTAINER = ("--control", CONTROL, "--out", f"{RESULTS}/govern", "--host", "0.0.0.0")
_UNIT = """\
[Unit]
Description=perwatt's governor for {engine}
After={engine}
PartOf={engine}

[Service]
ExecStart={command}
{more}RuntimeDirectory={folder}
StateDirectory={folder}
Restart=always
RestartSec=5

[Install]
WantedBy={engine}
"""


def governed_file(given: str, flags: Sequence[str]) -> tuple[str, list[str]]:
    """The diff for `FILE[:NAME]`, and the steps that deploy it. `flags` are passed on to the governor."""
    path, name = split_name(given)
    original = read_text(path)
    found = definition_in(original, path, name, None)
    command, folder = found.command, f"{NAME}-{path.stem}"
    writers: dict[type, Any] = {
        SystemdUnit: partial(_with_unit, folder=folder),
        ComposeService: _with_service,
        KubernetesContainer: _with_sidecar,
    }
    try:
        if (writer := writers.get(type(found))) is None:
            raise CannotChange("it is no Compose file, Kubernetes manifest or systemd unit")
        if why_not := why_not_paceable(command):
            raise CannotChange(why_not)
        if CONTROL_VARIABLE in command.variables or (is_paced(command) and PACE_VARIABLE not in command.variables):
            raise CannotChange("its engine has a control file already, or runs under `perwatt pace`")
        control = f"/run/{folder}/pace.json" if isinstance(found, SystemdUnit) else CONTROL
        # A server that is paced already keeps its own pace, which the holdout then runs at.
        settings = {PACE_TPOT: f"{command.variables.get(PACE_VARIABLE) or 0}ms", ENV.knob(CONTROL_VARIABLE): control}
        facts = RigFacts(engine=command.spec.kind, command=found.line)
        deployment = deployment_of(Target(command=found.line, kind=found.kind), facts, settings, INSTALLED)
        paced = rewritten(found, deployment)
        port = public_port(deployment) if isinstance(found, SystemdUnit) else inner_port(deployment)
        added = writer(found.reread(paced.text), port, list(flags))
        written = Written(added.text, paced.files | added.files)
        diff, applies = diff_to(found, deployment, original, written, own_lines=_new_lines(paced, added))[:2]
    except CannotChange as error:
        why = str(error).removesuffix(".")
        raise InputError(f"{path}: perwatt can't add a governor to it: {why}. docs/govern.md has the steps.") from None
    hidden = "The diff hides a secret on a line that changes, so make its changes by hand."
    first = f"Save the diff, review it, and apply it in the folder of {path.name}: `patch -p1 < DIFF`"
    steps = [first if applies else hidden, *paced.steps, *added.steps, *found.cautions(deployment, 0.0)]
    return diff, [*steps, *([] if command.variables.get(UNSTREAMED_VARIABLE) == "1" else [AGENTS])]


def _new_lines(paced: Written, added: Written) -> set[str]:
    """The whole lines that describe the governor. They come from flags, and not from the user's file."""
    before = set(paced.text.split("\n"))
    after = {line for text in (added.text, *added.files.values()) for line in text.split("\n")}
    # A line that was changed, such as a list in brackets that grew, may hold the user's text as well.
    return after - before if before <= after else {line for text in added.files.values() for line in text.split("\n")}


def _with_unit(found: SystemdUnit, port: int, flags: list[str], folder: str) -> Written:
    engine = found.path.name
    if found.command.docker or not re.fullmatch(r"[\w.-]+\.service", engine) or "default.target" in found.text:
        raise CannotChange("it is a template, a user's own unit, or a unit that starts a container")
    perwatt = [sys.executable, "-P", "-m", "perwatt"]
    places = ["--control", f"/run/{folder}/pace.json", "--out", f"/var/lib/{folder}"]
    if "--gpu-control" in flags:  # systemd may kill the governor's own guard along with it.
        more = f"ExecStopPost={exec_words([*perwatt, 'restore'])}\n"
    else:
        more = "".join(f"{line}\n" for line in re.findall(r"^User=[\w.-]+$", found.text, re.M)[-1:])
    command = exec_words([*perwatt, "govern", "--url", f"http://127.0.0.1:{port}", *places, *flags])
    name = f"{found.path.stem}-govern.service"
    steps = [
        f"Put {name} beside {engine} in /etc/systemd/system. Its user must be able to run {sys.executable}.",
        f"Run `sudo systemctl daemon-reload && sudo systemctl enable {name} && sudo systemctl restart {engine}`",
        f"`perwatt report /var/lib/{folder}` shows the saving so far.",
    ]
    return Written(found.text, {name: _UNIT.format(engine=engine, command=command, more=more, folder=folder)}, steps)


def _with_service(found: ComposeService, port: int, flags: list[str]) -> Written:
    file, name, docker = found.file, f"{found.name}-govern", found.command.docker
    engine, sets_clocks = file.get(found.place), "--gpu-control" in flags
    if found.replicas > 1 or engine.get("extends") or engine.get("network_mode") not in (None, "host"):
        raise CannotChange("its service has replicas, `extends` or the network of another container")
    if file.get((0, "services", name)):
        raise CannotChange(f"it has a service {name} already")
    variables = found.command.variables
    given = docker.devices(variables.get("NVIDIA_VISIBLE_DEVICES")) if docker else ["all"]
    # The governor gets the engine's GPUs. Where those are all of the host's, other servers may use some of them.
    gpus = variables.get("CUDA_VISIBLE_DEVICES") or (None if "all" in given else "all")
    flags += ["--gpus", gpus] if gpus and "--gpus" not in flags else []
    on_host, control, results = "network_mode" in engine, f"{found.name}-{CONTROL_VOLUME}", f"{found.name}-{NAME}"
    devices = file.get((*found.place, "deploy", "resources", "reservations", "devices"))
    address = f"http://{'127.0.0.1' if on_host else found.name}:{port}"
    service: dict[str, Any] = {
        "image": ROUTER_IMAGE,
        "command": ["govern", "--url", address, "--same-host", *_IN_CONTAINER[: 4 if on_host else None], *flags],
        "user": "0:0",  # A new volume belongs to root.
        "cap_drop": ["ALL"],
        **({"cap_add": ["SYS_ADMIN"]} if sets_clocks else {}),
        "environment": {
            "PERWATT_STATE_DIR": f"{RESULTS}/state",
            "NVIDIA_DRIVER_CAPABILITIES": "utility",
            **({"NVIDIA_VISIBLE_DEVICES": ",".join(given)} if "runtime" in engine else {}),
        },
        "volumes": [f"{control}:{CONTROL_FOLDER}", f"{results}:{RESULTS}"],
        **{key: engine[key] for key in ("gpus", "runtime", "devices", "network_mode", "profiles") if key in engine},
        **({"deploy": {"resources": {"reservations": {"devices": devices}}}} if devices else {}),
        **({"networks": list(engine["networks"])} if "networks" in engine else {}),
        "depends_on": [found.name],
        "restart": "unless-stopped",
    }
    file = file.append((*found.place, "volumes"), f"{control}:{CONTROL_FOLDER}:ro")
    file = file.as_before_outside(found.place, found.file).set((0, "services", name), service)
    file = file.set((0, "volumes", control), {}).set((0, "volumes", results), {})
    steps = [BUILD, f"`docker compose exec {name} perwatt report {RESULTS}/govern` shows the saving so far."]
    if sets_clocks:
        steps.append(f"End the governor with `docker compose stop {name}`: `kill` leaves the clock until it restarts.")
    return Written(file.text, steps=steps)


def _with_sidecar(found: KubernetesContainer, port: int, flags: list[str]) -> Written:
    file, pod, sets_clocks = found.file, found.place[:-2], "--gpu-control" in flags
    if found.place[-2:-1] != ("containers",):
        raise CannotChange("the engine is not in a pod's list of containers")
    volumes: dict[str, dict[str, Any]] = {CONTROL_VOLUME: {"emptyDir": {}}, NAME: {"emptyDir": {}}}
    mounts = {CONTROL_VOLUME: CONTROL_FOLDER, NAME: RESULTS}
    variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "utility"}
    variables = {} if "--dcgm" in flags and not sets_clocks else variables
    security: dict[str, Any] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    steps = [BUILD, "Push it to a registry that the cluster can reach, and put its name in the sidecar."]
    if sets_clocks:
        # Only the host's process ids show which of the node's GPUs are this pod's. The records outlive the pod.
        security, file = {"privileged": True, "runAsUser": 0, "runAsNonRoot": False}, file.set((*pod, "hostPID"), True)
        volumes["perwatt-undo"] = {"hostPath": {"path": f"{UNDO_RECORDS}-pods", "type": "DirectoryOrCreate"}}
        mounts["perwatt-undo"] = UNDO_RECORDS
        steps.append("To set clocks, the sidecar is privileged and the pod sees the host's processes.")
    elif variables:
        steps.append(
            "The sidecar reads all GPUs of its node, so the kWh saved are right, and the share saved is of them all."
            " Where the container runtime ignores NVIDIA_VISIBLE_DEVICES, give the node's dcgm-exporter with --dcgm."
        )
    sidecar = {
        "name": NAME,
        "image": ROUTER_IMAGE,
        "args": ["govern", "--url", f"http://127.0.0.1:{port}", *_IN_CONTAINER, *flags],
        **({"env": [{"name": name, "value": value} for name, value in variables.items()]} if variables else {}),
        "ports": [{"name": "perwatt", "containerPort": 9478}],
        "resources": {"requests": {"cpu": "20m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
        "securityContext": security,
        "volumeMounts": [{"name": name, "mountPath": at} for name, at in mounts.items()],
    }
    mount = {"name": CONTROL_VOLUME, "mountPath": CONTROL_FOLDER, "readOnly": True}
    file = file.append((*found.place, "volumeMounts"), mount).append((*pod, "containers"), sidecar)
    for name, source in volumes.items():
        file = file.append((*pod, "volumes"), {"name": name, **source})
    steps.append("Each pod has a proof of its own, which ends with it. Scrape the port `perwatt` to keep the figures.")
    return Written(file.text, steps=steps)
