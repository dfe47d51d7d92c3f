"""The table that plain `nvidia-smi` prints. A GPU takes two lines."""

import re
from collections.abc import Mapping
from typing import Any

from perwatt.doctor.parsers.gathered import Reader
from perwatt.doctor.parsers.readings import MIB, number
from perwatt.doctor.parsers.smi_query import bus_id
from perwatt.inputs.scrapes import date_line
from perwatt.records.gpu import GpuSample

_NAME = re.compile(
    r"\| *(\d{1,3}) +(\S.{0,40}?) +(?:On|Off|N/A|WDDM|TCC|MCDM) *\| *([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})"
)
_READINGS = re.compile(r"\| *\S+ +(\S+) +\S+ +(\S+) */ *([^ |]+) *\| *(?:(\d+)MiB */ *(\d+)MiB|[^|]*)? *\| *(\S+) +\S")
_ECC_ERRORS = re.compile(r"\| *([1-9]\d{0,18}) *\|$")  # the last cell of a GPU's first line
# What it prints above the table, or in place of it.
_COMPLAINTS = {
    "Unable to determine the device handle": "The driver has lost a GPU, so nvidia-smi leaves it out.",
    "Failed to initialize NVML: Driver/library": "The loaded driver and its library are of different versions.",
    "Failed to initialize NVML: Unknown Error": "NVML can't start, as when a running container loses its GPUs.",
    "NVIDIA-SMI has failed because": "nvidia-smi can't reach the driver.",
    "No devices were found": "The driver finds no GPU.",
}


class SmiTable(Reader):
    kind = "nvidia-smi"
    _t_s = 0.0
    _facts: Mapping[str, Any] = {}  # from the first of a GPU's two lines

    def take(self, line: str) -> bool:
        if line.startswith(tuple(_COMPLAINTS)):
            self.gathered.gpu_faults += (text for start, text in _COMPLAINTS.items() if line.startswith(start))
            return True
        if not line.startswith("|"):
            self._t_s = date_line(line) or self._t_s
            return False
        if named := _NAME.match(line):
            self._facts = {"index": int(named[1]), "name": named[2].rstrip(". "), "bus": bus_id(named[3])}
            if _ECC_ERRORS.search(line[:200]):
                self.gathered.gpu_faults.append(f"GPU {named[1]} has had uncorrectable memory (ECC) errors.")
            return True
        found = _READINGS.match(line[:200])
        if not found or not re.fullmatch(r"\d+C|N/A|ERR!", found[1]):
            return False
        if found[1] == "ERR!":  # Sound GPUs may show it for a fan or for power, but not for their temperature.
            self.gathered.gpu_faults.append(f"GPU {self._facts.get('index', '?')} shows ERR! in place of its readings.")
        temperature, power, limit, used, total, utilization = (number(cell or "") for cell in found.groups())
        slot = self.gpus.slot({**self._facts, "power_limit_w": limit, "memory_bytes": total and total * MIB})
        sample = GpuSample(
            t_s=self._t_s,
            power_w=power,
            temperature_c=temperature,
            utilization_pct=utilization,
            memory_used_bytes=None if used is None else int(used * MIB),
        )
        self.gpus.add(slot, sample)
        self._facts = {}
        return True
