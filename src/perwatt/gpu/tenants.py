"""Who else is on a GPU, and whether it is at work."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import psutil

from perwatt.gpu.nvml import Device, GpuProcess
from perwatt.gpu.sampler import GpuReader
from perwatt.records.gpu import Gpu

BUSY_PCT = 10.0
LOOKS, LOOK_EVERY_S = 5, 0.1
MODEL_BYTES = 512 << 20  # a desktop's programs and the MPS server hold less
_ENGINE = re.compile(r"vllm|sglang|llama|triton|trtllm|text-generation|lmdeploy", re.I)


def with_descendants(pids: Iterable[int]) -> set[int]:
    """An engine's workers hold the GPUs, not the process that was started."""
    found = set(pids)
    for pid in list(found):
        with suppress(psutil.Error):
            found.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return found


def other_engines(device: Device, ours: Collection[int] = ()) -> list[str]:
    """In words, each process on the GPU that is not ours and has an engine's name or a model's worth of memory."""
    return [
        _describe(process)
        for process in device.processes()
        if process.pid not in ours
        and (process.memory_bytes is None or process.memory_bytes >= MODEL_BYTES or _ENGINE.search(_name(process.pid)))
    ]


def busy_gpus(sources: Sequence[GpuReader]) -> list[tuple[Gpu, float]]:
    """The GPUs that are at work now, each with its mean utilisation."""
    seen: dict[str, list[float]] = {gpu.uuid: [] for source in sources for gpu in source.gpus}
    for look in range(LOOKS if sources else 0):
        time.sleep(LOOK_EVERY_S if look else 0)
        for source in sources:
            for uuid, sample in source.read(0.0).items():
                if sample.utilization_pct is not None:
                    seen[uuid].append(sample.utilization_pct)
    means = {uuid: sum(values) / len(values) for uuid, values in seen.items() if values}
    return [(gpu, means[gpu.uuid]) for s in sources for gpu in s.gpus if means.get(gpu.uuid, 0) >= BUSY_PCT]


def _name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return ""


def _describe(process: GpuProcess) -> str:
    memory = "" if process.memory_bytes is None else f", {process.memory_bytes / 2**30:.1f} GiB"
    name = "".join(filter(str.isprintable, _name(process.pid)))
    return f"{name or 'a process'} (pid {process.pid}{memory})"
