"""AMD's `rocm-smi`: its concise table, and its lists as text, CSV or JSON."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.host_gpus import HostGpus
from perwatt.doctor.parsers.readings import number
from perwatt.inputs.scrapes import date_line
from perwatt.records.gpu import GpuSample

AMD = "AMD"  # begins the name of each GPU, since the table gives none
# Its columns differ from version to version, but not the order of the readings, which all have units.
_ROW = re.compile(
    r"(\d{1,3})\s.*?(?:(\d+\.\d+) ?°?C|N/A)\s+(?:(\d+\.\d+) ?W|N/A)\s.*?(?:(\d+)Mhz|N/A|None)\s+(?:(\d+)Mhz|N/A|None)\s"
    r".*?\s(?:(\d+\.\d+) ?W|N/A|Unsupported)\s+(?:\d+%|N/A)\s+(?:(\d+)%|N/A)",
    re.I,
)
_LISTED = re.compile(r"GPU\[(\d{1,3})\]\s*: ([^:]{1,80}):\s*(.+)")
_GPU = re.compile(r"card(\d{1,3})")
_LABELS = {
    "power_limit_w": "max graphics package power",
    "power_w": "graphics package power",
    "utilization_pct": "gpu use",
    "temperature_c": "temperature",
    "sm_clock_mhz": "sclk clock",
    "memory_clock_mhz": "mclk clock",
    "name": "card series",
}
_CLOCK = re.compile(r"\((\d+)Mhz\)", re.I)
LONGEST_ROW = 300


class RocmSmi(Reader):
    kind = "rocm-smi"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._t_s = self._next_s = 0.0
        self._listed: defaultdict[int, dict[str, str]] = defaultdict(dict)  # Each section lists every GPU.
        self._header: list[str] = []

    def take(self, line: str) -> bool:
        if listed := _LISTED.fullmatch(line):
            index, label = int(listed[1]), listed[2]
            if _field_of(label):
                if label in self._listed[index]:
                    self.close()
                if not any(self._listed.values()):
                    self._t_s = self._next_s
                self._listed[index][label] = listed[3]
            return True
        if "SCLK" in line and "MCLK" in line and "%" in line:  # the table's header
            return True
        if line.lower().startswith("device,") and any(map(_field_of, line.split(","))):
            self._header = line.split(",")
            return True
        if self._header and (gpu := _GPU.match(line)):
            add_gpu(self.gpus, int(gpu[1]), zip(self._header, line.split(","), strict=False), self._next_s)
            return True
        if len(line) < LONGEST_ROW and "%" in line and (row := _ROW.match(line)):
            temperature, power, clock, memory_clock, limit, busy = (number(cell or "") for cell in row.groups()[1:])
            slot = self.gpus.slot({"index": int(row[1]), "name": AMD, "power_limit_w": limit or None})
            self.gpus.add(
                slot,
                GpuSample(
                    t_s=self._next_s,
                    power_w=power,
                    sm_clock_mhz=clock,
                    memory_clock_mhz=memory_clock,
                    temperature_c=temperature,
                    utilization_pct=busy,
                ),
            )
            return True
        self._next_s = date_line(line) or self._next_s
        return False

    def close(self) -> None:
        for index, figures in self._listed.items():
            add_gpu(self.gpus, index, figures.items(), self._t_s)
        self._listed.clear()


def add_json_gpus(gpus: HostGpus, document: dict[str, Any]) -> None:
    for name, figures in document.items():
        if (gpu := _GPU.fullmatch(name)) and isinstance(figures, dict):
            add_gpu(gpus, int(gpu[1]), figures.items(), 0)


def add_gpu(gpus: HostGpus, index: int, figures: Iterable[tuple[str, Any]], t_s: float) -> None:
    values: dict[str, Any] = {}
    for label, value in figures:
        field, text = _field_of(label), str(value).strip()
        if field == "name":
            values[field] = f"{AMD} {text.removeprefix(AMD).strip()}"
        elif field in ("sm_clock_mhz", "memory_clock_mhz"):
            text = clock[1] if (clock := _CLOCK.search(text)) else ""
        if field and field != "name" and (figure := number(text)) is not None:
            values[field] = max(figure, values.get(field, 0))  # of several temperatures, the hottest
    facts = {"index": index, "name": values.pop("name", AMD), "power_limit_w": values.pop("power_limit_w", None)}
    if values:
        gpus.add(gpus.slot(facts), GpuSample(t_s=t_s, **values))


def _field_of(label: str) -> str | None:
    return next((field for field, words in _LABELS.items() if words in label.lower()), None)
