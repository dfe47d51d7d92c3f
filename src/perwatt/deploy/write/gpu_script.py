"""`gpu.sh` and `perwatt-gpu.service`: the winner's GPU settings as `nvidia-smi` commands, and the way back."""

import shlex
from typing import NamedTuple

from perwatt.deploy.deployment import Deployment
from perwatt.inputs.quoting import SYSTEMD
from perwatt.records.gpu import Gpu

GPU_UNIT = "perwatt-gpu.service"

_SCRIPT = """\
#!/bin/sh
# {origin}
#   sudo ./gpu.sh         apply them
#   sudo ./gpu.sh undo    {undo_means}
# They last until reboot, or until the driver unloads. With persistence mode off (nvidia-smi -pm 1 turns it on),
# the driver can unload whenever no program has the GPU open.
set -u{several_hosts}

apply() {{
{apply}
}}

undo() {{
    status=0
{undo}
    return $status
}}

case "${{1:-apply}}" in
    apply)
        apply || {{ echo "gpu.sh: not every setting was applied. Are you root? 'gpu.sh undo' goes back." >&2; exit 1; }}
        echo "Applied. This lasts until reboot: run gpu.sh again at each boot." ;;
    undo)
        undo ;;
    *)
        echo "usage: gpu.sh [undo]" >&2
        exit 2 ;;
esac
"""
_SEVERAL_HOSTS = """

# The GPUs are on several hosts. Run this on each: it sets those that it finds there.
found=$(nvidia-smi -L)
case "$found" in
    {any_gpu}) ;;
    *) echo "gpu.sh: none of the GPUs that were measured is on this host." >&2; exit 1 ;;
esac
if_here() {{
    case "$found" in *"$2"*) nvidia-smi "$@" ;; esac
}}"""
_UNIT = """\
# {origin}
[Unit]
Description=The GPU settings of perwatt's recipe
After=nvidia-persistenced.service
Before=docker.service kubelet.service

[Service]
Type=oneshot
RemainAfterExit=yes
# Persistence mode comes first: without it the driver unloads, and forgets them, while no program has the GPU open.
{commands}

[Install]
WantedBy=multi-user.target
"""


class _Change(NamedTuple):
    gpu: str
    apply: str
    undo: str


def gpu_sh(deployment: Deployment) -> str | None:
    """None where the GPUs are left alone."""
    if not (changes := _changes(deployment)):
        return None
    spread = _on_several_hosts(deployment)
    program = "if_here" if spread else "nvidia-smi"
    any_gpu = " | ".join(dict.fromkeys(f"*{shlex.quote(change.gpu)}*" for change in changes))
    back = {
        "put the power limit back as it was found": deployment.power_limit_w,
        "remove any clock lock": deployment.clock_mhz,
    }
    return _SCRIPT.format(
        origin=_origin(deployment),
        several_hosts=_SEVERAL_HOSTS.format(any_gpu=any_gpu) if spread else "",
        undo_means=", and ".join(words for words, changed in back.items() if changed),
        apply=" &&\n".join(f"    {program} -i {shlex.quote(gpu)} {apply}" for gpu, apply, _ in changes),
        undo="\n".join(f"    {program} -i {shlex.quote(gpu)} {undo} || status=1" for gpu, _, undo in changes),
    )


def gpu_unit(deployment: Deployment) -> str | None:
    """The same settings at every boot. A unit that ran gpu.sh would run a user's file as root."""
    if not (changes := _changes(deployment)):
        return None
    program = "-/usr/bin/env" if _on_several_hosts(deployment) else "/usr/bin/env"  # Each host lacks some GPUs.
    calls = [("ExecStart", gpu, "-pm 1") for gpu in dict.fromkeys(change.gpu for change in changes)]
    calls += [("ExecStart", gpu, apply) for gpu, apply, _ in changes]
    calls += [("ExecStop", gpu, undo) for gpu, _, undo in changes]
    commands = (f"{key}={program} nvidia-smi -i {SYSTEMD.spell(gpu)} {how}" for key, gpu, how in calls)
    return _UNIT.format(origin=_origin(deployment), commands="\n".join(commands))


def _settable(deployment: Deployment) -> list[Gpu]:
    """A GPU that is read through dcgm-exporter has no known ranges, and was never set."""
    gpus = [gpu for gpu in deployment.gpus if gpu.max_power_limit_w or gpu.max_sm_clock_mhz]
    return [gpu for gpu in gpus if gpu.host == gpus[0].host or not deployment.simulated]


def _on_several_hosts(deployment: Deployment) -> bool:
    return len({gpu.host for gpu in _settable(deployment)}) > 1


def _changes(deployment: Deployment) -> list[_Change]:
    changes = []
    for position, gpu in enumerate(_settable(deployment)):
        # Indexes can change at a reboot. Simulated GPUs have no real UUID, so theirs must do.
        name = str(position) if deployment.simulated else gpu.uuid
        if limit_w := deployment.power_limit_w:
            found_w = gpu.power_limit_w or gpu.default_power_limit_w or gpu.max_power_limit_w
            changes.append(_Change(name, f"-pl {limit_w:g}", f"-pl {found_w:g}"))
        if clock_mhz := deployment.clock_mhz:
            changes.append(_Change(name, f"-lgc {clock_mhz:.0f},{clock_mhz:.0f}", "-rgc"))
    return changes


def _origin(deployment: Deployment) -> str:
    if deployment.simulated:
        return "GPU settings from a SIMULATED rig, for each of its hosts: measure them on real GPUs before you deploy."
    return "The GPU settings that perwatt measured, for the GPUs that it measured them on."
