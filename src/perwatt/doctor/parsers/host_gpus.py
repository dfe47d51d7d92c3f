"""The GPUs of one machine, as readings of them turn up in any format and order."""

from operator import attrgetter
from typing import Any

from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample

MAX_GPUS = 1024
MAX_READINGS = 5_000_000
IDENTITY = ("host", "uuid", "bus", "index", "name")
_WHOLE = ("index", "memory_bytes", "max_sm_clock_mhz", "min_sm_clock_mhz")


class Slot:
    """One GPU. `facts` holds fields of GPU, and `bus`."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.samples: list[GpuSample] = []


class HostGpus:
    def __init__(self, host: str) -> None:
        self.host = host
        self.readings = 0
        self.notes: list[str] = []
        self._slots: dict[tuple[Any, ...], Slot] = {}

    def slot(self, facts: dict[str, Any]) -> Slot:
        """The GPU that is named in this way. Different names for one GPU are merged at the end."""
        key = tuple(map(facts.get, IDENTITY))
        if key not in self._slots:
            if len(self._slots) >= MAX_GPUS:
                raise InputError(f"it names more than the limit of {MAX_GPUS:,} GPUs.")
            self._slots[key] = Slot()
        self._slots[key].facts |= {name: value for name, value in facts.items() if value is not None}
        return self._slots[key]

    def add(self, slot: Slot, sample: GpuSample) -> None:
        if self.readings >= MAX_READINGS:
            raise InputError(f"it holds more than the limit of {MAX_READINGS:,} readings. Give a part of it.")
        slot.samples.append(sample)
        self.readings += 1

    def histories(self) -> list[GpuHistory]:
        merged: list[Slot] = []
        # The best-known GPUs come first, so that a bare index or a nameless log finds its GPU.
        for slot in sorted(self._slots.values(), key=lambda slot: -sum(name in slot.facts for name in IDENTITY)):
            fitting = [other for other in merged if _same_gpu(slot.facts, other.facts)]
            if len(fitting) == 1:
                name = max(slot.facts.get("name", ""), fitting[0].facts.get("name", ""), key=len)
                fitting[0].facts = slot.facts | fitting[0].facts | ({"name": name} if name else {})
                fitting[0].samples = fitting[0].samples + slot.samples
            elif slot.samples:
                merged.append(Slot())
                merged[-1].facts, merged[-1].samples = slot.facts, slot.samples
        several_hosts = len({slot.facts["host"] for slot in merged if "host" in slot.facts}) > 1
        histories = [self._history(slot, several_hosts) for slot in merged]
        return sorted(histories, key=lambda gpu: (gpu.info.host, gpu.info.index or 0))

    def _history(self, slot: Slot, several_hosts: bool) -> GpuHistory:
        facts: dict[str, Any] = {"uuid": "", "name": "", "host": self.host}
        facts |= {name: int(value) if name in _WHOLE else value for name, value in slot.facts.items() if name != "bus"}
        if not several_hosts:
            facts["host"] = self.host
        return GpuHistory(info=Gpu(**facts), samples=sorted(slot.samples, key=attrgetter("t_s")))


def _same_gpu(one: dict[str, Any], other: dict[str, Any]) -> bool:
    shared: list[str] = [name for name in ("host", "uuid", "bus") if name in one and name in other]
    # `nvidia-smi -q -i 3` lists one GPU and never says its index, so a stronger name outranks it.
    if not set(shared) - {"host"} and "index" in one and "index" in other:
        shared.append("index")
    # The table cuts long names short.
    shorter, longer = sorted((one.get("name", ""), other.get("name", "")), key=len)
    return longer.startswith(shorter) and all(one[name] == other[name] for name in shared)
