"""Which GPUs a list of indexes and UUIDs names, as `--gpus`, Docker and CUDA each read one."""

from collections.abc import Mapping, Sequence

from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


def named(names: Sequence[str], local: Sequence[Gpu], remote: Sequence[Gpu] = ()) -> list[Gpu]:
    """The GPUs of `--gpus`. An index is nvidia-smi's, and counts on other hosts only where there is no local GPU."""
    chosen: list[Gpu] = []
    for name in names:
        if name.lower() == "all":
            found = [*local, *remote]
        elif name.isdecimal():
            found = [gpu for gpu in local or remote if str(gpu.index) == name]
        else:
            found = _by_uuid(name, [*local, *remote])
        if not found:
            known = ", ".join(f"{gpu.index} ({gpu.name}, {gpu.uuid})" for gpu in [*local, *remote])
            way_out = f"Choose from: {known}." if known else "NVML finds no NVIDIA GPU on this machine."
            raise InputError(f'--gpus: "{name}" does not name a GPU. {way_out}')
        chosen += [gpu for gpu in found if gpu not in chosen]
    return chosen


def in_container(devices: Sequence[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that Docker passes in, in the order that they have inside."""
    by_uuid = [gpu for name in devices for gpu in _by_uuid(name, gpus)]
    return [gpu for gpu in gpus if "all" in devices or str(gpu.index) in devices or gpu in by_uuid]


def visible(value: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs of CUDA_VISIBLE_DEVICES, which NVML itself ignores. Like CUDA, stop at the first bad entry."""
    by_position = {str(position): [gpu] for position, gpu in enumerate(gpus)}
    chosen: list[Gpu] = []
    for entry in value.split(","):
        name = entry.strip(" \"'")
        found = by_position.get(name) or _by_uuid(name, gpus)
        if not found or found[0] in chosen:
            break
        chosen += found
    return chosen


def order_is_unsure(env: Mapping[str, str], gpus: Sequence[Gpu]) -> bool:
    """CUDA numbers the fastest GPU first and NVML goes by bus, so on mixed GPUs an index may mean either."""
    mixed = len({(gpu.memory_bytes, gpu.max_sm_clock_mhz) for gpu in gpus}) > 1
    return mixed and env.get(_ORDER) != _BY_BUS and any(e.strip().isdecimal() for e in env.get(VISIBLE, "").split(","))


def visible_env(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show an engine just these local GPUs. By index: older vLLM fails on a UUID there."""
    return {_ORDER: _BY_BUS, VISIBLE: ",".join(str(gpu.index) for gpu in gpus)}


def _by_uuid(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """As in CUDA, the start of a UUID will do where only one GPU has it."""
    start = name.lower().removeprefix("gpu-")
    if name.isdecimal() or not start:
        return []
    exact = [gpu for gpu in gpus if gpu.uuid.lower().removeprefix("gpu-") == start]
    found = exact or [gpu for gpu in gpus if gpu.uuid.lower().removeprefix("gpu-").startswith(start)]
    return found if len(found) == 1 else []
